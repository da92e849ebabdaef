"""Joining the softmaxes of separate key chunks, always in the order of the chunks."""

from typing import Any

from ternary.kernels.attention_records import BATCH, PARTIAL_HEADER, SPLIT_TOKENS, partial_bytes
from ternary.kernels.isa import Isa
from ternary.kernels.kv_layout import KEY_CHUNK
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.functions import sigmoid
from ternary.kernels.source.record import Record
from ternary.kernels.source.spans import first_chunk, query_at, span_at, span_count
from ternary.kernels.source.values import F32, Value
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, claim_neighbour


@inline
def is_split(e: Emitter, a: Record) -> Value:
    return Record(e, a.batch, BATCH.fields).split


def stored_partial(a: Record, row: Value, head: Value, chunk: Value | int, head_size: int) -> Value:
    """Chunk by chunk, so that a short context touches little memory."""
    return a.partials + ((chunk * SPLIT_TOKENS + row) * a.heads + head) * partial_bytes(head_size)


def merge_into(e: Emitter, state: Value, partial: Value, head_size: int) -> None:
    old_peak, new_peak = e.broadcast(F32, state), e.broadcast(F32, partial)
    peak = old_peak.at_least(new_peak)
    old_weight, new_weight = e.exp2(old_peak - peak), e.exp2(new_peak - peak)

    def blend(offset: int) -> Value:
        return e.fma(e.load(F32, partial + offset), new_weight, e.load(F32, state + offset) * old_weight)

    total = e.scalar(F32, state + 4) * old_weight.lane(0) + e.scalar(F32, partial + 4) * new_weight.lane(0)
    e.store(state, peak.lane(0))
    e.store(state + 4, total)
    for offset in range(PARTIAL_HEADER, PARTIAL_HEADER + 4 * head_size, e.isa.vector_bytes):
        e.store(state + offset, blend(offset))


def write_head(e: Emitter, a: Record, state: Value, row: Value, head: Value, head_size: int, gated: bool) -> None:
    out, scale = a.out + row * a.out_stride + head * (4 * head_size), 1.0 / e.scalar(F32, state + 4)
    for start in range(0, head_size, e.isa.lanes):
        value = e.load(F32, state + (PARTIAL_HEADER + 4 * start)) * scale
        if gated:
            gates = query_at(a, row, head, head_size, gated) + 4 * (head_size + start)
            value *= sigmoid(e, e.load_floats("F32", gates, head_size - start))
        e.store(out + 4 * start, value, head_size - start)


def build(isa: Isa, head_size: int, gated: bool, window: int) -> Kernel:
    @inline
    def merge_head(e: Emitter, a: Record, index: Value, head: Value) -> None:
        span = span_at(e, a, index)
        for token in e.range(span.count):
            row, first = span.row + token, first_chunk(e, span.position + token, window)
            state = stored_partial(a, row, head, first, head_size)
            for offset in e.range((span.position + token) // KEY_CHUNK - first):
                merge_into(e, state, stored_partial(a, row, head, first + offset + 1, head_size), head_size)
            write_head(e, a, state, row, head, head_size, gated)

    def merge(a: Any, thread: Any) -> None:
        if is_split(a):
            while claim_neighbour(thread, span_count(a) * a.heads):
                item = thread.item
                merge_head(a, item // a.heads, item % a.heads)

    return merge
