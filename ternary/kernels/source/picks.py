"""What the kernels that skip lines share: listing the lines that are needed, and multiplying picked rows."""

from collections.abc import Callable, Iterator

from ternary.kernels.lines import PIECE, LineLayout
from ternary.kernels.source.record import Record
from ternary.kernels.source.unpacking import unpack_digits
from ternary.kernels.source.values import I8, I32, I64, Value, Variable
from ternary.kernels.source.vector import ByteSum, Emitter

_ROWS = 8  # they share the loading of activations
_AHEAD = 1, 2  # places between a prefetch and its use. It is made twice, since a busy processor drops some
PADDING_BYTES = 128  # that a list needs after its last entry


class Picks:
    """A list of int32 line numbers."""

    def __init__(self, e: Emitter, address: Value) -> None:
        self._e, self._address, self.count = e, address, Variable(e.constant(I64, 0))

    def at(self, index: Value) -> Value:
        return self._address + 4 * index

    def __getitem__(self, index: Value) -> Value:
        return self._e.scalar(I32, self.at(index)).to(I64)

    def extend(self, first: Value, wanted: Value) -> None:
        """By those of the lines from `first` whose lanes are wanted."""
        lanes, count = self._e.wanted_lanes(wanted)
        self._e.store(self.at(self.count.value), lanes + first.to(I32))
        self.count.value += count

    def in_streams(self, streams: int) -> Iterator[list[Value]]:
        """A loop over places in the list, one from each part of it, since far-apart lines are fetched faster.

        The last pick is repeated past the end, so that these places and those after them need no bounds.
        """
        e, end = self._e, self.count.value
        last, length = e.broadcast(I32, self.at((end - 1).at_least(0))), (end + (streams - 1)) // streams
        for start in range(0, streams + max(_AHEAD), e.isa.lanes):
            e.store(self.at(end + start), last)
        for index in e.range(length):
            yield [index + length * stream for stream in range(streams)]


def nonzero_columns(e: Emitter, address: Value, activations: Value, first: Value, stop: Value) -> Picks:
    picks, lanes = Picks(e, address), e.isa.lanes
    for index in e.range((stop - first) // lanes):
        column = first + index * lanes
        picks.extend(column, (e.load(I8, activations + column, lanes).to(I32) & 255) > 0)
    return picks


def pieces_in(layout: LineLayout, length: Value) -> Value:
    return (length + (layout.piece_weights - 1)) // layout.piece_weights


def line_offsets(
    e: Emitter, layout: LineLayout, line_bytes: Value, upcoming: list[Value], sums: list[ByteSum], level: int
) -> Iterator[Value]:
    """A loop over a line's vectors. It prefetches the `upcoming` lines, and widens the sums in time."""
    size, pieces = e.isa.vector_bytes, line_bytes // PIECE
    stretch = ByteSum.capacity(layout.levels) // (layout.piece_weights // size)
    for number in e.range((pieces + stretch - 1) // stretch):
        for index in e.range((pieces - number * stretch).at_most(stretch)):
            start = (number * stretch + index) * PIECE
            for line in upcoming:
                e.prefetch(line + start, level=level)
            yield from (start + step for step in range(0, PIECE, size))
        for total in sums:
            total.widen()


def multiply_rows(
    e: Emitter,
    layout: LineLayout,
    a: Record,
    thread: Record,
    weights: Value,
    picks: Picks,
    activations: Value,
    take: Callable[[Value, Value, Value], None],
) -> None:
    """Gives `take` each pick's place in the list, its row and its sum over codes. The last pick may come again."""
    size, count, line_bytes = e.isa.vector_bytes, picks.count.value, pieces_in(layout, a.columns) * PIECE
    thread.picked_bytes += count * line_bytes
    for places in picks.in_streams(_ROWS):
        rows = [picks[place] for place in places]
        lines = [weights + row * line_bytes for row in rows]
        upcoming = [weights + picks[place + step] * line_bytes for step in _AHEAD for place in places]
        sums = [ByteSum(e, layout.levels) for _ in rows]
        for offset in line_offsets(e, layout, line_bytes, upcoming, sums, e.read_once):
            inputs = [e.load(I8, activations + offset * layout.digits + n * size) for n in range(layout.digits)]
            for total, line in zip(sums, lines, strict=True):
                for codes, x in zip(unpack_digits(e, layout.base3, e.load(I8, line + offset)), inputs, strict=True):
                    total.add(codes, x)
        for place, row, total in zip(places, rows, sums, strict=True):
            take(place, row, total.total().reduce())
