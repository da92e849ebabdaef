"""What the kernels that skip lines share: listing the lines that are needed, and multiplying picked rows."""

from collections.abc import Callable

from ternary.kernels.lines import PIECE, LineLayout
from ternary.kernels.source.record import Record
from ternary.kernels.source.unpacking import unpack_digits
from ternary.kernels.source.values import I8, I32, I64, Value, Variable
from ternary.kernels.source.vector import ByteSum, Emitter

_ROWS = 4  # they share the loading of activations
_AHEAD = 8  # rows between a prefetch and its use
PADDING_BYTES = 512  # that a list needs after its last entry


class Picks:
    """A list of int32 line numbers."""

    def __init__(self, e: Emitter, address: Value) -> None:
        self._e, self._address, self.count = e, address, Variable(e.constant(I64, 0))

    def at(self, index: Value) -> Value:
        return self._address + 4 * index

    def __getitem__(self, index: Value) -> Value:
        return self._e.scalar(I32, self.at(index)).to(I64)

    def extend(self, lines: Value, wanted: Value) -> None:
        """By the wanted lanes of a vector."""
        kept, count = self._e.compress(lines, wanted)
        self._e.store(self.at(self.count.value), kept)
        self.count.value += count

    def repeat_last(self, count: int) -> None:
        """Past the end, so that loops need no bounds."""
        e, end = self._e, self.count.value
        last = e.broadcast(I32, self.at((end - 1).at_least(0)))
        for start in range(0, count, e.isa.lanes):
            e.store(self.at(end + start), last)


def prefetch_lines(e: Emitter, tokens: Value, addresses: list[Value]) -> None:
    """A lone token reads a line once, so it need not push anything out of the outer caches."""
    once = (tokens if e.isa.read_once_hint else e.constant(I64, 0)).equals(1)
    for level, condition in enumerate([once, once.equals(False)]):
        with e.when(condition):
            for address in addresses:
                e.prefetch(address, level=level)


def pieces_in(layout: LineLayout, length: Value) -> Value:
    return (length + (layout.piece_weights - 1)) // layout.piece_weights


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
    pieces, size, count, tokens = pieces_in(layout, a.columns), e.isa.vector_bytes, picks.count.value, a.tokens
    line_bytes, stretch = pieces * PIECE, ByteSum.capacity(layout.levels) // (layout.piece_weights // size)
    thread.picked_bytes += count * line_bytes
    picks.repeat_last(_ROWS + _AHEAD)
    for index in e.range(count.at_most(_AHEAD)):
        for piece in e.range(pieces):
            prefetch_lines(e, tokens, [weights + picks[index] * line_bytes + piece * PIECE])
    for group in e.range((count + _ROWS - 1) // _ROWS):
        rows = [picks[group * _ROWS + slot] for slot in range(_ROWS)]
        lines = [weights + row * line_bytes for row in rows]
        upcoming = [weights + picks[group * _ROWS + _AHEAD + slot] * line_bytes for slot in range(_ROWS)]
        sums = [ByteSum(e, layout.levels) for _ in rows]
        for number in e.range((pieces + stretch - 1) // stretch):
            for index in e.range((pieces - number * stretch).at_most(stretch)):
                start = (number * stretch + index) * PIECE
                prefetch_lines(e, tokens, [line + start for line in upcoming])
                for offset in (start + step for step in range(0, PIECE, size)):
                    inputs = [e.load(I8, activations + offset * layout.digits + n * size) for n in range(layout.digits)]
                    for total, line in zip(sums, lines, strict=True):
                        for codes, x in zip(
                            unpack_digits(e, layout.base3, e.load(I8, line + offset)), inputs, strict=True
                        ):
                            total.add(codes, x)
            for total in sums:
                total.widen()
        for slot, (row, total) in enumerate(zip(rows, sums, strict=True)):
            take(group * _ROWS + slot, row, total.total().reduce())
