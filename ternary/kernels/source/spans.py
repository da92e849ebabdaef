"""How the attention kernels find their tokens, and those tokens' keys and values."""

from ternary.kernels.attention_records import BATCH, SPAN
from ternary.kernels.kv_layout import KEY_CHUNK, head_bytes
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import I64, Value
from ternary.kernels.source.vector import Emitter


@inline
def span_count(e: Emitter, a: Record) -> Value:
    return Record(e, a.batch, BATCH.fields).span_count


def span_at(e: Emitter, a: Record, index: Value) -> Record:
    return Record(e, Record(e, a.batch, BATCH.fields).spans + index * SPAN.itemsize, SPAN.fields)


def query_at(a: Record, row: Value, head: Value, head_size: int, gated: bool) -> Value:
    return a.q + row * a.q_stride + head * (4 * head_size * (1 + gated))


def cached_head(e: Emitter, a: Record, span: Record, chunk: Value, kv_head: Value, head_size: int) -> Value:
    return e.scalar(I64, span.chunks + 8 * chunk) + a.layer * span.layer_bytes + kv_head * head_bytes(head_size)


def first_seen(e: Emitter, position: Value, window: int) -> Value:
    """The earliest position that a token attends to."""
    return (position + (1 - window)).at_least(0) if window else e.constant(I64, 0)


def first_chunk(e: Emitter, position: Value, window: int) -> Value:
    return first_seen(e, position, window) // KEY_CHUNK
