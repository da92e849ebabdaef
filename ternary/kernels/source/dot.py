"""Packed weights times int8 activations by dot-product instructions: any layout, and the fastest for few tokens."""

import itertools
from collections.abc import Iterator
from typing import Any

from ternary.kernels.isa import Isa
from ternary.kernels.layout import Layout
from ternary.kernels.records import TOKEN_TILE
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.products import add_group, segment_at, write_tile
from ternary.kernels.source.record import Record
from ternary.kernels.source.unpacking import unpack_step
from ternary.kernels.source.values import F32, I8, I32, I64, Value, Variable
from ternary.kernels.source.vector import ByteSum, Emitter
from ternary.kernels.source.work import Kernel, claim_neighbour, extend_claim, least

_PREFETCH_BYTES = 6144  # for all streams together
_STREAMS = 2  # for a lone token: a core fetches far-apart streams faster than one
_TOKEN_BLOCK = 64  # their activations stay in the cache while the rows pass


def _tile_product(layout: Layout, tokens: int, tiles: int = 1) -> Any:
    isa, group = layout.isa, layout.group
    # Panels count on from one tile to the next.
    cells = list(itertools.product(range(tokens), range(tiles * isa.panels)))
    chains = 2 if tokens * tiles == 1 and isa.has_dot else 1  # enough independent sums to hide the latency
    in_order = tokens > 1 and layout.levels > 4  # or LLVM does token after token, and spills the codes
    step_bytes, step_columns = layout.step_words * layout.word_bytes, 4 * layout.step_quads
    # A stretch is the fewest whole steps that are also whole segments. Steps in which a segment ends are unrolled.
    segment = layout.segment or layout.block
    stretch = layout.block if layout.base3 else max(segment, step_columns)
    steps = -(-stretch // step_columns)
    inner_ends = {end // step_columns: end for end in range(segment, stretch, segment)}

    @inline
    def multiply(e: Emitter, a: Record, weights: Value, apart: Value, activations: Value, out: Value) -> None:
        """The tiles are `apart` in bytes."""
        rows = [activations + token * a.input_stride for token in range(tokens)]
        segments = a.segments
        sums = {cell: [ByteSum(e, layout.levels, in_order) for _ in range(chains)] for cell in cells}
        totals = {cell: Variable(e.full(F32, 0)) for cell in cells}

        def in_panel(address: Value, panel: int, size: int) -> Value:
            return address + apart * (panel // isa.panels) + panel % isa.panels * size

        def prefetch(address: Value, size: int) -> None:
            level = e.read_once if tokens < TOKEN_TILE else 1
            for tile in range(tiles):
                e.prefetch(address + apart * tile + _PREFETCH_BYTES // tiles, size, level)

        def whole_sum(cell: tuple[int, int]) -> Value:
            return sum((chain.total() for chain in sums[cell][1:]), sums[cell][0].total())

        def open_segment(index: Value) -> None:
            for (token, _), (first, *others) in sums.items():
                first.start(segment_at(e, rows[token] + segments, index).offset.spread(isa.lanes))
                for chain in others:
                    chain.start(e.full(I32, 0))

        def close_segment(index: Value, header: Value, column_in_block: Value) -> None:
            scales = header + column_in_block // group * layout.scale_bytes
            for (token, panel), total in totals.items():
                entry = segment_at(e, rows[token] + segments, index)
                own = in_panel(scales, panel, layout.scale_bytes // isa.panels)
                total.value = add_group(e, layout, total.value, whole_sum((token, panel)), own, entry)

        def step_quads(words: Value, column: Value) -> Iterator[int]:
            """Adds one step's products, and gives way before each quad."""
            prefetch(words, 0 if layout.expanded else step_bytes)
            panels = [unpack_step(e, layout, in_panel(words, n, isa.vector_bytes)) for n in range(tiles * isa.panels)]
            for quad, codes in enumerate(zip(*panels, strict=True)):
                yield quad
                for token, row in enumerate(rows):
                    four = e.broadcast(I32, row + column + 4 * quad).view(I8)
                    for panel, own in enumerate(codes):
                        sums[token, panel][quad % chains].add(own, four)

        def add_stretch(block: Value, number: Value) -> None:
            header, start = weights + block * layout.block_bytes, number * stretch
            words, column = header + layout.header_bytes + number * (steps * step_bytes), block * layout.block + start
            index, done = block * (layout.block // segment) + number * (stretch // segment), 0
            if group:
                open_segment(index)
            for special in (*inner_ends, steps):
                if special > done:
                    for step in e.range(special - done):
                        list(step_quads(words + (step + done) * step_bytes, column + (step + done) * step_columns))
                if end := inner_ends.get(special):
                    for quad in step_quads(words + special * step_bytes, column + special * step_columns):
                        if special * step_columns + 4 * quad == end:
                            close_segment(index, header, start + (end - segment))
                            open_segment(index := index + 1)
                done = special + 1
            if group:
                close_segment(index, header, start + (stretch - segment))

        for block in e.range((a.columns + layout.block - 1) // layout.block):
            prefetch(weights + block * layout.block_bytes, layout.header_bytes)
            for number in e.range(layout.block // stretch):
                add_stretch(block, number)
            for cell in cells:
                for chain in sums[cell]:
                    chain.widen()
        for index, cell in enumerate(cells):
            e.store(out + index * isa.vector_bytes, totals[cell].value if group else whole_sum(cell))

    return multiply


@inline
def source_tile(e: Emitter, a: Record, tile: Value) -> Value:
    source = Variable(tile)
    with e.when(a.picks > 0):
        source.value = e.scalar(I64, a.picks + 8 * tile)
    return source.value


@inline
def prefetch_tile_output(e: Emitter, a: Record, tile: Value) -> None:
    """What `write_tile` will need for the first token, which the stream of weights has pushed out of the cache."""
    size = 4 * e.isa.tile
    e.prefetch(a.row_scales + tile * size, size)
    e.prefetch(a.out + tile * size, size)


@inline
def in_place(e: Emitter, a: Record, weights: Value, work: Value) -> Value:
    return weights


def build(isa: Isa, layout: Layout) -> Kernel:
    return dot_kernel(layout, layout.block_bytes, in_place)


def dot_kernel(layout: Layout, block_bytes: int, fetch_tile: Any) -> Kernel:
    """`fetch_tile` takes a stored tile, whose blocks have `block_bytes`, and gives its address in `layout`."""
    one, two, four = (_tile_product(layout, tokens) for tokens in (1, 2, TOKEN_TILE))
    in_streams, streams = not layout.expanded, _tile_product(layout, 1, _STREAMS)
    tile_rows, block, word_bytes = layout.isa.tile, layout.block, layout.word_bytes

    @inline
    def write(e: Emitter, a: Record, totals: Value, activations: Value, token: Value, tile: Value) -> None:
        write_tile(e, layout, a, totals, activations, token, tile)

    def dot(a: Any, thread: Any) -> None:
        activations = thread.private if a.tokens == 1 else a.input
        tiles = (a.rows + tile_rows - 1) // tile_rows
        tile_bytes = (a.columns + block - 1) // block * block_bytes
        items = tiles * ((a.tokens + _TOKEN_BLOCK - 1) // _TOKEN_BLOCK)
        while claim_neighbour(thread, items):
            item = thread.item
            apart = (thread.stop - item) // _STREAMS
            if in_streams and apart > 0 and a.tokens == 1 and a.picks == 0:
                stop = extend_claim(thread, item + apart * _STREAMS)
                for first in range(item, item + apart):
                    for tile in range(first, stop, apart):
                        prefetch_tile_output(a, tile)
                    streams(a, a.weights + first * tile_bytes, apart * tile_bytes, activations, thread.work)
                    for index in range(_STREAMS):
                        write(a, thread.work + index * word_bytes, activations, 0, first + index * apart)
                continue
            tile, start = item % tiles, item // tiles * _TOKEN_BLOCK
            weights = fetch_tile(a, a.weights + source_tile(a, tile) * tile_bytes, thread.work)
            prefetch_tile_output(a, tile)
            for first in range(start, least(start + _TOKEN_BLOCK, a.tokens), TOKEN_TILE):
                count, rows = least(TOKEN_TILE, a.tokens - first), activations + first * a.input_stride
                if count == 1:
                    one(a, weights, 0, rows, thread.work)
                elif count == 2:
                    two(a, weights, 0, rows, thread.work)
                else:
                    four(a, weights, 0, rows, thread.work)
                for index in range(count):
                    write(a, thread.work + index * word_bytes, activations, first + index, tile)

    return dot
