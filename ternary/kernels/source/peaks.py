"""The largest of each lot of a token's logits, or NaN if one of them is not finite."""

from typing import Any

from ternary.kernels.isa import Isa
from ternary.kernels.screen_records import LOT
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import F32, I32, Value
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, claim_neighbour


@inline
def find_peak(e: Emitter, a: Record, token: Value, lot: Value) -> None:
    peaks, check = e.full(F32, float("-inf")), e.full(F32, 0)
    for first in (lot * LOT + start for start in range(0, LOT, e.isa.lanes)):
        logits = e.load(F32, a.input + token * a.input_stride + 4 * first)
        peaks = (e.count_from(first) < a.columns.to(I32)).choose(peaks.at_least(logits), peaks)
        check += logits * 0.0
    e.store(a.out + token * a.out_stride + 4 * lot, peaks.reduce(Value.at_least) + check.reduce())


def build(isa: Isa) -> Kernel:
    def peaks(a: Any, thread: Any) -> None:
        lots = (a.columns + LOT - 1) // LOT
        while claim_neighbour(thread, a.tokens * lots):
            find_peak(a, thread.item // lots, thread.item % lots)

    return peaks
