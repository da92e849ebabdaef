"""How the delta kernels find their tokens. Token 0 is a run's first new one; those to replay come before it."""

from ternary.kernels.delta_layout import DeltaShape
from ternary.kernels.records import DELTA_BATCH, DELTA_RUN
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import F32, I64, Value
from ternary.kernels.source.vector import Emitter


@inline
def run_count(e: Emitter, a: Record) -> Value:
    return Record(e, a.batch, DELTA_BATCH.fields).run_count


def run_at(e: Emitter, a: Record, index: Value) -> Record:
    return Record(e, Record(e, a.batch, DELTA_BATCH.fields).runs + index * DELTA_RUN.itemsize, DELTA_RUN.fields)


def log_entry(shape: DeltaShape, a: Record, run: Record, token: Value) -> Value:
    return run.log + shape.log_entry(a.layer, run.position + token)


def prepared_token(shape: DeltaShape, a: Record, run: Record, token: Value) -> Value:
    is_logged = (token < 0) | (token >= run.firm)
    return is_logged.choose(log_entry(shape, a, run, token), a.prepared + (run.row + token) * a.prepared_stride)


def checkpoint_after(e: Emitter, a: Record, run: Record, token: Value) -> Value:
    """Where the state is to be copied after a new token, or 0."""
    return e.scalar(I64, a.checkpoints + 8 * (run.row + token))


def copy(e: Emitter, source: Value, out: Value, size: int) -> None:
    for index in e.range(size // e.isa.vector_bytes):
        e.store(out + index * e.isa.vector_bytes, e.load(F32, source + index * e.isa.vector_bytes))


def clear_if_first(e: Emitter, run: Record, address: Value, size: int) -> None:
    with e.when(run.position.equals(run.replay)):
        for index in e.range(size // e.isa.vector_bytes):
            e.store(address + index * e.isa.vector_bytes, e.full(F32, 0))
