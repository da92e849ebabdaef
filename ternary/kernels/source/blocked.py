"""The outer loops of both lookup-table kernels: parts of rows by parts of tokens, a block of columns at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ternary.kernels.layout import TERNARY_BLOCK
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import Value
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, claim_item

PART_TOKENS = 128  # they share the cost of unpacking weights
PART_ROWS = 1280  # they share the cost of building tables


class Part(NamedTuple):
    first_tile: Value
    tiles: Value
    first_token: Value
    tokens: Value  # a whole number of token tiles, so the last may be padding
    blocks: Value
    work: Value


def blocked_kernel(
    tile_rows: int,
    token_tile: int,
    add_block: Callable[[Emitter, Record, Part, Value], None],
    write_part: Callable[[Emitter, Record, Part], None],
) -> Kernel:
    @inline
    def multiply_part(e: Emitter, a: Record, work: Value, tile: Value, stop: Value, token: Value, end: Value) -> None:
        part = Part(tile, stop - tile, token, end - token, (a.columns + TERNARY_BLOCK - 1) // TERNARY_BLOCK, work)
        for block in e.range(part.blocks):
            add_block(e, a, part, block)
        write_part(e, a, part)

    def multiply(a: Any, thread: Any) -> None:
        tiles, token_tiles = (a.rows + tile_rows - 1) // tile_rows, (a.tokens + token_tile - 1) // token_tile
        row_parts, token_parts = (a.rows + PART_ROWS - 1) // PART_ROWS, (a.tokens + PART_TOKENS - 1) // PART_TOKENS
        while row_parts < tiles and row_parts * token_parts % thread.threads:
            row_parts += 1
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
