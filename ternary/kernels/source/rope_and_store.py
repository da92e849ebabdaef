"""RoPE and optional per-head norms: queries into a padded buffer, keys and values into the float16 cache."""

from collections.abc import Iterator
from typing import Any

from ternary.kernels.isa import Isa
from ternary.kernels.kv_layout import KEY_CHUNK, HeadLayout, padded_head
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.normalize import emit_rms_norm
from ternary.kernels.source.record import Record
from ternary.kernels.source.spans import cached_head, query_at, span_at, span_count
from ternary.kernels.source.values import F32, I16, I64, Value
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, Scratch, claim_neighbour


def build(isa: Isa, head_size: int, gated: bool, norms_last: bool) -> Kernel:
    layout, padded = HeadLayout(head_size, isa.tile), padded_head(head_size)
    starts = range(0, head_size, isa.lanes)
    scratch = Scratch()
    framed = scratch.take(12 * padded)  # a head between zeros
    halves = scratch.take(2 * padded)

    def turn(e: Emitter, a: Record, head: Value, row: Value) -> Iterator[Value]:
        """Each dimension takes its partner from above or from below; the table has a zero for the other side."""
        angles, distance = a.angles + row * (12 * padded), a.pair_distance * 4
        for start in starts:
            here = head + 4 * start
            cosine, from_above, from_below = (e.load(F32, angles + 4 * (part * padded + start)) for part in range(3))
            partner = e.load(F32, here + distance) * from_above + e.load(F32, here - distance) * from_below
            yield e.load(F32, here) * cosine + partner

    def turned(e: Emitter, a: Record, source: Value, norm: Value, row: Value, work: Value) -> Iterator[Value]:
        head = work + framed + 4 * padded
        for start in starts:
            e.store(head + 4 * start, e.load_floats("F32", source + 4 * start, head_size - start))
        if norms_last:
            for start, value in zip(starts, list(turn(e, a, head, row)), strict=True):
                e.store(head + 4 * start, value)
        with e.when(norm > 0):
            emit_rms_norm(e, head, norm, e.constant(I64, head_size), a.epsilon, head)
        return (e.load(F32, head + 4 * start) for start in starts) if norms_last else turn(e, a, head, row)

    @inline
    def store_span(e: Emitter, a: Record, index: Value, kv_head: Value, work: Value) -> None:
        span, group = span_at(e, a, index), a.heads // a.kv_heads
        for offset in e.range(12 * padded // isa.vector_bytes):
            e.store(work + framed + offset * isa.vector_bytes, e.full(F32, 0))
        for token in e.range(span.count):
            row, position = span.row + token, span.position + token
            for member in e.range(group):
                head = kv_head * group + member
                source, out = query_at(a, row, head, head_size, gated), (row * a.heads + head) * (4 * padded)
                for start, value in zip(starts, turned(e, a, source, a.q_norm, row, work), strict=True):
                    e.store(a.queries + out + 4 * start, value * a.query_scale)
            offset, slot = row * a.kv_stride + kv_head * (4 * head_size), position % KEY_CHUNK
            cached = cached_head(e, a, span, position // KEY_CHUNK, kv_head, head_size)
            for start, value in zip(starts, turned(e, a, a.k + offset, a.k_norm, row, work), strict=True):
                e.store(work + halves + 2 * start, e.to_half(value))
            for dimension in e.range(head_size):
                e.store(cached + layout.key(slot, dimension), e.load(I16, work + halves + dimension * 2, 1))
            for start in starts:
                value = e.load_floats("F32", a.v + offset + 4 * start, head_size - start)
                e.store(cached + layout.value(slot, start), e.to_half(value))

    def rope_and_store(a: Any, thread: Any) -> None:
        spans = span_count(a)
        while claim_neighbour(thread, spans * a.kv_heads):
            item = thread.item
            store_span(a, item % spans, item // spans, thread.work)

    return rope_and_store
