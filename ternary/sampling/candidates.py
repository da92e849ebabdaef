"""The tokens still in the running, which each stage takes and returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

LARGEST_LOGIT = float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False)
class Candidates:
    """Distinct token ids, in any order, and their float32 logits. A logit of -inf bans its token."""

    ids: np.ndarray
    logits: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)

    def keep(self, which: np.ndarray) -> Candidates:
        """The candidates that a boolean mask or an array of positions selects."""
        return Candidates(self.ids[which], self.logits[which])

    def probabilities(self) -> np.ndarray:
        """The softmax of the logits, in float64."""
        weights = np.exp(np.subtract(self.logits, self.logits.max(), dtype=np.float64))
        weights /= weights.sum()
        return weights

    def adjust(self, ids: np.ndarray, change: Callable[[np.ndarray], np.ndarray]) -> Candidates:
        """A copy in which the logits of `ids` went through `change`, which gets them in float64, in that order."""
        if not len(ids) or not len(self):
            return self
        places = self._places(ids)
        old = self.logits[places]
        with np.errstate(over="ignore", invalid="ignore"):
            new = change(old.astype(np.float64))
            # Only -inf bans, and a ban is final: a finite change, however large, leaves a finite logit.
            new = np.where(np.isfinite(new), np.minimum(np.maximum(new, -LARGEST_LOGIT), LARGEST_LOGIT), new)
        present = (self.ids[places] == ids) & (old > -np.inf)
        logits = self.logits.copy()
        logits[places[present]] = new[present]
        return Candidates(self.ids, logits)

    def _places(self, ids: np.ndarray) -> np.ndarray:
        """The position of each of `ids`; some valid position for one that is absent."""
        order = None if (self.ids[1:] > self.ids[:-1]).all() else self.ids.argsort()
        places = np.minimum(self.ids.searchsorted(ids.astype(self.ids.dtype), sorter=order), len(self) - 1)
        return places if order is None else order[places]


Stage = Callable[[Candidates, Sequence[int]], Candidates]
"""Takes the candidates and the ids so far (prompt, then generated), and modifies neither."""

Piece = Callable[[int], bytes]
"""Gives a token's bytes."""
