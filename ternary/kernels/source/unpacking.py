"""From stored bytes to codes, a byte each."""

from collections.abc import Iterator, Sequence

from ternary.kernels import triples
from ternary.kernels.digits import VALUES_PER_QUARTER
from ternary.kernels.layout import STEP_QUADS, Layout
from ternary.kernels.source.values import I8, I16, Value
from ternary.kernels.source.vector import Emitter

UPPER_VALUES = [index // 8 * (VALUES_PER_QUARTER // 9) + index % 8 for index in range(32)]


def unpack_digits(e: Emitter, base3: bool, packed: Value) -> Iterator[Value]:
    """Each byte's five trits or four bit pairs, lowest first."""
    if not base3:
        yield from (e.bit_field(packed, 2 * place, 2) for place in range(4))
    elif e.isa.byte_tables:  # as `trit_bytes` has spread them
        yield from _look_up_trits(e, range(64), 2, packed)
        yield from _look_up_trits(e, UPPER_VALUES, 3, upper_index(e, packed))
    else:
        four = _remainder(packed, 81)
        three = _remainder(four, 27)
        yield from _look_up_trits(e, range(27), 3, three)
        yield (three - four) & 3  # 0, -27 and -54 end in 0, 1 and 2
        yield (packed - four) & 3  # and so do 0, 81 and 162


def upper_index(e: Emitter, packed: Value) -> Value:
    """With byte tables: where the number that each byte's last three trits make is in `UPPER_VALUES`."""
    return e.shift_bytes(packed, 3) & e.held_bytes(24) | e.look_up_bytes([value // 9 for value in range(64)], packed)


def bit_pairs(codes: Sequence[Value]) -> Value:
    """Four vectors of codes as one, the first in the lowest bits."""
    first, second, third, fourth = (each.view(I16) for each in codes)
    return first | (second << 2) | (third << 4) | (fourth << 6)


def _look_up_trits(e: Emitter, values: Sequence[int], count: int, index: Value) -> Iterator[Value]:
    return (e.look_up_bytes([value // 3**place % 3 for value in values], index) for place in range(count))


def _remainder(value: Value, divisor: int) -> Value:
    """Of bytes below three times the divisor."""
    value = value.unsigned_min(value - divisor)
    return value.unsigned_min(value - divisor)


def unpack_step(e: Emitter, layout: Layout, address: Value) -> Iterator[Value]:
    """One panel's codes for each quad of a step, a byte each."""
    if layout.base3:
        yield from unpack_digits(e, True, e.load(I8, address))
        return
    if layout.binary and not layout.expanded:
        packed = e.load(I8, address)
        yield (packed + packed) & 2
        yield from (e.shift_bytes(packed, place) & 2 for place in range(STEP_QUADS - 1))
        return
    for quad in range(STEP_QUADS):
        codes, bits = None, 0  # a plane takes as many words as it has bits, so `bits` counts both
        for width in layout.planes:
            word, place = divmod(quad, 8 // width)
            field = e.bit_field(e.load(I8, address + (bits + word) * layout.word_bytes), place * width, width)
            codes = field if codes is None else codes | (field.view(I16) << bits).view(I8)
            bits += width
        assert codes is not None
        yield codes


def unpack_triples(e: Emitter, codes: Value, batch: Value | int) -> Iterator[tuple[Value, Value]]:
    """Each triple of a batch: its magnitudes, and bytes that have its signs and are never zero."""
    start = codes + batch * triples.BATCH_BYTES
    signs = e.load(I8, start)
    for number, magnitudes in enumerate(_nibbles(e, start + triples.VECTOR, triples.TRIPLES)):
        yield magnitudes, signs | 1 if number == 0 else signs
        signs = e.pinned((signs + signs) | 1 if number == 0 else signs + signs)


def unpack_pairs(e: Emitter, codes: Value) -> Iterator[Value]:
    return _nibbles(e, codes + triples.BATCHES * triples.BATCH_BYTES, triples.PAIRS)


def _nibbles(e: Emitter, address: Value, count: int) -> Iterator[Value]:
    return (e.bit_field(e.load(I8, address + n // 2 * triples.VECTOR), n % 2 * 4, 4) for n in range(count))
