"""Hidden states as the screen takes them: rotated as its rows were, and split into the centre's share and the rest."""

from typing import Any

from ternary.kernels.isa import Isa
from ternary.kernels.records import MAX_WIDTH
from ternary.kernels.screen_records import QUERY, RECENT_STATES, SIDE
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import F32, Value, Variable
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, Scratch, claim_item

_scratch = Scratch()
_ROUNDED, _SCALED, _HALF_ROTATED = (_scratch.take(4 * MAX_WIDTH) for _ in range(3))


def _round(e: Emitter, a: Record, hidden: Value, out: Value) -> None:
    """To the values that a quantized head's input stands for."""
    size, vectors = e.isa.vector_bytes, a.group // e.isa.lanes
    for number in e.range((a.columns + a.group - 1) // a.group):
        start, largest = number * a.group * 4, Variable(e.full(F32, 1e-30))
        for index in e.range(vectors):
            largest.value = largest.value.at_least(e.load(F32, hidden + start + index * size).magnitude())
        factor = 127.0 / largest.value.reduce(Value.at_least)
        for index in e.range(vectors):
            x = e.load(F32, hidden + start + index * size)
            e.store(out + start + index * size, e.round(x * factor).to(F32) / factor + x * 0.0)  # NaN stays


def _multiply(e: Emitter, left: Value, right: Value, rows: Value, depth: Value | int, out: Value) -> None:
    """out [rows, SIDE] = left [rows, depth] · right [depth, SIDE]"""
    offsets = range(0, 4 * SIDE, e.isa.vector_bytes)
    for row in e.range(rows):
        sums = [Variable(e.full(F32, 0)) for _ in offsets]
        for term in e.range(depth):
            factor = e.broadcast(F32, left + 4 * (row * depth + term))
            for total, offset in zip(sums, offsets, strict=True):
                total.value = e.fma(factor, e.load(F32, right + term * (4 * SIDE) + offset), total.value)
        for total, offset in zip(sums, offsets, strict=True):
            e.store(out + row * (4 * SIDE) + offset, total.value)


def _dot(e: Emitter, first: Value, second: Value, vectors: Value) -> Value:
    size, total = e.isa.vector_bytes, Variable(e.full(F32, 0))
    for index in e.range(vectors):
        total.value = e.fma(e.load(F32, first + index * size), e.load(F32, second + index * size), total.value)
    return total.value.reduce()


@inline
def project_state(e: Emitter, a: Record, token: Value, work: Value) -> None:
    size, vectors, rows = e.isa.vector_bytes, a.columns // e.isa.lanes, a.columns // SIDE
    hidden, out = Variable(a.input + token * a.input_stride), a.out + token * a.out_stride
    with e.when(a.group > 0):
        _round(e, a, hidden.value, work + _ROUNDED)
        hidden.value = work + _ROUNDED
    for index in e.range(vectors):
        at = index * size
        e.store(work + _SCALED + at, e.load(F32, hidden.value + at) * e.load(F32, a.factors + at))
    _multiply(e, work + _SCALED, a.inner, rows, SIDE, work + _HALF_ROTATED)
    _multiply(e, a.outer, work + _HALF_ROTATED, rows, rows, out)
    with e.when(token + RECENT_STATES >= a.tokens):  # an earlier one would share its place with a later
        kept = a.recent + (a.seen + token) % RECENT_STATES * a.columns * 4
        for index in e.range(vectors):
            e.store(kept + index * size, e.load(F32, out + index * size))
    query, share = Record(e, a.queries + token * QUERY.itemsize, QUERY.fields), _dot(e, out, a.centre, vectors)
    for index in e.range(vectors):
        at = index * size
        e.store(out + at, e.load(F32, out + at) - e.load(F32, a.centre + at) * share)
    query.share, query.rest_squared = share, _dot(e, out, out, vectors)
    query.offset = _dot(e, hidden.value, a.mean, vectors)


def build(isa: Isa) -> Kernel:
    def project(a: Any, thread: Any) -> None:
        while claim_item(thread, a.tokens):
            project_state(a, thread.item, thread.work)

    return project
