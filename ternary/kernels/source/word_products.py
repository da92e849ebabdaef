"""Products of int16 matrices, for attention. Sums are exact, so they have the same bits however they are found.

A factor is one row of the left side: its scale, then its words. The right side is a tile of columns in the KV cache.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ternary.kernels.attention_records import FACTOR, FACTOR_HEADER
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import F32, I16, I32, I64, Value, Variable
from ternary.kernels.source.vector import Emitter

LARGEST = 16383  # so that two words can be added
_PREFETCH_BYTES = 4096


class Tile(NamedTuple):
    words: Value
    steps: Value | int  # of four terms each
    surplus: Value  # room for `prepare_tile`


def _halves_products(e: Emitter) -> bool:
    """Winograd's identity trades half of the multiplications for additions, which have more units to run on.

    a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1. The last two terms, the surplus, are found once for each side.
    """
    return "avx2" in e.isa.features and not e.isa.has_dot


def round_words(e: Emitter, floats: Value, vectors: Value | int, multiplier: Value, out: Value, kept: bool) -> None:
    for index in e.range(vectors):
        whole = e.round(e.load(F32, floats + index * e.isa.vector_bytes) * multiplier)
        if kept:  # only a NaN goes past the limits, but its words would still be there for a later token to meet
            whole = whole.at_most(LARGEST).at_least(-LARGEST)
        e.store(out + index * (2 * e.isa.lanes), whole.to(I16))


def write_factor(e: Emitter, floats: Value, vectors: Value | int, multiplier: Value, scale: Value, out: Value) -> None:
    """Its numbers are `floats` times `scale`."""
    factor, words = Record(e, out, FACTOR.fields), out + FACTOR_HEADER
    round_words(e, floats, vectors, multiplier, words, kept=False)
    factor.scale = scale / multiplier
    if _halves_products(e):
        e.store(words + vectors * (2 * e.isa.lanes), e.full(I16, 0), e.isa.lanes)
        surplus = Variable(e.full(I32, 0))
        for index in e.range((vectors + 1) // 2):
            pairs = e.load(I16, words + index * e.isa.vector_bytes)
            surplus.value = e.add_word_products(surplus.value, pairs, (pairs.view(I64) >> 32).view(I16))
        factor.surplus = 0 - surplus.value.reduce()


def _step_words(e: Emitter, tile: Tile, step: Value) -> list[list[Value]]:
    """For each panel, the step's two pairs of terms."""
    row_bytes, size = 4 * e.isa.tile, e.isa.vector_bytes
    start = tile.words + step * (2 * row_bytes)
    e.prefetch(start + _PREFETCH_BYTES, 2 * row_bytes)
    return [[e.load(I16, start + panel * size + row * row_bytes) for row in range(2)] for panel in range(e.isa.panels)]


def prepare_tile(e: Emitter, tile: Tile) -> None:
    if _halves_products(e):
        sums = [Variable(e.full(I32, 0)) for _ in range(e.isa.panels)]
        for step in e.range(tile.steps):
            for total, rows in zip(sums, _step_words(e, tile, step), strict=True):
                total.value = e.add_word_products(total.value, *rows)
        for panel, total in enumerate(sums):
            e.store(tile.surplus + panel * e.isa.vector_bytes, 0 - total.value)


def _start(e: Emitter, factor: Value, tile: Tile, offset: int) -> Value:
    """What a sum starts from. Both surpluses are stored negated."""
    if not _halves_products(e):
        return e.full(I32, 0)
    return e.load(I32, tile.surplus + offset) + e.pinned(Record(e, factor, FACTOR.fields).surplus.spread(e.isa.lanes))


def multiply(e: Emitter, factors: list[Value], tile: Tile) -> Iterator[tuple[int, int, Value]]:
    """Gives a factor's number, a panel's offset in bytes, and their products as floats."""
    offsets = range(0, 4 * e.isa.tile, e.isa.vector_bytes)
    sums = [[Variable(_start(e, factor, tile, offset)) for offset in offsets] for factor in factors]
    for step in e.range(tile.steps):
        panels = _step_words(e, tile, step)
        for address, totals in zip(factors, sums, strict=True):
            a0, a1 = (e.broadcast(I32, address + step * 8 + (FACTOR_HEADER + pair * 4)).view(I16) for pair in range(2))
            for (b0, b1), total in zip(panels, totals, strict=True):
                for left, right in [(a0 + b1, a1 + b0)] if _halves_products(e) else [(a0, b0), (a1, b1)]:
                    total.value = e.add_word_products(total.value, left, right)
    for number, (address, totals) in enumerate(zip(factors, sums, strict=True)):
        scale = Record(e, address, FACTOR.fields).scale
        for offset, total in zip(offsets, totals, strict=True):
            yield number, offset, total.value.to(F32) * scale
