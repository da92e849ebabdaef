"""One thread's work around the rescoring of the output head's rows, which takes two rounds.

Round 0 lists the likeliest rows that `sift` has found. Their exact logits set the level for its second search, whose
rows round 1 lists. A step with `rescored_rows` lists rows, and sets that argument of the step which rescores them; a
step without takes in their logits.
"""

from typing import Any

from ternary.kernels.isa import Isa
from ternary.kernels.screen_records import QUERY, SHORTLIST
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import F32, I32, I64, Value, Variable
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, claim_item

_LOWEST = float("-inf")


def kth_largest(e: Emitter, values: Value, count: Value, k: Value) -> Value:
    """Of floats with room for a vector after them; minus infinity if there are too few. It is found bit by bit."""

    def number(key: Value) -> Value:
        """Keys have the order of their numbers, if they are read without a sign."""
        return (key < 0).choose(key & 0x7FFFFFFF, -1 - key).view(F32)

    e.store(values + 4 * count, e.full(F32, _LOWEST))
    key = Variable(e.constant(I32, 0))
    for bit in e.range(32):
        trial, reached = key.value | e.constant(I32, -(2**31)) >> bit.to(I32), Variable(e.full(I32, 0))
        for index in e.range((count + (e.isa.lanes - 1)) // e.isa.lanes):
            reaches = e.load(F32, values + index * e.isa.vector_bytes) >= number(trial)
            reached.value += reaches.choose(e.full(I32, 1), 0)
        key.value = (reached.value.reduce().to(I64) >= k).choose(trial, key.value)
    return key.value.equals(0).choose(_LOWEST, number(key.value))


def _pick_tiles(e: Emitter, a: Record, own: Record) -> Value:
    """Of the rows that have no logit yet, each tile once. A place counts only if its pick points back to it."""
    count = Variable(e.constant(I64, 0))
    for index in e.range(own.listed - own.scored):
        tile = e.scalar(I64, a.ids + 8 * (own.scored + index)) // a.tile
        place = e.scalar(I64, a.places + 8 * tile)
        with e.when((place >= count.value) | e.scalar(I64, a.picks + 8 * place).equals(tile).equals(False)):
            e.store(a.picks + 8 * count.value, tile)
            e.store(a.places + 8 * tile, count.value)
            count.value += 1
    return count.value


@inline
def list_rows(e: Emitter, a: Record) -> None:
    query, own = Record(e, a.query, QUERY.fields), Record(e, a.shortlist, SHORTLIST.fields)
    level = Variable(e.constant(F32, _LOWEST))
    with e.when(a.round.equals(0)):
        level.value = kth_largest(e, a.found_logits, query.found, own.likeliest)
    for index in e.range(query.found):
        with e.when((e.scalar(F32, a.found_logits + 4 * index) < level.value).equals(False)):
            row = e.scalar(I64, a.found + 8 * index)
            e.store(a.ids + 8 * own.listed, row)
            e.store(query.estimates + 4 * row, e.constant(F32, _LOWEST))  # so that it is not found again
            own.listed += 1
    with e.when(own.listed - own.scored > a.limit):
        own.overflows, own.listed = 1, own.scored
    rows, query.found = _pick_tiles(e, a, own) * a.tile, 0
    e.store(a.rescored_rows, rows)
    own.rescored += rows


@inline
def take_logits(e: Emitter, a: Record) -> None:
    query, own = Record(e, a.query, QUERY.fields), Record(e, a.shortlist, SHORTLIST.fields)
    for index in e.range(own.listed - own.scored):
        row = e.scalar(I64, a.ids + 8 * (own.scored + index))
        logit = e.scalar(F32, a.exact + 4 * (e.scalar(I64, a.places + 8 * (row // a.tile)) * a.tile + row % a.tile))
        e.store(a.logits + 4 * (own.scored + index), logit)
        own.check += logit * 0.0
    others = (own.listed - own.fixed).at_least(0)
    level, kept = kth_largest(e, a.logits + 4 * own.fixed, others, own.best), Variable(own.fixed)
    for index in e.range(others):
        logit = e.scalar(F32, a.logits + 4 * (own.fixed + index))
        with e.when(logit >= level):
            e.store(a.ids + 8 * kept.value, e.scalar(I64, a.ids + 8 * (own.fixed + index)))
            e.store(a.logits + 4 * kept.value, logit)
            kept.value += 1
    own.listed = own.scored = kept.value
    query.level = (own.overflows > 0).choose(float("inf"), level - query.offset)


def build(isa: Isa) -> Kernel:
    def shortlist(a: Any, thread: Any) -> None:
        while claim_item(thread, 1):
            if a.rescored_rows:
                list_rows(a)
            else:
                take_logits(a)

    return shortlist
