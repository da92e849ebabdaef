"""What the matrix kernels share: unpacking codes, scaling integer sums, and writing results out."""

from collections.abc import Iterator

from ternary.kernels import triples
from ternary.kernels.layout import STEP_QUADS, Layout
from ternary.kernels.records import SEGMENT, Combine
from ternary.kernels.source.functions import gelu, silu
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import F32, I8, I16, I32, Value
from ternary.kernels.source.vector import Emitter

_TRITS_AS_BIT_PAIRS = [sum(value // 3**place % 3 << 2 * place for place in range(4)) for value in range(81)]


def unpack_step(e: Emitter, layout: Layout, address: Value) -> Iterator[Value]:
    """One panel's codes for each quad of a step, a byte each."""
    if layout.base3:
        packed = e.load(I8, address)
        low = packed.unsigned_min(packed - 81)
        low = low.unsigned_min(low - 81)
        pairs = e.look_up_bytes(_TRITS_AS_BIT_PAIRS, low)
        yield from (e.bit_field(pairs, 2 * place, 2) for place in range(4))
        yield (packed - low) & 3  # 0, 81 and 162 end in 0, 1 and 2
        return
    if layout.binary:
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


def segment_at(e: Emitter, segments: Value, index: Value | int = 0) -> Record:
    return Record(e, segments + index * SEGMENT.itemsize, SEGMENT.fields)


def add_group(e: Emitter, layout: Layout, total: Value, sums: Value, scales: Value, segment: Record) -> Value:
    """Add one group's exact sums to a float total. `scales` is the address of one panel's scales."""
    format = "F16" if layout.half_scales else "F32"
    total = e.fma(sums.to(F32), e.load_floats(format, scales) * segment.scale, total)
    if layout.has_mins:
        total = e.fma(e.load_floats(format, scales + layout.header_bytes // 2), segment.sum, total)
    return total


def emit_output(e: Emitter, combine: Value, out: Value, product: Value, rows_left: Value) -> None:
    """Past the last row the output stays zero even if the input is not finite, since later passes read that padding."""
    product = (e.vector(I32, range(e.isa.lanes)) < rows_left.to(I32)).choose(product, 0.0)
    with e.when(combine.equals(int(Combine.STORE))):
        e.store(out, product)
    with e.when(combine.equals(int(Combine.ADD))):
        e.store(out, e.load(F32, out) + product)
    with e.when(combine.equals(int(Combine.SILU_GATE))):
        e.store(out, silu(e, e.load(F32, out)) * product)
    with e.when(combine.equals(int(Combine.RELU2_GATE))):
        gate = e.load(F32, out).at_least(0.0)
        e.store(out, gate * gate * product)
    with e.when(combine.equals(int(Combine.GELU_GATE))):
        e.store(out, gelu(e, e.load(F32, out)) * product)


def write_tile(
    e: Emitter,
    layout: Layout,
    a: Record,
    totals: Value,
    activations: Value,
    token: Value,
    tile: Value,
    centred: bool = False,
) -> None:
    """Scale one token's totals for a tile of rows, and combine them with the output.

    With groups the totals are floats. Without, they are sums over codes, or over code - zero if `centred`.
    """
    first = tile * layout.word_bytes
    out, row_scales = a.out + token * a.out_stride + first, a.row_scales + first
    segment, combine = segment_at(e, activations + token * a.input_stride + a.segments), a.combine
    rows_left = a.rows - tile * e.isa.tile
    for panel in e.range(e.isa.panels):
        offset = panel * e.isa.vector_bytes
        scales = e.load(F32, row_scales + offset)
        if layout.group:
            product = e.load(F32, totals + offset) * scales
        else:
            sums = e.load(I32, totals + offset) + (0 if centred else segment.offset)
            product = sums.to(F32) * (scales * segment.scale)
        emit_output(e, combine, out + offset, product, rows_left - panel * e.isa.lanes)
