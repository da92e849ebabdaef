"""What the matrix kernels share: scaling integer sums, and writing results out."""

from ternary.kernels.layout import Layout
from ternary.kernels.records import SEGMENT, Combine
from ternary.kernels.source.functions import gelu, silu
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import F32, I32, Value
from ternary.kernels.source.vector import Emitter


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
