"""A matrix times many tokens that are mostly zero. While a slab's block is in the cache, each adds up its own columns.

The dot product takes any unsigned byte, which spares the shifts: a digit is summed together with those below it, and
their sum is taken off at the end.
"""

from typing import Any

from ternary.kernels import slabs
from ternary.kernels.isa import Isa
from ternary.kernels.layout import word_layout
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.products import write_tile
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import I8, I16, I32, I64, Value
from ternary.kernels.source.vector import ByteSum, Emitter
from ternary.kernels.source.work import Kernel, Scratch, claim_neighbour

_DIGITS = _PANELS = range(4)
_FEWEST_TOKENS, _MOST_TOKENS = 8, 128  # in an item; they share the fetching of a slab
_ITEMS_PER_THREAD = 4


def _sums_at(e: Emitter, sums: Value, digit: int, panel: int) -> Value:
    return sums + (len(_PANELS) * digit + panel) * e.isa.vector_bytes


def _add_columns(e: Emitter, weights: Value, listed: Value, panels: range, out: Value) -> None:
    sums = {(digit, panel): ByteSum(e, 3) for digit in _DIGITS for panel in panels}
    for place, total in sums.items():
        total.start(e.load(I32, _sums_at(e, out, *place)))
    for index in e.range(e.scalar(I32, listed).to(I64)):
        quad = listed + slabs.LIST_HEADER + index * slabs.QUAD_BYTES
        columns = [e.load(I8, weights + e.scalar(I16, quad + 2 * slot).to(I64)) for slot in range(4)]
        mixed, four = e.interleave(columns, within_16_bytes=True), e.broadcast(I32, quad + slabs.QUAD_VALUES).view(I8)
        for panel in panels:
            for digit in _DIGITS:
                sums[digit, panel].add(e.bit_field(mixed[panel], 0, 2 * digit + 2), four)
    for place, total in sums.items():
        e.store(_sums_at(e, out, *place), total.total())


def build(isa: Isa) -> Kernel:
    assert isa.unsigned_dot
    sums_bytes, tiles = 4 * slabs.slab_rows(isa), slabs.slab_rows(isa) // isa.tile
    sums_at, block_bytes = Scratch().take(_MOST_TOKENS * sums_bytes), slabs.BLOCK * isa.vector_bytes

    def write(e: Emitter, a: Record, sums: Value, token: Value, slab: Value) -> None:
        for panel in _PANELS:
            running = [e.load(I32, _sums_at(e, sums, digit, panel)) for digit in _DIGITS]
            for digit in _DIGITS[1:]:
                e.store(_sums_at(e, sums, digit, panel), (running[digit] - running[digit - 1]).signed_shift(2 * digit))
        for tile in e.range(((a.rows + (isa.tile - 1)) // isa.tile - slab * tiles).at_most(tiles)):
            write_tile(e, word_layout(isa), a, sums + tile * (4 * isa.tile), a.input, token, slab * tiles + tile)

    @inline
    def multiply(e: Emitter, a: Record, slab: Value, first: Value, stop: Value, work: Value) -> None:
        count, sums = stop - first, work + sums_at
        lines_ahead = (block_bytes // 64 - 1 + count) // count
        e.clear(sums, count * sums_bytes)
        for block in e.range(slabs.block_count(a.columns)):
            weights = a.weights + slab * slabs.slab_bytes(isa, a.columns) + block * block_bytes
            for index in e.range(count):
                listed = a.lists + slabs.list_offset(a.tokens, block, first + index)
                for line in e.range(lines_ahead):
                    e.prefetch(weights + block_bytes + (index * lines_ahead + line) * 64, level=2)
                e.prefetch(listed + 2 * slabs.LIST_BYTES, slabs.USUAL_LIST_BYTES)
                for start in _PANELS[:: isa.panels]:
                    _add_columns(e, weights, listed, range(start, start + isa.panels), sums + index * sums_bytes)
        for index in e.range(count):
            e.prefetch(a.out + (first + index + 2) * a.out_stride + slab * sums_bytes, sums_bytes)
            write(e, a, sums + index * sums_bytes, first + index, slab)

    @inline
    def count_slabs(e: Emitter, a: Record) -> Value:
        return slabs.slab_count(isa, a.rows)

    @inline
    def count_lots(e: Emitter, a: Record, threads: Value) -> Value:
        wanted = (_ITEMS_PER_THREAD * threads - 1) // slabs.slab_count(isa, a.rows) + 1
        return wanted.at_most(a.tokens // _FEWEST_TOKENS).at_least((a.tokens - 1) // _MOST_TOKENS + 1)

    def slab_sums(a: Any, thread: Any) -> None:
        lots = count_lots(a, thread.threads)
        while claim_neighbour(thread, count_slabs(a) * lots):
            slab, lot = thread.item // lots, thread.item % lots
            multiply(a, slab, a.tokens * lot // lots, a.tokens * (lot + 1) // lots, thread.work)

    return slab_sums
