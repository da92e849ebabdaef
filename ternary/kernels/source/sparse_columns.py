"""A matrix times a few tokens that are mostly zero: a column whose activation rounds to zero is never read.

Threads share out the columns, and with many threads also slabs of the rows. Whoever finishes a slab's last part adds
the parts up, so no barrier is needed for that. The sums are integers, and so have the same bits in any order.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from ternary.kernels.isa import Isa
from ternary.kernels.layout import word_layout
from ternary.kernels.lines import PIECE, LineLayout
from ternary.kernels.records import CACHE_LINE, MAX_WIDTH, PARTS_PER_THREAD
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.picks import PADDING_BYTES, Picks, pieces_in, prefetch_lines
from ternary.kernels.source.products import write_tile
from ternary.kernels.source.record import Record
from ternary.kernels.source.unpacking import unpack_digits
from ternary.kernels.source.values import I8, I32, I64, Value
from ternary.kernels.source.vector import ByteSum, Emitter
from ternary.kernels.source.work import Kernel, Scratch, claim_item, least

_QUADS = 20  # of picked columns, which are added up in registers while their next pieces are prefetched
_BATCH = 4 * _QUADS
_THREADS_PER_SLAB = 4  # with more, the one that adds up their parts would keep the others waiting

_scratch = Scratch()
_PICKS = _scratch.take(4 * MAX_WIDTH + PADDING_BYTES)
_VALUES = _scratch.take(MAX_WIDTH + 4)


def _list_columns(e: Emitter, work: Value, activations: Value, first: Value, stop: Value, line_bytes: Value) -> Picks:
    """The offsets of the lines that are needed, with their activations at `_VALUES`."""
    picks, lanes = Picks(e, work + _PICKS), e.isa.lanes
    for index in e.range((stop - first) // lanes):
        column = first + index * lanes
        picks.extend(e.count_from(column), (e.load(I8, activations + column, lanes).to(I32) & 255) > 0)
    for index in e.range(picks.count.value):
        column = picks[index]
        e.store(work + _VALUES + index, e.scalar(I8, activations + column))
        e.store(picks.at(index), (column * line_bytes).to(I32))
    e.store(work + _VALUES + picks.count.value, e.constant(I32, 0))
    picks.repeat_last(_BATCH + 4)
    return picks


def _add_piece(
    e: Emitter,
    layout: LineLayout,
    prefetch: Callable[[list[Value]], None],
    weights: Value,
    picks: Picks,
    values: Value,
    first: Value,
    out: Value,
) -> None:
    """A batch of the picked columns' quads, for the rows in one piece of their lines. `prefetch` takes list places."""
    quads = ((picks.count.value + 3) // 4 - first).at_most(_QUADS)
    size, panels = e.isa.vector_bytes, e.isa.panels
    sweeps = [(offset, panel) for offset in range(0, PIECE, size) for panel in range(0, 4, panels)]
    for number, (offset, first_panel) in enumerate(sweeps):
        sums = [[ByteSum(e, 3) for _ in range(layout.digits)] for _ in range(panels)]
        for quad in e.range(quads):
            index = (first + quad) * 4
            prefetch([index + slot for slot in range(number, 4, len(sweeps))])
            lines = [e.load(I8, weights + picks[index + slot] + offset) for slot in range(4)]
            four = e.broadcast(I32, values + index).view(I8)
            for totals, packed in zip(sums, e.interleave(lines, within_16_bytes=True)[first_panel:], strict=False):
                for total, codes in zip(totals, unpack_digits(e, layout.base3, packed), strict=True):
                    total.add(codes, four)
        for panel, totals in enumerate(sums, first_panel):
            for digit, total in enumerate(totals):
                where = out + 4 * (offset * layout.digits + digit * size + panel * e.isa.lanes)
                e.store(where, e.load(I32, where) + total.total())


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
        picks = _list_columns(e, thread.work, x, first, stop, pieces_in(layout, a.rows) * PIECE)
        count, weights, values, tokens = picks.count.value, a.weights + piece * PIECE, thread.work + _VALUES, a.tokens
        thread.picked_bytes += count * pieces * PIECE

        def prefetch(own: Value, places: list[Value]) -> None:
            """For the piece after this one, which is the next batch's first after the last."""
            wraps = (own + 1).equals(pieces)
            later, skipped = (
                wraps.choose(weights, weights + (own + 1) * PIECE),
                wraps.choose(e.constant(I64, _BATCH), 0),
            )
            prefetch_lines(e, tokens, [later + picks[place + skipped] for place in places])

        for index in e.range(count.at_most(_BATCH)):
            prefetch_lines(e, tokens, [weights + picks[index]])
        for index in e.range(pieces * (piece_sums // size)):
            e.store(out + index * size, e.full(I32, 0))
        for batch in e.range((count + (_BATCH - 1)) // _BATCH):
            for own in e.range(pieces):
                source, sums = weights + own * PIECE, out + own * piece_sums
                _add_piece(e, layout, partial(prefetch, own), source, picks, values, batch * _QUADS, sums)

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
