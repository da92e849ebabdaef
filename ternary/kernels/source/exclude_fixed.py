"""Hides from `sift` the rows that a shortlist holds whatever their logits."""

from typing import Any

from ternary.kernels.isa import Isa
from ternary.kernels.screen_records import QUERY, SHORTLIST
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import F32, I64
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, claim_item


@inline
def exclude(e: Emitter, a: Record) -> None:
    estimates = Record(e, a.query, QUERY.fields).estimates
    for index in e.range(Record(e, a.shortlist, SHORTLIST.fields).fixed):
        e.store(estimates + 4 * e.scalar(I64, a.ids + 8 * index), e.constant(F32, float("-inf")))


def build(isa: Isa) -> Kernel:
    def exclude_fixed(a: Any, thread: Any) -> None:
        while claim_item(thread, 1):
            exclude(a)

    return exclude_fixed
