"""The outer loops of both lookup-table kernels: parts of rows by parts of tokens, a block of columns at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ternary.kernels.layout import TERNARY_BLOCK
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import Value
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, claim_item, least

PART_TOKENS = 128  # at most


class Part(NamedTuple):
    first_tile: Value
    tiles: Value
    first_token: Value
    tokens: Value  # a whole number of token tiles, so the last may be padding
    blocks: Value
    work: Value


class Blocking(NamedTuple):
    """A part's rows share the cost of building tables, and its tokens that of unpacking weights."""

    tile_rows: int
    token_tile: int
    most_rows: int  # in a part
    tables_cost: int  # as much as so many more rows
    unpacking_cost: int  # as much as so many more tokens


def blocked_kernel(
    blocking: Blocking,
    add_block: Callable[[Emitter, Record, Part, Value], None],
    write_part: Callable[[Emitter, Record, Part], None],
) -> Kernel:
    tile_rows, token_tile, most_rows, tables_cost, unpacking_cost = blocking

    @inline
    def multiply_part(e: Emitter, a: Record, work: Value, tile: Value, stop: Value, token: Value, end: Value) -> None:
        part = Part(tile, stop - tile, token, end - token, (a.columns + TERNARY_BLOCK - 1) // TERNARY_BLOCK, work)
        for block in e.range(part.blocks):
            add_block(e, a, part, block)
        write_part(e, a, part)

    def multiply(a: Any, thread: Any) -> None:
        tiles, token_tiles = (a.rows + tile_rows - 1) // tile_rows, (a.tokens + token_tile - 1) // token_tile
        # Of the ways to cut the product into parts for all threads, the one that ends soonest.
        row_parts, token_parts, shortest = 0, 0, 1 << 62
        for across in range((a.tokens + PART_TOKENS - 1) // PART_TOKENS, token_tiles + 1):
            rounds = (across * ((a.rows + most_rows - 1) // most_rows) + thread.threads - 1) // thread.threads
            down = least(rounds * thread.threads // across, tiles)
            rows, tokens = (tiles + down - 1) // down * tile_rows, (token_tiles + across - 1) // across * token_tile
            time = rounds * (rows + tables_cost) * (tokens + unpacking_cost)
            if time < shortest:
                row_parts, token_parts, shortest = down, across, time
        while claim_item(thread, row_parts * token_parts):
            row_part, token_part = thread.item // token_parts, thread.item % token_parts
            multiply_part(
                a,
                thread.work,
                tiles * row_part // row_parts,
                tiles * (row_part + 1) // row_parts,
                token_tiles * token_part // token_parts * token_tile,
                token_tiles * (token_part + 1) // token_parts * token_tile,
            )

    return multiply
