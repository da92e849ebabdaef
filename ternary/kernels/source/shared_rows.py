"""Rows that are stored in lines, times several tokens: a row is unpacked once for all tokens that need it."""

from ternary.kernels.isa import Isa
from ternary.kernels.lines import PIECE, LineLayout
from ternary.kernels.source.picks import line_offsets, pieces_in
from ternary.kernels.source.record import Record
from ternary.kernels.source.unpacking import unpack_digits
from ternary.kernels.source.values import F32, I8, I32, I64, Value, Variable
from ternary.kernels.source.vector import ByteSum, Emitter

ROWS = 256  # at a time
_AHEAD = 4  # rows between a prefetch and its use


def most_tokens(isa: Isa) -> int:
    """At a time, so that their activations stay in the first-level cache. Half of them fit in the registers."""
    return 16 if isa.vector_bytes == 64 else 8


def multiply_open_rows(
    e: Emitter,
    layout: LineLayout,
    a: Record,
    thread: Record,
    rows: tuple[Value, Value],
    tokens: tuple[Value, Value],
    masks: Value,
    sums: Value,
) -> None:
    """Rows and tokens are a start and a count. `sums` is [token][row]; those of closed gates are left as they were."""
    (first_row, row_count), (first_token, token_count) = rows, tokens
    size, line_bytes, at_once = e.isa.vector_bytes, pieces_in(layout, a.columns) * PIECE, most_tokens(e.isa) // 2
    gates, activations = a.out + first_token * a.out_stride + 4 * first_row, a.input + first_token * a.input_stride
    for index in e.range(row_count // e.isa.lanes):
        bits = Variable(e.full(I32, 0))
        for token in e.range(token_count):
            is_open = e.load(F32, gates + token * a.out_stride + index * size) > 0.0
            bits.value |= is_open.choose((e.constant(I32, 1) << token.to(I32)).spread(e.isa.lanes), 0)
        e.store(masks + index * size, bits.value)
    for row in e.range(row_count):
        left, line = Variable(e.scalar(I32, masks + 4 * row).to(I64)), a.weights + (first_row + row) * line_bytes
        thread.picked_bytes += (left.value > 0).choose(line_bytes, 0)
        for _ in e.range((e.bit_count(left.value) + (at_once - 1)) // at_once):
            wanted = e.bit_count(left.value).at_most(at_once)
            for count in range(1, at_once + 1):
                with e.when(wanted.equals(count)):
                    own = [_take_lowest_bit(e, left) for _ in range(count)]
                    inputs = [activations + token * a.input_stride for token in own]
                    for token, total in zip(own, _products(e, layout, line, line_bytes, inputs), strict=True):
                        e.store(sums + 4 * (token * ROWS + row), total)


def _take_lowest_bit(e: Emitter, bits: Variable) -> Value:
    """Returns its number."""
    rest = bits.value & (bits.value - 1)
    number, bits.value = e.bit_count(bits.value - rest - 1), rest
    return number


def _products(e: Emitter, layout: LineLayout, line: Value, line_bytes: Value, inputs: list[Value]) -> list[Value]:
    size, chains = e.isa.vector_bytes, min(4, 8 // len(inputs)) if e.isa.has_dot else 1  # for the latency
    sums, upcoming = [[ByteSum(e, layout.levels) for _ in range(chains)] for _ in inputs], line + _AHEAD * line_bytes
    for offset in line_offsets(e, layout, line_bytes, [upcoming], [*own for own in sums], level=1):
        for digit, codes in enumerate(unpack_digits(e, layout.base3, e.load(I8, line + offset))):
            for own, source in zip(sums, inputs, strict=True):
                own[digit % chains].add(codes, e.load(I8, source + offset * layout.digits + digit * size))
    return [sum((chain.total() for chain in others), first.total()).reduce() for first, *others in sums]
