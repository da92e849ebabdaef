"""Before several tokens attend: their queries into a buffer, and their keys and values into the cache."""

from typing import Any

from ternary.kernels.attention_records import factor_bytes
from ternary.kernels.isa import Isa
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.heads import HeadWriter
from ternary.kernels.source.record import Record
from ternary.kernels.source.spans import span_at, span_count
from ternary.kernels.source.values import Value
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, Scratch, claim_neighbour


def build(isa: Isa, head_size: int, gated: bool, norms_last: bool) -> Kernel:
    writer = HeadWriter(isa, head_size, gated, norms_last, Scratch())

    @inline
    def store_span(e: Emitter, a: Record, index: Value, kv_head: Value, work: Value) -> None:
        span, first_head = span_at(e, a, index), kv_head * (a.heads // a.kv_heads)
        writer.clear(e, work)
        for token in e.range(span.count):
            row = span.row + token
            out = a.queries + (row * a.heads + first_head) * factor_bytes(head_size)
            writer.write_queries(e, a, work, row, kv_head, out)
            writer.store(e, a, work, span, token, kv_head)

    def rope_and_store(a: Any, thread: Any) -> None:
        spans = span_count(a)
        while claim_neighbour(thread, spans * a.kv_heads):
            item = thread.item
            store_span(a, item % spans, item // spans, thread.work)

    return rope_and_store
