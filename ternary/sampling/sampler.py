"""Runs a chain of stages for one sequence and draws its tokens."""

import math
import random
from collections.abc import Collection, Sequence

import numpy as np

from ternary.errors import TernaryError
from ternary.sampling.adjustments import LogitBias
from ternary.sampling.candidates import Candidates, Piece, Stage
from ternary.sampling.ending import Ending
from ternary.sampling.filters import Temperature, TopK
from ternary.sampling.options import SamplingOptions

_MOST_COPIED = 1024


class Sampler:
    """Chooses the tokens of one sequence, never a `banned` one. The stages in `first` run before the options' chain."""

    def __init__(
        self,
        options: SamplingOptions,
        vocabulary_size: int,
        piece: Piece | None,
        first: Sequence[Stage] = (),
        banned: Collection[int] = (),
    ) -> None:
        ban = [LogitBias(dict.fromkeys(banned, -math.inf))] if banned else []
        self._stages: list[Stage] = [*ban, *first, *options.chain(piece)]
        self._vocabulary_size = vocabulary_size
        for stage in self._stages:
            if isinstance(stage, LogitBias):
                self._check_ids(stage.ids, "logit_bias")
        self._needs_may_change = any(hasattr(s, "touched") and type(s) is not LogitBias for s in self._stages)
        self._needs: tuple[int, np.ndarray] | None = None
        self._ending = Ending.of(self._stages)
        self._array_stages = self._stages[: -self._ending.stages] if self._ending else self._stages
        self._left_out = frozenset[int]()
        if self._ending and len(self._array_stages) == len(ban):  # no stage would see the ban
            self._array_stages, self._left_out = [], frozenset(banned)
        # Python promises the same stream for a seed in every version and on every platform.
        self._random = random.Random(None if options.seed is None else int(options.seed))

    def needs(self, history: Sequence[int]) -> tuple[int, np.ndarray] | None:
        """`(k, ids)` if the choice depends only on those ids and the k best others; None if on every logit."""
        if self._needs_may_change or not self._needs:
            self._needs = self._find_needs(history)
        return self._needs

    def _find_needs(self, history: Sequence[int]) -> tuple[int, np.ndarray] | None:
        touched = []
        for stage in self._stages:
            if hasattr(stage, "touched"):
                ids = np.asarray(stage.touched(history), dtype=np.int64)
                if len(ids):
                    touched.append(ids)
            elif type(stage) is TopK and 0 < stage.k < self._vocabulary_size:
                return int(stage.k), self._union(touched)
            elif type(stage) is Temperature and stage.temperature == 0:
                return 1, self._union(touched)
            else:
                break
        return None

    def pick(self, candidates: Candidates, history: Sequence[int]) -> int:
        """The next token, from finite logits in any order. It takes one random number, whatever the candidates."""
        if self._array_stages or not self._ending:
            candidates = self._filter(_by_id(candidates), history)
        point = self._random.random()
        if self._ending:
            ranked = self._ending.ranked(candidates, self._left_out)
            _check_best(-ranked[0][0] if ranked else -math.inf)
            return self._ending.draw(ranked, point)
        cumulative = candidates.probabilities().cumsum()
        return int(candidates.ids[cumulative.searchsorted(point * cumulative[-1], side="right")])

    def _filter(self, candidates: Candidates, history: Sequence[int]) -> Candidates:
        _check_choice(candidates)
        for stage in self._array_stages:
            result = stage(candidates, history)
            if result is not candidates:
                if not isinstance(result, Candidates) or result.ids.shape != result.logits.shape:
                    raise TernaryError(f"the sampling stage {stage!r} must return Candidates with one logit per id")
                _check_choice(result)
                candidates = result
        return candidates

    def _union(self, touched: list[np.ndarray]) -> np.ndarray:
        if not touched:
            return np.empty(0, dtype=np.int64)
        # Several times faster than np.unique, which hashes.
        ids = np.sort(np.concatenate(touched))
        self._check_ids(ids, "a sampling stage")
        return ids[np.concatenate(([True], ids[1:] != ids[:-1]))]

    def _check_ids(self, sorted_ids: np.ndarray, source: str) -> None:
        for token in (*sorted_ids[:1], *sorted_ids[-1:]):
            if not 0 <= token < self._vocabulary_size:
                raise TernaryError(f"{source} names token {token}, but ids run from 0 to {self._vocabulary_size - 1}")


def _by_id(candidates: Candidates) -> Candidates:
    """So that no choice depends on how the head has found them. A stage may keep a short list, so that is a copy."""
    if len(candidates) > _MOST_COPIED and (candidates.ids[1:] > candidates.ids[:-1]).all():
        return candidates
    return candidates.keep(candidates.ids.argsort())


def _check_choice(candidates: Candidates) -> None:
    # argmax stops at a NaN, and costs a fraction of max on a short array.
    _check_best(float(candidates.logits[candidates.logits.argmax()]) if len(candidates) else -math.inf)


def _check_best(best: float) -> None:
    if best == -math.inf:
        raise TernaryError("no token is left to choose: logit_bias or a sampling stage bans them all")
    if not math.isfinite(best):
        raise TernaryError(f"a logit is {best} during sampling")
