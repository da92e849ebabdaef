"""A matrix that is stored in lines, copied into tiles of two-bit words for the kernels that take many tokens."""

from collections.abc import Iterator
from typing import Any

from ternary.kernels.isa import Isa
from ternary.kernels.layout import TERNARY_BLOCK, word_layout
from ternary.kernels.lines import PIECE, LineLayout
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.picks import pieces_in
from ternary.kernels.source.record import Record
from ternary.kernels.source.unpacking import bit_pairs, unpack_digits
from ternary.kernels.source.values import I8, I32, Value
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, Scratch, claim_neighbour

_WORD_COLUMNS = 16
_LOT = 64  # columns in an item


def _words(e: Emitter, layout: LineLayout, quads: list[Value]) -> Iterator[Value]:
    """Four vectors that each stack one quad for several digits, as a word of four quads for each digit."""
    return map(bit_pairs, zip(*(unpack_digits(e, layout.base3, packed) for packed in quads), strict=True))


def build(isa: Isa, layout: LineLayout) -> Kernel:
    size, tile_rows, target, by_column = isa.vector_bytes, isa.tile, word_layout(isa), layout.by_column
    square_at = Scratch().take(16 * size)

    def store_word(e: Emitter, a: Record, panel: Value, word: Value, value: Value) -> None:
        words = (a.columns + TERNARY_BLOCK - 1) // TERNARY_BLOCK * (TERNARY_BLOCK // _WORD_COLUMNS)
        tile = panel // isa.panels
        with e.when((word < words) & (tile * tile_rows < a.rows)):
            e.store(a.out + (tile * words + word) * target.word_bytes + panel % isa.panels * size, value)

    def from_rows(e: Emitter, a: Record, tile: Value, square: Value) -> None:
        line_bytes = pieces_in(layout, a.columns) * PIECE
        for vector in e.range(line_bytes // size):
            e.prefetch(
                a.weights + (tile + 1) * tile_rows * line_bytes + vector * (tile_rows * size), tile_rows * size, 2
            )
            for index in e.range(isa.panels):
                panel = tile * isa.panels + index
                source = a.weights + panel * isa.lanes * line_bytes + vector * size
                rows = [e.load(I32, source + lane * line_bytes) for lane in range(isa.lanes)]
                for quad, packed in enumerate(e.interleave(rows)):
                    e.store(square + quad * size, packed)
                for word in e.range(isa.lanes // 4):
                    quads = [e.load(I8, square + (word * 4 + quad) * size) for quad in range(4)]
                    for digit, value in enumerate(_words(e, layout, quads)):
                        store_word(
                            e, a, panel, (vector * layout.digits + digit) * (size // _WORD_COLUMNS) + word, value
                        )

    def from_columns(e: Emitter, a: Record, lot: Value, square: Value) -> None:
        line_bytes = pieces_in(layout, a.rows) * PIECE
        for vector in e.range(line_bytes // size):
            e.prefetch(a.weights + (lot + 1) * _LOT * line_bytes + vector * (_LOT * size), _LOT * size, 2)
            for index in e.range(_LOT // _WORD_COLUMNS):
                word = lot * (_LOT // _WORD_COLUMNS) + index
                for quad in e.range(4):
                    source = a.weights + (word * _WORD_COLUMNS + quad * 4) * line_bytes + vector * size
                    lines = [e.load(I8, source + slot * line_bytes) for slot in range(4)]
                    for number, packed in enumerate(e.interleave(lines, within_16_bytes=True)):
                        e.store(square + (quad + number * 4) * size, packed)
                for panel in e.range(4):
                    quads = [e.load(I8, square + (panel * 4 + quad) * size) for quad in range(4)]
                    for digit, value in enumerate(_words(e, layout, quads)):
                        store_word(e, a, (vector * layout.digits + digit) * 4 + panel, word, value)

    @inline
    def copy(e: Emitter, a: Record, item: Value, work: Value) -> None:
        (from_columns if by_column else from_rows)(e, a, item, work + square_at)

    def retile(a: Any, thread: Any) -> None:
        while claim_neighbour(thread, (a.columns + _LOT - 1) // _LOT if by_column else (a.rows - 1) // tile_rows + 1):
            copy(a, thread.item, thread.work)

    return retile
