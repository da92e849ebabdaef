"""From all of a token's logits, the fixed rows' and those that reach the k-th highest peak."""

from typing import Any

from ternary.kernels.isa import Isa
from ternary.kernels.screen_records import LOT, SHORTLIST
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.record import Record
from ternary.kernels.source.shortlist import kth_largest
from ternary.kernels.source.values import F32, I64, Value, Variable
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, claim_item


@inline
def list_likeliest(e: Emitter, a: Record) -> None:
    own, lots = Record(e, a.shortlist, SHORTLIST.fields), (a.columns + (LOT - 1)) // LOT

    def fixed_logit(index: Value) -> Value:
        return a.input + 4 * e.scalar(I64, a.ids + 8 * index)

    for index in e.range(own.fixed):
        e.store(a.logits + 4 * index, e.scalar(F32, fixed_logit(index)))
        e.store(fixed_logit(index), e.constant(F32, float("nan")))  # for now, so that it is not listed twice
    level, listed = kth_largest(e, a.peaks, lots, own.best + own.fixed), Variable(own.fixed)
    own.check = e.constant(F32, 0)
    for lot in e.range(lots):
        peak = e.scalar(F32, a.peaks + 4 * lot)
        with e.when((peak < level).equals(False)):
            own.check += peak * 0.0
            for offset in e.range((a.columns - lot * LOT).at_most(LOT)):
                logit = e.scalar(F32, a.input + 4 * (lot * LOT + offset))
                with e.when(logit >= level):
                    e.store(a.ids + 8 * listed.value, lot * LOT + offset)
                    e.store(a.logits + 4 * listed.value, logit)
                    listed.value += 1
    own.listed = listed.value
    for index in e.range(own.fixed):
        e.store(fixed_logit(index), e.scalar(F32, a.logits + 4 * index))


def build(isa: Isa) -> Kernel:
    def likeliest(a: Any, thread: Any) -> None:
        while claim_item(thread, 1):
            list_likeliest(a)

    return likeliest
