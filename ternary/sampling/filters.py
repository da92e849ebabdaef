"""Stages that weigh the candidates against each other. Ties go to the lowest id, and the order is kept."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ternary.sampling.candidates import LARGEST_LOGIT, Candidates
from ternary.sampling.checks import check_integer, check_number

FIRST_SORT = 256


@dataclass(frozen=True)
class TopK:
    """Keeps the `k` largest logits. 0 keeps all."""

    k: int

    def __post_init__(self) -> None:
        check_integer("top_k", self.k, 0)

    def __call__(self, candidates: Candidates, history: Sequence[int]) -> Candidates:
        if not 0 < self.k < len(candidates):
            return candidates
        costs = -candidates.logits
        return _cheapest(candidates, costs, self.k, np.partition(costs, self.k - 1)[self.k - 1])


@dataclass(frozen=True)
class Typical:
    """Keeps the tokens whose surprise is nearest the entropy, until their probability exceeds `p`. 1 keeps all."""

    p: float

    def __post_init__(self) -> None:
        check_number("typical_p", self.p, 0, 1)

    def __call__(self, candidates: Candidates, history: Sequence[int]) -> Candidates:
        if self.p >= 1:
            return candidates
        probabilities = candidates.probabilities()
        # Surprise minus entropy equals the mean logit minus the token's own.
        mean_logit = (probabilities * np.maximum(candidates.logits, -LARGEST_LOGIT)).sum()
        costs = np.abs(np.subtract(candidates.logits, mean_logit, dtype=np.float64))
        return _nucleus(candidates, costs, probabilities, math.nextafter(self.p, 1))


@dataclass(frozen=True)
class TopP:
    """Keeps the likeliest tokens, until their probability reaches `p`. 1 keeps all."""

    p: float

    def __post_init__(self) -> None:
        check_number("top_p", self.p, 0, 1)

    def __call__(self, candidates: Candidates, history: Sequence[int]) -> Candidates:
        if self.p >= 1:
            return candidates
        return _nucleus(candidates, -candidates.logits, candidates.probabilities(), self.p)


@dataclass(frozen=True)
class MinP:
    """Keeps the tokens at least `p` times as likely as the likeliest. 0 keeps all."""

    p: float

    def __post_init__(self) -> None:
        check_number("min_p", self.p, 0, 1)

    def __call__(self, candidates: Candidates, history: Sequence[int]) -> Candidates:
        if self.p <= 0:
            return candidates
        return candidates.keep(candidates.logits >= float(candidates.logits.max()) + math.log(self.p))


@dataclass(frozen=True)
class Temperature:
    """Divides the logits by `temperature`. 0 keeps only the largest."""

    temperature: float

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0)

    def __call__(self, candidates: Candidates, history: Sequence[int]) -> Candidates:
        best = candidates.logits.max()
        if self.temperature == 0:
            return _cheapest(candidates, -candidates.logits, 1, -best)
        # With the best logit at 0, a tiny temperature can only overflow towards -inf, which is the right limit.
        with np.errstate(over="ignore"):
            scaled = np.subtract(candidates.logits, best, dtype=np.float64) / self.temperature
            return Candidates(candidates.ids, scaled.astype(np.float32))


def _cheapest(candidates: Candidates, costs: np.ndarray, count: int, last_cost: float) -> Candidates:
    """The `count` candidates of least cost, the dearest of which costs `last_cost`."""
    kept = costs <= last_cost
    surplus = np.count_nonzero(kept) - count
    if surplus > 0:
        tied = np.flatnonzero(costs == last_cost)
        kept[tied[candidates.ids[tied].argsort()[-surplus:]]] = False
    return candidates.keep(kept)


def _nucleus(candidates: Candidates, costs: np.ndarray, probabilities: np.ndarray, mass: float) -> Candidates:
    """The fewest candidates, by rising cost, whose probability reaches `mass`."""
    size = FIRST_SORT
    # Most of the mass is in a few tokens, so find a short list that holds enough and sort only that.
    while size < len(costs):
        short = np.flatnonzero(costs <= np.partition(costs, size)[size])
        if probabilities[short].sum() >= mass:
            candidates, costs, probabilities = candidates.keep(short), costs[short], probabilities[short]
            break
        size *= 12
    order = costs.argsort()
    count = min(int(probabilities[order].cumsum().searchsorted(mass)) + 1, len(order))
    return _cheapest(candidates, costs, count, costs[order[count - 1]])
