"""Causal attention over the int16 cache, a chunk of keys at a time.

The queries of a span and a KV head go through each chunk together, a lot at a time. Every chunk has a softmax of
its own. One thread either merges a query's chunks as it goes, or (when the batch is split) leaves them to the merge
kernel, which does the same arithmetic.
"""

from collections.abc import Callable, Iterator
from typing import Any

from ternary.kernels.attention_records import BATCH, PARTIAL_HEADER, SPAN, SPAN_QUERIES, factor_bytes, partial_bytes
from ternary.kernels.isa import Isa
from ternary.kernels.kv_layout import KEY_CHUNK, HeadLayout, padded_head
from ternary.kernels.records import MAX_HEADS, record_type
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.heads import HeadWriter
from ternary.kernels.source.merge import merge_into, stored_partial, write_head
from ternary.kernels.source.record import Record
from ternary.kernels.source.softmax import Query, emit_softmax
from ternary.kernels.source.spans import cached_head, first_chunk, first_seen
from ternary.kernels.source.values import F32, Value
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.word_products import Tile, multiply, prepare_tile
from ternary.kernels.source.work import Kernel, Scratch, claim_item

_QUERIES = 4  # in registers
_LOT = 32  # queries that share a tile of keys or values while it is in the first-level cache
_ENTRY = record_type("factor passed visible partial")  # for each query of a lot
_SCORE_BYTES = 4 * KEY_CHUNK


class _Chunk:
    """The first `width` positions of one KV head's chunk."""

    def __init__(self, e: Emitter, layout: HeadLayout, cached: Value, width: Value, room: Value) -> None:
        self._e, self._layout, self._cached, self._width, self._room = e, layout, cached, width, room
        for tiles in (self._key_tiles(), self._value_tiles()):
            for _, tile in tiles:
                prepare_tile(e, tile)

    def attend(self, count: Value, factor: Callable[[Value], Value], query: Callable[[Value], Query]) -> None:
        """For so many queries, by their places. They all use a tile before the next is fetched."""
        e, layout = self._e, self._layout

        def in_fours() -> Iterator[list[Value]]:
            for index in e.range((count + _QUERIES - 1) // _QUERIES):
                yield [index * _QUERIES + slot for slot in range(_QUERIES)]

        for first, tile in self._key_tiles():
            for places in in_fours():
                scores = [query(place).scores for place in places]
                for number, offset, products in multiply(e, list(map(factor, places)), tile):
                    scales = e.load(F32, self._cached + layout.key_scale(first) + offset)
                    e.store(scores[number] + 4 * first + offset, products * scales)
        for places in in_fours():
            emit_softmax(e, list(map(query, places)), self._width, self._cached + layout.value_scale(0))
        for first, tile in self._value_tiles():
            for places in in_fours():
                queries = list(map(query, places))
                for number, offset, products in multiply(e, [each.weights for each in queries], tile):
                    e.store(queries[number].partial + PARTIAL_HEADER + 4 * first + offset, products)

    def _key_tiles(self) -> Iterator[tuple[Value, Tile]]:
        layout = self._layout
        for index in self._e.range((self._width + layout.tile - 1) // layout.tile):
            first = index * layout.tile
            yield first, Tile(self._cached + layout.key(first, 0), layout.depth // 4, self._room + 4 * first)

    def _value_tiles(self) -> Iterator[tuple[Value, Tile]]:
        layout, room = self._layout, self._room + 4 * KEY_CHUNK
        for index in self._e.range(-(-layout.head_size // layout.tile)):
            first = index * layout.tile
            yield first, Tile(self._cached + layout.value(0, first), (self._width + 3) // 4, room + 4 * first)


def build(isa: Isa, head_size: int, gated: bool, norms_last: bool, window: int) -> Kernel:
    partial_size, query_size, weights_size = partial_bytes(head_size), factor_bytes(head_size), factor_bytes(KEY_CHUNK)
    layout, scratch = HeadLayout(head_size, isa.tile), Scratch()
    scores_at, weights_at = scratch.take(_LOT * _SCORE_BYTES), scratch.take(_LOT * weights_size)
    entries_at = scratch.take(_LOT * _ENTRY.itemsize)
    spare_at, chunk_at = scratch.take(_LOT * partial_size), scratch.take(4 * (KEY_CHUNK + padded_head(head_size)))
    writer, own_queries_at = (
        HeadWriter(isa, head_size, gated, norms_last, scratch),
        scratch.take(MAX_HEADS * query_size),
    )
    states_at = scratch.take(max(SPAN_QUERIES, MAX_HEADS) * partial_size)

    @inline
    def attend_piece(e: Emitter, a: Record, index: Value, kv_head: Value, work: Value) -> None:
        batch, group = Record(e, a.batch, BATCH.fields), a.heads // a.kv_heads
        piece = Record(e, batch.pieces + index * SPAN.itemsize, SPAN.fields)
        split, count = batch.split > 0, piece.count * group
        spare, states = work + spare_at, work + states_at
        with e.when(batch.alone > 0):
            writer.clear(e, work)
            writer.write_queries(e, a, work, piece.row, kv_head, work + own_queries_at)
            with e.when(piece.stop_chunk * KEY_CHUNK > piece.position):
                writer.store(e, a, work, piece, 0, kv_head)
        factors = (batch.alone > 0).choose(work + own_queries_at - kv_head * group * query_size, a.queries)

        def row(query: Value) -> Value:
            return piece.row + query // group

        def head(query: Value) -> Value:
            return kv_head * group + query % group

        def position(query: Value) -> Value:
            return piece.position + query // group

        def entry_at(place: Value) -> Record:
            return Record(e, work + entries_at + place * _ENTRY.itemsize, _ENTRY.fields)

        def describe(place: Value) -> Query:
            entry, scores = entry_at(place), work + scores_at + place * _SCORE_BYTES
            return Query(scores, entry.passed, entry.visible, entry.partial, work + weights_at + place * weights_size)

        for offset in e.range(piece.stop_chunk - piece.first_chunk):
            chunk = piece.first_chunk + offset
            cached = cached_head(e, a, piece, chunk, kv_head, head_size)

            def visible(query: Value, chunk: Value = chunk) -> Value:
                return (position(query) + 1 - chunk * KEY_CHUNK).at_most(KEY_CHUNK)

            positions = _Chunk(e, layout, cached, visible(count - 1), work + chunk_at)
            for number in e.range((count + _LOT - 1) // _LOT):
                first = number * _LOT
                size = (count - first).at_most(_LOT)
                for place in e.range((size + _QUERIES - 1) // _QUERIES * _QUERIES):
                    query, entry = (first + place).at_most(count - 1), entry_at(place)
                    is_first = chunk.equals(first_chunk(e, position(query), window))
                    own = is_first.choose(states + query * partial_size, spare + place * partial_size)
                    entry.factor = factors + (row(query) * a.heads + head(query)) * query_size
                    entry.passed = first_seen(e, position(query), window) - chunk * KEY_CHUNK
                    entry.visible = visible(query)
                    entry.partial = split.choose(stored_partial(a, row(query), head(query), chunk, head_size), own)
                positions.attend(size, lambda place: entry_at(place).factor, describe)
                with e.when(batch.split.equals(0) & (chunk > 0)):
                    for place in e.range(size):
                        state, entry = states + (first + place) * partial_size, entry_at(place)
                        is_later = chunk > first_chunk(e, position(first + place), window)
                        with e.when(is_later & (entry.visible > 0)):
                            merge_into(e, state, entry.partial, head_size)
        with e.when(batch.split.equals(0)):
            for query in e.range(count):
                write_head(e, a, states + query * partial_size, row(query), head(query), head_size, gated)

    @inline
    def piece_count(e: Emitter, a: Record) -> Value:
        return Record(e, a.batch, BATCH.fields).piece_count

    def attend(a: Any, thread: Any) -> None:
        pieces = piece_count(a)
        while claim_item(thread, pieces * a.kv_heads):
            item = thread.item
            # A head's pieces follow each other while its keys are in the cache; the longest go first.
            attend_piece(a, pieces - 1 - item % pieces, item // pieces, thread.work)

    return attend
