"""The Walsh-Hadamard transform of each block of a row, with signs before it, or after it for the inverse."""

from typing import Any

from ternary.kernels.isa import Isa
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import F32, Value
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, claim_neighbour

_RADIX = 8  # vectors in registers at once


def _within_vector(e: Emitter, x: Value, block: int) -> Value:
    lanes = range(e.isa.lanes)
    for distance in (1 << bit for bit in range(min(block, len(lanes)).bit_length() - 1)):
        flips = e.vector(F32, [-1 if lane & distance else 1 for lane in lanes])
        x = e.fma(x, flips, x.shuffle([lane ^ distance for lane in lanes]))
    return x


def _butterflies(vectors: list[Value]) -> list[Value]:
    if len(vectors) == 1:
        return vectors
    half = len(vectors) // 2
    pairs = list(zip(_butterflies(vectors[:half]), _butterflies(vectors[half:]), strict=True))
    return [low + high for low, high in pairs] + [low - high for low, high in pairs]


def emit_hadamard(e: Emitter, a: Record, source: Value, out: Value, block: int, inverse: bool = False) -> None:
    """`a.signs` include the factor 1 / sqrt(block). `out` may be `source`."""
    size, signs = e.isa.vector_bytes, a.signs
    vectors, block_vectors = (a.columns + 63) // 64 * (64 // e.isa.lanes), max(1, block // e.isa.lanes)
    distance = 1  # in vectors, between those that a sweep joins
    while True:
        radix = min(_RADIX, block_vectors // distance)
        first, last = distance == 1, distance * radix == block_vectors
        for index in e.range(vectors // radix):
            start = (index // distance * (distance * radix) + index % distance) * size
            places = [start + member * distance * size for member in range(radix)]
            values = [e.load(F32, (source if first else out) + place) for place in places]
            if first and not inverse:
                values = [x * e.load(F32, signs + place) for x, place in zip(values, places, strict=True)]
            if first:
                values = [_within_vector(e, x, block) for x in values]
            for x, place in zip(_butterflies(values), places, strict=True):
                e.store(out + place, x * e.load(F32, signs + place) if last and inverse else x)
        if last:
            return
        distance *= radix


def build(isa: Isa, block: int, inverse: bool) -> Kernel:
    @inline
    def transform(e: Emitter, a: Record, token: Value) -> None:
        emit_hadamard(e, a, a.input + token * a.input_stride, a.out + token * a.out_stride, block, inverse)

    def hadamard(a: Any, thread: Any) -> None:
        while claim_neighbour(thread, a.tokens):
            transform(a, thread.item)

    return hadamard
