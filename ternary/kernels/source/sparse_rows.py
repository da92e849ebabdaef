"""The second matrix behind a ReLU² gate, for a few tokens: a row whose gate is not positive is never read."""

from typing import Any

from ternary.kernels.isa import Isa
from ternary.kernels.layout import word_layout
from ternary.kernels.lines import LineLayout
from ternary.kernels.source import shared_rows
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.picks import PADDING_BYTES, Picks, multiply_rows
from ternary.kernels.source.products import write_tile
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import F32, I64, Value
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, Scratch, claim_neighbour, extend_claim, least

_MOST_ROWS = 4096  # at a time


def build(isa: Isa, layout: LineLayout) -> Kernel:
    tile_rows, scratch = isa.tile, Scratch(follower=True)
    picks_at, sums_at = scratch.take(4 * _MOST_ROWS + PADDING_BYTES), scratch.take(4 * _MOST_ROWS)

    most_tokens = shared_rows.most_tokens(isa)
    assert most_tokens * shared_rows.ROWS <= _MOST_ROWS

    def write(e: Emitter, a: Record, sums: Value, rounded: Value, token: Value, tile: Value, stop: Value) -> None:
        """The sums of skipped rows are left over from earlier, and their gates make them zero."""
        for index in e.range(stop - tile):
            write_tile(e, word_layout(isa), a, sums + index * (4 * tile_rows), rounded, token, tile + index)

    @inline
    def multiply_one(e: Emitter, a: Record, thread: Record, tile: Value, stop: Value) -> None:
        first, picks, x = tile * tile_rows, Picks(e, thread.work + picks_at), thread.private
        sums = thread.work + sums_at
        for panel in e.range((stop - tile) * isa.panels):
            row = first + panel * isa.lanes
            picks.extend(row, e.load(F32, a.out + 4 * row) > 0.0)
        multiply_rows(e, layout, a, thread, a.weights, picks, x, lambda _, row, n: e.store(sums + 4 * (row - first), n))
        write(e, a, sums, x, e.constant(I64, 0), tile, stop)

    @inline
    def multiply_several(e: Emitter, a: Record, thread: Record, tile: Value, stop: Value, token: Value) -> None:
        rows, count = (tile * tile_rows, (stop - tile) * tile_rows), (a.tokens - token).at_most(most_tokens)
        sums = thread.work + sums_at
        shared_rows.multiply_open_rows(e, layout, a, thread, rows, (token, count), thread.work + picks_at, sums)
        for index in e.range(count):
            write(e, a, sums + index * (4 * shared_rows.ROWS), a.input, token + index, tile, stop)

    def sparse_rows(a: Any, thread: Any) -> None:
        tiles, follows = (a.rows + tile_rows - 1) // tile_rows, thread.follower > 0
        block = (_MOST_ROWS if a.tokens == 1 else shared_rows.ROWS) // tile_rows
        while follows or claim_neighbour(thread, tiles):
            if follows:
                first, stop = thread.first * a.item_tiles, least(thread.stop * a.item_tiles, tiles)
            else:
                first, stop = thread.item, extend_claim(thread, tiles)
            for tile in range(first, stop, block):
                if a.tokens == 1:
                    multiply_one(a, thread, tile, least(tile + block, stop))
                    continue
                for token in range(0, a.tokens, most_tokens):
                    multiply_several(a, thread, tile, least(tile + block, stop), token)
            if follows:
                break

    return sparse_rows
