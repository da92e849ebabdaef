"""Ternary weights as indices into the tables of `memory_tables`: a byte for each four.

That kernel makes them for its own part. With many threads, the parts have too few tokens to share that cost, so this
one makes them first for the whole matrix.
"""

from typing import Any, NamedTuple

from ternary.kernels import sparse_quads, triples
from ternary.kernels.isa import Isa
from ternary.kernels.layout import TERNARY_BLOCK, Layout
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.record import Record
from ternary.kernels.source.unpacking import unpack_pairs, unpack_triples
from ternary.kernels.source.values import I8, I16, I32, Value
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, Scratch, claim_neighbour

TABLES_AT_ONCE = 8  # 21 KB with AVX2, which leaves room in a 32 KB cache
ENTRIES = 81
PASSES = TERNARY_BLOCK // (4 * TABLES_AT_ONCE)
ROOM_BYTES = triples.HALF // 4 * triples.VECTOR


class Indices(NamedTuple):
    """For one block of columns: indices as [pass][row][table], then scales as [group][row]."""

    start: Value
    rows: Value

    @classmethod
    def shared(cls, layout: Layout, a: Record, block: Value) -> Indices:
        rows = (a.rows + (layout.isa.tile - 1)) // layout.isa.tile * layout.isa.tile
        return cls(a.indices + block * rows * layout.index_bytes, rows)

    def at(self, step: Value, row: Value | int) -> Value:
        return self.start + (step * self.rows + row) * TABLES_AT_ONCE

    def scale(self, group: Value | int, row: Value) -> Value:
        return self.start + self.rows * (PASSES * TABLES_AT_ONCE) + (self.rows * group + row) * 4


def _bit_pairs(layout: Layout, e: Emitter, words: Value) -> list[Value]:
    """A step's two words of two-bit codes."""
    if not layout.binary:
        return [e.load(I16, words + word * layout.word_bytes) for word in range(2)]
    nibbles = [(e.load(I16, words) >> shift) & 0x0F0F for shift in (0, 4)]
    pairs = [(x | (x << 2)) & 0x3333 for x in nibbles]
    return [((x << 1) | (x << 2)) & 0xAAAA for x in pairs]


def _indices_from_words(layout: Layout, e: Emitter, codes: Value, out: Indices, first: Value) -> None:
    """Each byte's four bit pairs become a base-3 number."""
    size = e.isa.vector_bytes
    for step in e.range(PASSES):
        for panel in range(e.isa.panels):
            words = codes + step * (layout.step_words * layout.word_bytes) + panel * size
            nibbles = [x - ((x >> 2) & 0x3333) for x in _bit_pairs(layout, e, words)]
            numbers = [(x - ((x >> 4) & 0x0F0F) * 7).view(I32) for x in nibbles]
            for half, mixed in enumerate(e.interleave(numbers)):
                e.store(out.at(step, first) + (2 * panel + half) * size, mixed)


def _quads_from_triples(e: Emitter, codes: Value, room: Value) -> None:
    """A vector of indices for each of `triples.quad_columns`."""
    size, quads = triples.VECTOR, triples.HALF // 4
    for batch in e.range(triples.BATCHES):
        members = list(unpack_triples(e, codes, batch))
        for first in range(0, triples.TRIPLES, 4):
            shared, shared_signs = members[first + 3]
            for own, trits in enumerate(triples.TRIPLE_TRITS):
                top = e.with_sign(
                    e.shuffle_bytes(e.vector(I8, [27 * trit for trit in trits] * 2), shared), shared_signs
                )
                index = e.with_sign(*members[first + own]) + top + ENTRIES // 2
                e.store(room + (batch * 6 + (first // 4 * 3 + own)) * size, index)
    pairs = list(unpack_pairs(e, codes))
    for number, (low, high) in enumerate(zip(pairs[::2], pairs[1::2], strict=True), quads - 2):
        e.store(room + number * size, low + (high.view(I16) * 9).view(I8))


def _quads_from_sparse(e: Emitter, codes: Value, room: Value) -> None:
    values = e.vector(I8, sparse_quads.VALUES * 2)
    for batch in e.range(sparse_quads.BATCHES):
        for member, (nibbles, signs) in enumerate(unpack_triples(e, codes, batch)):
            index = e.with_sign(e.shuffle_bytes(values, nibbles), signs) + ENTRIES // 2
            e.store(room + (batch * triples.TRIPLES + member) * triples.VECTOR, index)


def _indices_from_quads(e: Emitter, room: Value, out: Indices, first_row: Value) -> None:
    size = triples.VECTOR
    for step in e.range(PASSES // 2):
        by_quad = [e.load(I8, room + (step * TABLES_AT_ONCE + table) * size) for table in range(TABLES_AT_ONCE)]
        for number, by_row in enumerate(e.interleave(by_quad, within_16_bytes=True)):
            for half in range(2):
                where = out.at(step + half * PASSES // 2, first_row) + number * 16
                e.store(where, by_row.shuffle(range(16 * half, 16 * half + 16)))


def write_indices(layout: Layout, e: Emitter, weights: Value, tile: Value, out: Indices, room: Value) -> None:
    """For one block of a tile, which is the `tile`-th in `out`."""
    isa, codes, first = e.isa, weights + layout.header_bytes, tile * e.isa.tile
    for group in range(layout.header_bytes // layout.scale_bytes):
        for panel in range(isa.panels):
            scales = e.load_floats("F16", weights + group * layout.scale_bytes + 2 * isa.lanes * panel)
            e.store(out.scale(group, first + panel * isa.lanes), scales)
    if layout.triples:
        (_quads_from_sparse if layout.sparse_quads else _quads_from_triples)(e, codes, room)
        _indices_from_quads(e, room, out, first)
    else:
        _indices_from_words(layout, e, codes, out, first)


def quad_columns(layout: Layout) -> list[int]:
    """The four columns of each of a block's tables."""
    if layout.triples:
        quads = (sparse_quads if layout.sparse_quads else triples).quad_columns()
        return [half + column for half in (0, triples.HALF) for quad in quads for column in quad]
    return [table // 4 * 16 + table % 4 + 4 * place for table in range(TERNARY_BLOCK // 4) for place in range(4)]


def build(isa: Isa, layout: Layout) -> Kernel:
    room_at, tile_rows = Scratch().take(ROOM_BYTES), isa.tile

    @inline
    def index_tile(e: Emitter, a: Record, tile: Value, work: Value) -> None:
        blocks = (a.columns + TERNARY_BLOCK - 1) // TERNARY_BLOCK
        for block in e.range(blocks):
            weights = a.weights + (tile * blocks + block) * layout.block_bytes
            write_indices(layout, e, weights, tile, Indices.shared(layout, a, block), work + room_at)

    def table_indices(a: Any, thread: Any) -> None:
        while claim_neighbour(thread, (a.rows + tile_rows - 1) // tile_rows):
            index_tile(a, thread.item, thread.work)

    return table_indices
