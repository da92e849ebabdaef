"""Causal attention over the float16 cache, a chunk of keys at a time.

The queries of a span and a KV head go through each chunk together, four at a time. Every chunk has a softmax of
its own. One thread either merges a query's chunks as it goes, or (when the batch is split) leaves them to the merge
kernel, which does the same arithmetic.
"""

from typing import Any

from ternary.kernels.attention_records import BATCH, PARTIAL_HEADER, SPAN, SPAN_QUERIES, partial_bytes
from ternary.kernels.isa import Isa
from ternary.kernels.kv_layout import KEY_CHUNK, HeadLayout, padded_head
from ternary.kernels.records import MAX_HEADS
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.merge import merge_into, stored_partial, write_head
from ternary.kernels.source.record import Record
from ternary.kernels.source.spans import cached_head, first_chunk, first_seen
from ternary.kernels.source.values import F32, I32, Value, Variable
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, Scratch, claim_item

_QUERIES = 4
_SCORE_BYTES = 4 * KEY_CHUNK
_PREFETCH_BYTES = 4096


def _product(e: Emitter, left: list[Value], halves: Value, depth: Value | int, outs: list[Value]) -> None:
    """out[query] = the sum over i of left[query][i] * halves[i], where each halves[i] is one tile wide."""
    isa = e.isa
    sums = [[Variable(e.full(F32, 0)) for _ in range(isa.panels)] for _ in left]
    for index in e.range(depth):
        row = halves + index * (2 * isa.tile)
        e.prefetch(row + _PREFETCH_BYTES, 2 * isa.tile)
        columns = [e.load_floats("F16", row + 2 * isa.lanes * panel) for panel in range(isa.panels)]
        for source, totals in zip(left, sums, strict=True):
            factor = e.broadcast(F32, source + index * 4)
            for column, total in zip(columns, totals, strict=True):
                total.value = e.fma(factor, column, total.value)
    for out, totals in zip(outs, sums, strict=True):
        for panel, total in enumerate(totals):
            e.store(out + panel * isa.vector_bytes, total.value)


def _softmax(
    e: Emitter, scores: list[Value], passed: list[Value], visible: list[Value], width: Value, partials: list[Value]
) -> None:
    """Turn scores into weights relative to their peak, with exact zeros for the keys that a query may not see.

    It sees the first `visible` keys, less those that a window, if there is one, has `passed`.
    """
    lanes, size = e.isa.lanes, e.isa.vector_bytes
    vectors = (width + lanes - 1) // lanes

    def seen(query: int, index: Value) -> Value:
        keys = e.vector(I32, range(lanes)) + (index * lanes).to(I32)
        earlier = keys < visible[query].to(I32)
        return earlier & (keys >= passed[query].to(I32)) if passed else earlier

    highest = [Variable(e.full(F32, -3e38)) for _ in scores]
    for index in e.range(vectors):
        for query, peak in enumerate(highest):
            score = e.load(F32, scores[query] + index * size)
            peak.value = seen(query, index).choose(peak.value.at_least(score), peak.value)
    peaks = [peak.value.reduce(Value.at_least) for peak in highest]
    totals = [Variable(e.full(F32, 0)) for _ in scores]
    for index in e.range(vectors):
        for query, total in enumerate(totals):
            where = scores[query] + index * size
            # A floor keeps the weights' products clear of subnormal numbers, which are slow.
            weight = seen(query, index).choose(e.exp2((e.load(F32, where) - peaks[query]).at_least(-60.0)), 0.0)
            e.store(where, weight)
            total.value += weight
    for partial, top, total in zip(partials, peaks, totals, strict=True):
        e.store(partial, top)
        e.store(partial + 4, total.value.reduce())


def build(isa: Isa, head_size: int, gated: bool, window: int) -> Kernel:
    tile, padded, partial_size = isa.tile, padded_head(head_size), partial_bytes(head_size)
    layout, scratch = HeadLayout(head_size, tile), Scratch()
    scores_at, spare_at = scratch.take(_QUERIES * _SCORE_BYTES), scratch.take(_QUERIES * partial_size)
    states_at = scratch.take(max(SPAN_QUERIES, MAX_HEADS) * partial_size)

    @inline
    def attend_piece(e: Emitter, a: Record, index: Value, kv_head: Value, work: Value) -> None:
        batch, group = Record(e, a.batch, BATCH.fields), a.heads // a.kv_heads
        piece = Record(e, batch.pieces + index * SPAN.itemsize, SPAN.fields)
        split, count = batch.split > 0, piece.count * group
        scores = [work + scores_at + slot * _SCORE_BYTES for slot in range(_QUERIES)]
        spare, states = work + spare_at, work + states_at

        def row(query: Value) -> Value:
            return piece.row + query // group

        def head(query: Value) -> Value:
            return kv_head * group + query % group

        def position(query: Value) -> Value:
            return piece.position + query // group

        for offset in e.range(piece.stop_chunk - piece.first_chunk):
            chunk = piece.first_chunk + offset
            cached = cached_head(e, a, piece, chunk, kv_head, head_size)

            def visible(query: Value, chunk: Value = chunk) -> Value:
                return (position(query) + 1 - chunk * KEY_CHUNK).at_most(KEY_CHUNK)

            for tile_index in e.range((count + _QUERIES - 1) // _QUERIES):
                first = tile_index * _QUERIES
                queries = [(first + slot).at_most(count - 1) for slot in range(_QUERIES)]
                width = visible(queries[-1]).at_least(0)
                sources = [a.queries + (row(query) * a.heads + head(query)) * (4 * padded) for query in queries]
                partials = [
                    split.choose(
                        stored_partial(a, row(query), head(query), chunk, head_size),
                        chunk.equals(first_chunk(e, position(query), window)).choose(
                            states + query * partial_size, spare + slot * partial_size
                        ),
                    )
                    for slot, query in enumerate(queries)
                ]
                for part in e.range((width + tile - 1) // tile):
                    outs = [score + part * (4 * tile) for score in scores]
                    _product(e, sources, cached + layout.key(part * tile, 0), head_size, outs)
                passed = [first_seen(e, position(query), window) - chunk * KEY_CHUNK for query in queries if window]
                _softmax(e, scores, passed, [visible(query) for query in queries], width, partials)
                for part in e.range(-(-head_size // tile)):
                    outs = [partial + PARTIAL_HEADER + part * (4 * tile) for partial in partials]
                    _product(e, scores, cached + layout.value(0, part * tile), width, outs)
                with e.when(batch.split.equals(0) & (chunk > 0)):
                    for slot in e.range((count - first).at_most(_QUERIES)):
                        is_later = chunk > first_chunk(e, position(first + slot), window)
                        with e.when(is_later & (visible(first + slot) > 0)):
                            merge_into(
                                e, states + (first + slot) * partial_size, spare + slot * partial_size, head_size
                            )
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
