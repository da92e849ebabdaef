"""RMSNorm of each token's row, stored or added to the output."""

from typing import Any

from ternary.kernels.isa import Isa
from ternary.kernels.records import MAX_WIDTH
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import F32, I32, Value, Variable
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, Scratch, claim_neighbour

_CHAINS = 4


def emit_rms_norm(e: Emitter, source: Value, weight: Value, columns: Value, epsilon: Value, out: Value) -> None:
    """Rows and weights are padded with zeros to a multiple of 64 floats."""
    size = e.isa.vector_bytes
    padded_bytes = (columns + 63) // 64 * 256
    sums = [Variable(e.full(F32, 0)) for _ in range(_CHAINS)]
    for index in e.range(padded_bytes // (_CHAINS * size)):
        e.prefetch(weight + index * (_CHAINS * size), _CHAINS * size)  # matrices have pushed it out of the caches
        for chain, total in enumerate(sums):
            x = e.load(F32, source + (index * _CHAINS + chain) * size)
            total.value = e.fma(x, x, total.value)
    squares = ((sums[0].value + sums[1].value) + (sums[2].value + sums[3].value)).reduce()
    scale = 1.0 / e.sqrt(squares / columns.to(F32) + epsilon) + squares * 0.0  # an overflow must not become zeros
    for index in e.range(padded_bytes // (_CHAINS * size)):
        for at in ((index * _CHAINS + chain) * size for chain in range(_CHAINS)):
            e.store(out + at, e.load(F32, source + at) * scale * e.load(F32, weight + at))


@inline
def rms_norm(e: Emitter, a: Record, source: Value, out: Value) -> None:
    emit_rms_norm(e, source, a.norm, a.columns, a.epsilon, out)


def add_to_row(e: Emitter, out: Value, values: Value, columns_left: Value) -> None:
    """The row's padding stays zero even if the values are not finite, since later passes read it."""
    inside = e.vector(I32, range(e.isa.lanes)) < columns_left.to(I32)
    e.store(out, e.load(F32, out) + inside.choose(values, 0.0))


def build(isa: Isa, adds: bool = False) -> Kernel:
    normalized_at = Scratch().take(4 * MAX_WIDTH)

    @inline
    def normalize_row(e: Emitter, a: Record, token: Value, work: Value) -> None:
        out, normalized = a.out + token * a.out_stride, work + normalized_at
        emit_rms_norm(e, a.input + token * a.input_stride, a.norm, a.columns, a.epsilon, normalized if adds else out)
        if adds:
            for index in e.range((a.columns + isa.lanes - 1) // isa.lanes):
                offset = index * isa.vector_bytes
                add_to_row(e, out + offset, e.load(F32, normalized + offset), a.columns - index * isa.lanes)

    def normalize(a: Any, thread: Any) -> None:
        while claim_neighbour(thread, a.tokens):
            normalize_row(a, thread.item, thread.work)

    return normalize
