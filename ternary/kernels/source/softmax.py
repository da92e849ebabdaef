"""From a few queries' scores for one chunk of keys to the factors that multiply its values."""

from typing import NamedTuple

from ternary.kernels.kv_layout import KEY_CHUNK
from ternary.kernels.source.values import F32, I32, Value, Variable
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.word_products import LARGEST, write_factor

_MOST_IN_ALL = float(2**31 // LARGEST - KEY_CHUNK // 2)  # the sum of a factor's words, if products are to fit 32 bits


class Query(NamedTuple):
    scores: Value
    passed: Value  # it sees the keys from this one, where a window has passed some,
    visible: Value  # and before this one
    partial: Value  # gets its peak and its total
    weights: Value  # gets the factor


def emit_softmax(e: Emitter, queries: list[Query], width: Value, value_scales: Value) -> None:
    """The first query sees the fewest keys at the end, and the last one the fewest at the start."""
    vectors, masked = (
        (width + e.isa.lanes - 1) // e.isa.lanes,
        (queries[-1].passed > 0) | (queries[0].visible < KEY_CHUNK),
    )
    multipliers = [Variable(e.constant(F32, 0)) for _ in queries]
    for masks, condition in [(True, masked), (False, masked.equals(False))]:
        with e.when(condition):
            for variable, value in zip(multipliers, _weigh(e, queries, vectors, value_scales, masks), strict=True):
                variable.value = value
    for query, multiplier in zip(queries, multipliers, strict=True):
        write_factor(e, query.scores, vectors, multiplier.value, e.constant(F32, 1), query.weights)


def _weigh(e: Emitter, queries: list[Query], vectors: Value, value_scales: Value, masks: bool) -> list[Value]:
    """Turn scores into weights relative to their peak, times their values' scales. Returns what to round those by."""
    size = e.isa.vector_bytes

    def if_seen(query: Query, index: Value, value: Value, otherwise: float) -> Value:
        keys = e.count_from(index * e.isa.lanes)
        return (
            ((keys >= query.passed.to(I32)) & (keys < query.visible.to(I32))).choose(value, otherwise)
            if masks
            else value
        )

    highest = [Variable(e.full(F32, -3e38)) for _ in queries]
    for index in e.range(vectors):
        for query, best in zip(queries, highest, strict=True):
            best.value = best.value.at_least(if_seen(query, index, e.load(F32, query.scores + index * size), -3e38))
    multipliers = []
    for query, peak in zip(queries, [best.value.reduce(Value.at_least) for best in highest], strict=True):
        total, scaled_total, largest = (Variable(e.full(F32, 0)) for _ in range(3))
        for index in e.range(vectors):
            # A floor keeps the weights' products clear of subnormal numbers, which are slow.
            weight = e.rough_exp2((e.load(F32, query.scores + index * size) - peak).at_least(-60.0))
            scaled = if_seen(query, index, weight * e.load(F32, value_scales + index * size), 0.0)
            e.store(query.scores + index * size, scaled)
            total.value += if_seen(query, index, weight, 0.0)
            scaled_total.value, largest.value = scaled_total.value + scaled, largest.value.at_least(scaled)
        e.store(query.partial, peak)
        e.store(query.partial + 4, total.value.reduce())
        ceiling = float(LARGEST) / largest.value.reduce(Value.at_least)
        multipliers.append((_MOST_IN_ALL / scaled_total.value.reduce()).at_most(ceiling))
    return multipliers
