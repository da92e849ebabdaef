"""A matrix that is stored by columns, copied into slabs."""

from typing import Any

from ternary.kernels.isa import Isa
from ternary.kernels.lines import PIECE, LineLayout
from ternary.kernels.records import MAX_WIDTH
from ternary.kernels.slabs import slab_bytes, slab_count
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.picks import pieces_in
from ternary.kernels.source.record import Record
from ternary.kernels.source.unpacking import bit_pairs, unpack_digits
from ternary.kernels.source.values import I8, Value
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, Scratch, claim_neighbour

_LOT = 16  # columns in an item


def build(isa: Isa, layout: LineLayout) -> Kernel:
    size = isa.vector_bytes
    codes_at = Scratch().take(MAX_WIDTH + 2 * layout.piece_weights)

    @inline
    def copy(e: Emitter, a: Record, lot: Value, work: Value) -> None:
        line_bytes, codes = pieces_in(layout, a.rows) * PIECE, work + codes_at
        e.clear(codes + line_bytes * layout.digits, 3 * size)  # the last slab may reach past a line
        for index in e.range(_LOT):
            column = lot * _LOT + index
            line = a.weights + column * line_bytes
            for vector in e.range(line_bytes // size):
                e.prefetch(line + _LOT * line_bytes + vector * size, level=2)
                for digit, own in enumerate(unpack_digits(e, layout.base3, e.load(I8, line + vector * size))):
                    e.store(codes + (vector * layout.digits + digit) * size, own)
            for slab in e.range(slab_count(isa, a.rows)):
                packed = bit_pairs([e.load(I8, codes + (slab * 4 + digit) * size) for digit in range(4)])
                e.store(a.out + slab * slab_bytes(isa, a.columns) + column * size, packed)

    def cut_slabs(a: Any, thread: Any) -> None:
        while claim_neighbour(thread, (a.columns + _LOT - 1) // _LOT):
            copy(a, thread.item, thread.work)

    return cut_slabs
