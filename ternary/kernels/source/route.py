"""Each token's best experts and their shares, and then the tokens grouped by expert."""

from typing import Any

from ternary.kernels.expert_records import CHOICE, GROUP, GROUP_TOKENS, MAX_EXPERTS
from ternary.kernels.isa import Isa
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.functions import exp
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import F32, I32, I64, Value, Variable
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, Scratch, claim_item

_OUT = -(2**31)  # the rank of an expert that cannot be chosen

_scratch = Scratch()
_RANKS = _scratch.take(4 * MAX_EXPERTS)
_COUNTS = _scratch.take(8 * MAX_EXPERTS)  # each expert's tokens, and later its next place


def choice_at(e: Emitter, a: Record, token: Value, number: Value) -> Record:
    return Record(e, a.choices + (token * a.used + number) * CHOICE.itemsize, CHOICE.fields)


def _numbers(e: Emitter, index: Value) -> Value:
    return e.vector(I32, range(e.isa.lanes)) + (index * e.isa.lanes).to(I32)


def _take_best(e: Emitter, ranks: Value, vectors: Value) -> Value:
    """Of equals, the first."""
    highest, first = Variable(e.full(I32, _OUT)), Variable(e.full(I32, MAX_EXPERTS))
    for index in e.range(vectors):
        highest.value = highest.value.at_least(e.load(I32, ranks + index * e.isa.vector_bytes))
    best = highest.value.reduce(Value.at_least)
    for index in e.range(vectors):
        is_best = e.load(I32, ranks + index * e.isa.vector_bytes).equals(best)
        first.value = first.value.at_most(is_best.choose(_numbers(e, index), MAX_EXPERTS))
    expert = first.value.reduce(Value.at_most).to(I64)
    e.store(ranks + expert * 4, e.constant(I32, _OUT))
    return expert


@inline
def choose(e: Emitter, a: Record, token: Value, work: Value) -> None:
    scores, ranks = a.scores + token * a.scores_stride, work + _RANKS
    vectors = (a.experts + e.isa.lanes - 1) // e.isa.lanes
    for index in e.range(vectors):
        # Integers in the scores' order, so that even NaN gives experts that exist.
        bits = e.load(I32, scores + index * e.isa.vector_bytes)
        rank = (bits < 0).choose(-1 - (bits & 0x7FFFFFFF), bits).at_least(_OUT + 1)
        e.store(ranks + index * e.isa.vector_bytes, (_numbers(e, index) < a.experts.to(I32)).choose(rank, _OUT))
    # A softmax over the chosen is one over all, rescaled to sum to 1.
    total = Variable(e.constant(F32, 0))
    for number in e.range(a.used):
        choice, best = choice_at(e, a, token, number), choice_at(e, a, token, e.constant(I64, 0))
        choice.expert = _take_best(e, ranks, vectors)
        below_best = e.broadcast(F32, scores + choice.expert * 4) - e.scalar(F32, scores + best.expert * 4)
        choice.share = exp(e, below_best.at_least(-40.0)).lane(0)  # clear of subnormal products, which are slow
        total.value += choice.share
    for number in e.range(a.used):
        choice = choice_at(e, a, token, number)
        choice.share = choice.share / total.value


@inline
def group(e: Emitter, a: Record, work: Value) -> None:
    """A counting sort."""

    def counted(expert: Value, amount: Value | int) -> Value:
        before = e.scalar(I64, work + _COUNTS + expert * 8)
        e.store(work + _COUNTS + expert * 8, before + amount)
        return before

    for expert in e.range(a.experts):
        e.store(work + _COUNTS + expert * 8, e.constant(I64, 0))
    for token in e.range(a.tokens):
        for number in e.range(a.used):
            counted(choice_at(e, a, token, number).expert, 1)
    places, groups = Variable(e.constant(I64, 0)), Variable(e.constant(I64, 0))
    for expert in e.range(a.experts):
        count = e.scalar(I64, work + _COUNTS + expert * 8)
        e.store(work + _COUNTS + expert * 8, places.value)
        for index in e.range((count + GROUP_TOKENS - 1) // GROUP_TOKENS):
            entry, done = Record(e, a.groups + groups.value * GROUP.itemsize, GROUP.fields), index * GROUP_TOKENS
            entry.expert, entry.place, entry.count = expert, places.value + done, (count - done).at_most(GROUP_TOKENS)
            groups.value += 1
        places.value += count
    e.store(a.group_count, groups.value)
    for token in e.range(a.tokens):
        for number in e.range(a.used):
            choice = choice_at(e, a, token, number)
            choice.place = counted(choice.expert, 1)
            e.store(a.sources + choice.place * 8, token)


def build(isa: Isa) -> Kernel:
    def route(a: Any, thread: Any) -> None:
        while claim_item(thread, 1):
            for token in range(a.tokens):
                choose(a, token, thread.work)
            group(a, thread.work)

    return route
