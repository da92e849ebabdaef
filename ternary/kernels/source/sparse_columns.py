"""A matrix times a few tokens that are mostly zero: a column whose activation rounds to zero is never read.

Threads share out the columns, and with many threads also slabs of the rows. Whoever finishes a slab's last part adds
the parts up, so no barrier is needed for that. The sums are integers, and so have the same bits in any order.
"""

from typing import Any

from ternary.kernels.isa import Isa
from ternary.kernels.layout import word_layout
from ternary.kernels.lines import PIECE, LineLayout
from ternary.kernels.records import CACHE_LINE, MAX_WIDTH, PARTS_PER_THREAD
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.picks import PADDING_BYTES, nonzero_columns, pieces_in
from ternary.kernels.source.products import write_tile
from ternary.kernels.source.record import Record
from ternary.kernels.source.unpacking import unpack_digits
from ternary.kernels.source.values import I8, I32, I64, Value
from ternary.kernels.source.vector import ByteSum, Emitter
from ternary.kernels.source.work import Kernel, Scratch, claim_item, least

_QUADS = 3  # of picked columns, which go through their lines together
_THREADS_PER_SLAB = 4  # with more, the one that adds up their parts would keep the others waiting

_scratch = Scratch()
_PICKS = _scratch.take(4 * MAX_WIDTH + PADDING_BYTES)
_RUNNING = _scratch.take(4 * (MAX_WIDTH + 5 * PIECE))


def _add_lines(
    e: Emitter,
    layout: LineLayout,
    lines: list[Value],
    upcoming: list[Value],
    values: list[Value],
    pieces: Value,
    out: Value,
) -> None:
    """A batch of columns times their activations, onto sums that are suspended at `out`."""
    size, starts = e.isa.vector_bytes, range(0, len(lines), 4)
    words = [values[n] | values[n + 1] << 8 | values[n + 2] << 16 | values[n + 3] << 24 for n in starts]
    fours = [word.spread(e.isa.lanes).view(I8) for word in words]
    for piece in e.range(pieces):
        for line in upcoming:
            e.prefetch(line + piece * PIECE, level=e.read_once)
        for offset in (piece * PIECE + step for step in range(0, PIECE, size)):
            vectors = [e.load(I8, line + offset) for line in lines]
            quads = [e.interleave(vectors[n : n + 4], within_16_bytes=True) for n in starts]
            for panel, packed in enumerate(zip(*quads, strict=True)):
                for digit, codes in enumerate(zip(*(unpack_digits(e, layout.base3, x) for x in packed), strict=True)):
                    where = out + 4 * (offset * layout.digits + digit * size + panel * e.isa.lanes)
                    total = ByteSum.resumed(e, 3, where)
                    for own, four in zip(codes, fours, strict=True):
                        total.add(own, four)
                    total.suspend(where)


def _move_sums(e: Emitter, running: Value, out: Value, vectors: Value) -> None:
    """Add suspended sums to int32 ones, before they can overflow."""
    for index in e.range(vectors):
        source, target = (sums + index * e.isa.vector_bytes for sums in (running, out))
        e.store(target, e.load(I32, target) + ByteSum.resumed(e, 3, source).total())
        e.store(source, e.full(I32, 0))


def build(isa: Isa, layout: LineLayout) -> Kernel:
    size, piece_weights = isa.vector_bytes, layout.piece_weights
    piece_sums, piece_tiles = 4 * piece_weights, piece_weights // isa.tile

    @inline
    def multiply_part(
        e: Emitter,
        a: Record,
        thread: Record,
        x: Value,
        first: Value,
        stop: Value,
        piece: Value,
        pieces: Value,
        out: Value,
    ) -> None:
        picks, running = nonzero_columns(e, thread.work + _PICKS, x, first, stop), thread.work + _RUNNING
        count, weights, line_bytes = picks.count.value, a.weights + piece * PIECE, pieces_in(layout, a.rows) * PIECE
        vectors, stretch = pieces * (piece_sums // size), ByteSum.capacity(3) // _QUADS
        thread.picked_bytes += count * pieces * PIECE
        for sums in (out, running):
            e.clear(sums, vectors * size)
        for places in picks.in_streams(4 * _QUADS):
            lines, upcoming = ([weights + picks[place + step] * line_bytes for place in places] for step in range(2))
            values = [(place < count).choose(e.scalar(I8, x + picks[place]).to(I32) & 255, 0) for place in places]
            _add_lines(e, layout, lines, upcoming, values, pieces, running)
            with e.when(((places[0] + 1) % stretch).equals(0)):
                _move_sums(e, running, out, vectors)
        _move_sums(e, running, out, vectors)

    @inline
    def finishes_last(e: Emitter, counter: Value, parts: Value) -> Value:
        last = e.atomic_add(counter, e.constant(I64, 1)).equals(parts - 1)
        with e.when(last):
            e.store(counter, e.constant(I64, 0))
        return last.choose(e.constant(I64, 1), 0)

    @inline
    def write_slab(
        e: Emitter, a: Record, rounded: Value, token: Value, sums: Value, parts: Value, piece: Value, pieces: Value
    ) -> None:
        for part in e.range(parts - 1):
            other = sums + (part + 1) * a.partials_stride
            for index in e.range(pieces * (piece_sums // size)):
                e.store(sums + index * size, e.load(I32, sums + index * size) + e.load(I32, other + index * size))
        first = piece * piece_tiles
        for tile in e.range((pieces * piece_tiles).at_most((a.rows + isa.tile - 1) // isa.tile - first)):
            write_tile(e, word_layout(isa), a, sums + tile * (4 * isa.tile), rounded, token, first + tile)

    def sparse_columns(a: Any, thread: Any) -> None:
        rounded = thread.private if a.tokens == 1 else a.input
        all_pieces, lots = (a.rows + piece_weights - 1) // piece_weights, (a.columns + 63) // 64
        slabs = least((thread.threads - 1) // (_THREADS_PER_SLAB * a.tokens) + 1, (all_pieces + 1) // 2)
        parts = least((PARTS_PER_THREAD * thread.threads - 1) // (slabs * a.tokens) + 1, lots)
        while claim_item(thread, a.tokens * slabs * parts):
            group, part = thread.item // parts, thread.item % parts
            token, slab = group // slabs, group % slabs
            piece = all_pieces * slab // slabs
            pieces = all_pieces * (slab + 1) // slabs - piece
            first, stop = lots * part // parts * 64, lots * (part + 1) // parts * 64
            sums = a.partials + token * parts * a.partials_stride + piece * piece_sums
            x = rounded + token * a.input_stride
            multiply_part(a, thread, x, first, stop, piece, pieces, sums + part * a.partials_stride)
            if finishes_last(a.counters + group * CACHE_LINE, parts):
                write_slab(a, rounded, token, sums, parts, piece, pieces)

    return sparse_columns
