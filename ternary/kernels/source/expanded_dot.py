"""Ternary weights times many tokens, where dot products beat tables: a tile is unpacked once for all of them."""

from dataclasses import replace

from ternary.kernels.isa import Isa
from ternary.kernels.layout import TERNARY_BLOCK, Layout
from ternary.kernels.records import MAX_WIDTH, TOKEN_TILE
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.dot import dot_kernel
from ternary.kernels.source.record import Record
from ternary.kernels.source.unpacking import unpack_step
from ternary.kernels.source.values import I8, Value
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, Scratch


def build(isa: Isa, layout: Layout) -> Kernel:
    expanded, scratch, size = replace(layout, expanded=True), Scratch(), isa.vector_bytes
    scratch.take(TOKEN_TILE * layout.word_bytes)  # the totals of `dot_kernel`
    tile_at = scratch.take((MAX_WIDTH // TERNARY_BLOCK + 1) * expanded.block_bytes)

    @inline
    def expand(e: Emitter, a: Record, weights: Value, work: Value) -> Value:
        # The last step of a base-3 block has a quad to spare, which the next block then overwrites.
        for block in e.range((a.columns + TERNARY_BLOCK - 1) // TERNARY_BLOCK):
            source, out = weights + block * layout.block_bytes, work + tile_at + block * expanded.block_bytes
            for offset in range(0, layout.header_bytes, size):
                e.store(out + offset, e.load(I8, source + offset))
            for step in e.range(layout.steps):
                words = source + layout.header_bytes + step * (layout.step_words * layout.word_bytes)
                quads = out + layout.header_bytes + step * (layout.step_quads * layout.word_bytes)
                for panel in range(isa.panels):
                    for quad, codes in enumerate(unpack_step(e, layout, words + panel * size)):
                        e.store(quads + (quad * layout.word_bytes + panel * size), codes)
        return work + tile_at

    return dot_kernel(expanded, layout.block_bytes, expand)
