"""The second matrix behind a ReLU² gate, for a few tokens: a row whose gate is not positive is never read."""

from typing import Any

from ternary.kernels.isa import Isa
from ternary.kernels.layout import word_layout
from ternary.kernels.lines import LineLayout
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.picks import PADDING_BYTES, Picks, multiply_rows
from ternary.kernels.source.products import write_tile
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import F32, Value
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, Scratch, claim_neighbour, extend_claim, least

_MOST_ROWS = 4096  # at a time
_SHARED_ROWS = 256  # several tokens go through these in turn, while they are in the second-level cache


def build(isa: Isa, layout: LineLayout) -> Kernel:
    tile_rows, scratch = isa.tile, Scratch(follower=True)
    picks_at, sums_at = scratch.take(4 * _MOST_ROWS + PADDING_BYTES), scratch.take(4 * _MOST_ROWS)

    @inline
    def multiply(e: Emitter, a: Record, thread: Record, rounded: Value, token: Value, tile: Value, stop: Value) -> None:
        first, picks = tile * tile_rows, Picks(e, thread.work + picks_at)
        sums = thread.work + sums_at - 4 * first
        for panel in e.range((stop - tile) * isa.panels):
            row = first + panel * isa.lanes
            picks.extend(e.count_from(row), e.load(F32, a.out + token * a.out_stride + 4 * row) > 0.0)
        activations = rounded + token * a.input_stride
        multiply_rows(e, layout, a, thread, a.weights, picks, activations, lambda _, row, x: e.store(sums + 4 * row, x))
        # The other rows' sums are left over from earlier, and their gates make them zero.
        for index in e.range(stop - tile):
            write_tile(e, word_layout(isa), a, sums + (tile + index) * (4 * tile_rows), rounded, token, tile + index)

    def sparse_rows(a: Any, thread: Any) -> None:
        rounded, tiles = thread.private if a.tokens == 1 else a.input, (a.rows + tile_rows - 1) // tile_rows
        follows = thread.follower > 0
        block = (_MOST_ROWS if a.tokens == 1 else _SHARED_ROWS) // tile_rows
        while follows or claim_neighbour(thread, tiles):
            if follows:
                first, stop = thread.first * a.item_tiles, least(thread.stop * a.item_tiles, tiles)
            else:
                first, stop = thread.item, extend_claim(thread, tiles)
            for tile in range(first, stop, block):
                for token in range(a.tokens):
                    multiply(a, thread, rounded, token, tile, least(tile + block, stop))
            if follows:
                break

    return sparse_rows
