"""Finds the rows of the output head whose logits may reach a level, from coarse estimates that it refines.

Each stage adds a 2-bit correction to the estimates of the rows that are left, and drops those that then fall short
by more than their margin. With `peaks`, only the best row of each stripe enters, which is a cheap way to the level.
"""

from typing import Any

from ternary.kernels.isa import Isa
from ternary.kernels.lines import LineLayout
from ternary.kernels.screen_records import LOT, QUERY, STAGE
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.picks import PADDING_BYTES, Picks, multiply_rows
from ternary.kernels.source.products import segment_at
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import F32, I32, I64, Value, Variable
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, Scratch, claim_neighbour, extend_claim

_MOST_LOTS = 512  # at a time

_scratch = Scratch()
_PICKS, _ESTIMATES = (_scratch.take(4 * _MOST_LOTS * LOT + PADDING_BYTES) for _ in range(2))
_SUMS = _scratch.take(4 * _MOST_LOTS * LOT + PADDING_BYTES)


def _stage(e: Emitter, a: Record, number: Value | int) -> Record:
    return Record(e, a.stages + number * STAGE.itemsize, STAGE.fields)


def _query(e: Emitter, a: Record) -> Record:
    return Record(e, a.query, QUERY.fields)


def _may_reach(query: Record, logit: Value, variance: Value, centre_variance: Value) -> Value:
    gap = (query.level - logit).at_least(0.0)
    return gap * gap <= variance * query.rest_squared + centre_variance * (query.share * query.share)


def _list_survivors(e: Emitter, a: Record, picks: Picks, first: Value, stop: Value) -> None:
    query = _query(e, a)
    variances, finest = _stage(e, a, 0).variances, _stage(e, a, a.stage_count - 1).variances
    for index in e.range((stop - first) // e.isa.lanes):
        row = first + index * e.isa.lanes
        estimate, centre, *margins = (e.load(F32, x + 4 * row) for x in (query.estimates, a.centre, variances, finest))
        rows = e.count_from(row)
        picks.extend(row, _may_reach(query, estimate + centre * query.share, *margins) & (rows < a.rows.to(I32)))


def _list_peaks(e: Emitter, a: Record, picks: Picks, first: Value, stop: Value) -> None:
    """A stripe is every `stripes`-th row, since the likely tokens lie close together."""
    query = _query(e, a)
    for index in e.range((stop - first) // e.isa.lanes):
        peaks, best = Variable(e.full(F32, -3e38)), Variable(e.full(I32, -1))
        start = first + index * e.isa.lanes
        for depth in e.range((a.rows + query.stripes - 1 - start) // query.stripes):
            row = start + depth * query.stripes
            logits, rows = (
                e.load(F32, query.estimates + 4 * row) + e.load(F32, a.centre + 4 * row) * query.share,
                e.count_from(row),
            )
            better = (logits > peaks.value) & (rows < a.rows.to(I32))
            peaks.value, best.value = better.choose(logits, peaks.value), better.choose(rows, best.value)
        for lane in range(e.isa.lanes):
            e.store(picks.at(picks.count.value), best.value.lane(lane))
            picks.count.value += (best.value.lane(lane) >= 0).choose(e.constant(I64, 1), 0)


def _refine(e: Emitter, layout: LineLayout, a: Record, thread: Record, picks: Picks, stage: Record) -> None:
    work, segment = thread.work, segment_at(e, thread.private + a.segments)
    query, sums = _query(e, a), work + _SUMS
    multiply_rows(e, layout, a, thread, stage.weights, picks, thread.private, lambda n, _, x: e.store(sums + 4 * n, x))
    kept, finest = Variable(e.constant(I64, 0)), _stage(e, a, a.stage_count - 1).variances
    for index in e.range(picks.count.value):
        row = picks[index]
        carry, scale, centre, *margins = (
            e.scalar(F32, x + 4 * row) for x in (stage.carries, stage.scales, a.centre, stage.variances, finest)
        )
        correction = (e.scalar(I32, sums + 4 * index) + segment.offset).to(F32) * segment.scale * scale
        estimate = e.scalar(F32, work + _ESTIMATES + 4 * index) * carry + correction
        e.store(picks.at(kept.value), row.to(I32))
        e.store(work + _ESTIMATES + 4 * kept.value, estimate)
        kept.value += _may_reach(query, estimate + centre * query.share, *margins).choose(e.constant(I64, 1), 0)
    picks.count.value = kept.value


def build(isa: Isa, layout: LineLayout) -> Kernel:
    @inline
    def sift_lots(e: Emitter, a: Record, thread: Record, first: Value, stop: Value) -> None:
        query, picks, estimates = _query(e, a), Picks(e, thread.work + _PICKS), thread.work + _ESTIMATES
        with e.when(a.peaks > 0):
            _list_peaks(e, a, picks, first * LOT, stop * LOT)
        with e.when(a.peaks.equals(0)):
            _list_survivors(e, a, picks, first * LOT, stop * LOT)
        for index in e.range(picks.count.value):
            e.store(estimates + 4 * index, e.scalar(F32, query.estimates + 4 * picks[index]))
        for number in e.range(a.stage_count - 1):
            _refine(e, layout, a, thread, picks, _stage(e, a, number + 1))
        start = e.atomic_add(query.address_of("found"), picks.count.value)
        for index in e.range(picks.count.value):
            row = picks[index]
            logit = e.scalar(F32, estimates + 4 * index) + e.scalar(F32, a.centre + 4 * row) * query.share
            e.store(a.found + 8 * (start + index), row)
            e.store(a.found_logits + 4 * (start + index), logit)

    @inline
    def count_lots(e: Emitter, a: Record) -> Value:
        return ((a.peaks > 0).choose(_query(e, a).stripes, a.rows) + (LOT - 1)) // LOT

    def sift(a: Any, thread: Any) -> None:
        while claim_neighbour(thread, count_lots(a)):
            first = thread.item
            sift_lots(a, thread, first, extend_claim(thread, first + _MOST_LOTS))

    return sift
