"""The usual end of a chain, and the draw, on Python's own numbers.

Between two passes the weights have pushed NumPy's code out of the caches, so that each call on a few dozen logits costs
more than all of this. A test holds it to what the stages do.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence, Set
from dataclasses import dataclass
from itertools import accumulate
from operator import itemgetter

from ternary.sampling.candidates import Candidates, Stage
from ternary.sampling.filters import MinP, Temperature, TopK, TopP, Typical

_LONGEST = 128
_COST, _ID = itemgetter(0), itemgetter(1)
_FILTERS = TopK, Typical, TopP, MinP, Temperature


@dataclass(frozen=True)
class Ending:
    stages: int  # how many it stands for
    top_k: int
    top_p: float = 1.0
    min_p: float = 0.0
    temperature: float = 0.0

    @classmethod
    def of(cls, chain: Sequence[Stage]) -> Ending | None:
        """None if the chain does not end in the usual way, or keeps too many."""
        match [stage if type(stage) in _FILTERS else None for stage in chain]:  # a subclass may do anything
            case [*_, Temperature(0)]:
                return cls(1, 1)
            case [*_, TopK(k), Typical(1), TopP(top_p), MinP(min_p), Temperature(temperature)] if 0 < k <= _LONGEST:
                return cls(5, int(k), float(top_p), float(min_p), float(temperature))
        return None

    def ranked(self, candidates: Candidates, banned: Set[int]) -> list[tuple[float, int]]:
        """The top k as negated logits and ids, best first."""
        if len(candidates.ids) > 2 * _LONGEST + len(banned):
            candidates = TopK(self.top_k + len(banned))(candidates, ())
        pairs = zip(candidates.logits.tolist(), candidates.ids.tolist(), strict=True)
        return sorted([(-logit, token) for logit, token in pairs if token not in banned])[: self.top_k]

    def draw(self, ranked: list[tuple[float, int]], point: float) -> int:
        """`point` is the random number. The best logit must be finite."""
        best, count, exp = ranked[0][0], len(ranked), math.exp
        if self.top_p < 1:
            masses = list(accumulate([exp(best - cost) for cost, _ in ranked]))
            count = bisect_left(masses, self.top_p * masses[-1]) + 1
        if self.min_p > 0:
            count = bisect_right(ranked, best - math.log(self.min_p), hi=count, key=_COST)
        if count == 1:
            return ranked[0][1]
        kept, temperature = sorted(ranked[:count], key=_ID), self.temperature
        masses = list(accumulate([exp((best - cost) / temperature) for cost, _ in kept]))
        return kept[bisect_right(masses, point * masses[-1])][1]
