"""From hidden states to logits: all of them, or only those that can be among the best, with the same values."""

from typing import NamedTuple

import numpy as np

from ternary.errors import ModelError, TernaryError
from ternary.kernels import memory
from ternary.kernels.layout import PackedMatrix
from ternary.kernels.linear import Product, linear, linear_on_picks
from ternary.kernels.pool import Pool
from ternary.kernels.program import Program
from ternary.model.config import NO_HEAD
from ternary.model.screener import Screener
from ternary.model.weights import Weights

HEAD_ROWS = 96  # hidden states at a time
_MOST_RESCORED = 1 / 8  # of the vocabulary; beyond that the whole head is as fast
_MOST_TILES_RESCORED = 1 / 2  # rows that share a tile make the true share smaller
_SPARE_ROWS = 4  # so that greedy sampling, too, seldom starts from the wrong row
_STRIPES = 1024


class Logits(NamedTuple):
    ids: np.ndarray
    values: np.ndarray


def check_finite(values: np.ndarray) -> np.ndarray:
    if not (np.isfinite(values.min()) and np.isfinite(values.max())):
        raise ModelError("the model gave non-finite logits: the file's weights are corrupt, or overflow")
    return values


class Head:
    """Holds one batch of hidden states, and computes for them only what is asked, once."""

    def __init__(self, weights: Weights, pool: Pool) -> None:
        matrix, self._weights = weights.head, weights
        self.rescored = 0  # rows computed exactly after screening, for measurement
        if matrix is None:
            self.vocabulary = 0
            return
        self.vocabulary = matrix.rows
        # A packed head is rescored by whole tiles, and rounds its input in groups.
        self._tile, self._group = (pool.isa.tile, matrix.layout.segment) if isinstance(matrix, PackedMatrix) else (1, 0)
        self._limit = matrix.rows * (_MOST_RESCORED if self._tile == 1 else _MOST_TILES_RESCORED / self._tile)
        self._count = 0
        self._has_logits = self._has_estimates = False
        self._ids = np.arange(matrix.rows)
        self._hidden, self._logits = memory.rows(HEAD_ROWS, matrix.columns), memory.rows(HEAD_ROWS, matrix.rows)
        self._whole, self._rescore = Program(pool, HEAD_ROWS), Program(pool, 1)
        linear(self._whole, self._hidden, [Product(matrix, self._logits)])
        self.screener = weights.screen and Screener(weights.screen, pool, HEAD_ROWS)
        if self.screener:
            self._one, self._exact = memory.rows(1, matrix.columns), memory.rows(1, matrix.rows)
            self._picks = memory.zeros(matrix.rows, np.int64)
            self._rescore_arguments = linear_on_picks(self._rescore, self._one, matrix, self._picks, self._exact)

    def compile(self) -> None:
        if self._weights.head:
            self._whole.schedule(1)
            if self.screener:
                self._rescore.schedule(1)
                self.screener.compile()

    def take(self, hidden: np.ndarray) -> None:
        if not self._weights.head:
            raise TernaryError(NO_HEAD)
        self._count, self._has_logits, self._has_estimates = len(hidden), False, False
        np.multiply(hidden, self._weights.head_scale, out=self._hidden[: len(hidden)])

    def logits(self, row: int) -> np.ndarray:
        """Every logit for one hidden state, valid until the next `take`."""
        if not self._has_logits:
            self._weights.read_whole_head()
            self._whole.run(self._count)
            self._has_logits = True
        return check_finite(self._logits[row])

    def candidates(self, row: int, needs: tuple[int, np.ndarray] | None, allowed: np.ndarray | None) -> Logits:
        """Exact logits in order of id, among the `allowed`. With `needs`, at least its ids and the k best others.

        Ask once for each row, since screening uses up its estimates.
        """
        if needs and not self._has_logits and (found := self.screened(row, *needs, allowed)):
            return found
        logits = self.logits(row)
        if allowed is not None:
            return Logits(self._ids[allowed], logits[allowed])
        if needs and needs[0] + len(needs[1]) <= _STRIPES // 4 < len(logits) // 16:
            # Sampling from a few hundred logits is far cheaper than from all of a large vocabulary.
            kept = logits >= _reached_by(logits, needs[0] + len(needs[1]))
            kept[needs[1]] = True
            ids = np.flatnonzero(kept)
            return Logits(ids, logits[ids])
        return Logits(self._ids, logits)

    def screened(self, row: int, k: int, touched: np.ndarray, allowed: np.ndarray | None) -> Logits | None:
        """None if the whole head would be as fast."""
        screener = self.screener
        if not screener or 2 * k + len(touched) > self._limit:
            return None
        self.estimate(screener)
        if not screener.is_finite(row):
            return None
        screener.exclude(row, touched)
        if allowed is not None:
            screener.exclude(row, ~allowed)
            touched = touched[allowed[touched]]
        # The likeliest rows first: the k-th best of their exact logits is what every other row must be able to reach.
        ids, self._one[0] = screener.likeliest(row, 2 * k + _SPARE_ROWS), self._hidden[row]
        with self._weights.reading_file():
            logits = self._exact_logits(ids)
            screener.exclude(row, ids)
            others = screener.reaching(row, np.partition(logits, -k)[-k] if len(ids) >= k else -np.inf)
            if len(others) > self._limit:
                return None
            others = np.concatenate([others, touched])
            ids, logits = np.concatenate([ids, others]), np.concatenate([logits, self._exact_logits(others)])
        order = ids.argsort()
        return Logits(ids[order], check_finite(logits[order])) if len(ids) else None

    def estimate(self, screener: Screener) -> None:
        """Run the first stage for all hidden states, once."""
        if not self._has_estimates:
            hidden, self._has_estimates = self._hidden[: self._count], True
            screener.take(_rounded(hidden, self._group) if self._group else hidden)

    def _exact_logits(self, ids: np.ndarray) -> np.ndarray:
        picks, places = ids, self._ids[: len(ids)]
        if self._tile > 1:
            picks, which = np.unique(ids // self._tile, return_inverse=True)
            places = which * self._tile + ids % self._tile
        if len(picks):
            self._picks[: len(picks)] = picks
            self._rescore_arguments["rows"] = min(len(picks) * self._tile, self.vocabulary)
            self._rescore.run(1)
            self.rescored += len(picks) * self._tile
        return self._exact[0, places]


@np.errstate(all="ignore")  # another sequence's hidden state may be non-finite
def _rounded(hidden: np.ndarray, group: int) -> np.ndarray:
    """The values that the quantizing kernel's bytes stand for."""
    groups = hidden.reshape(len(hidden), -1, group)
    factors = 127 / np.maximum(np.abs(groups).max(axis=2, keepdims=True), 1e-30)
    return (np.rint(groups * factors) / factors).reshape(hidden.shape)


def _reached_by(values: np.ndarray, count: int) -> np.float32:
    """A level that at least `count` values reach, and usually few more. There are several for each stripe."""
    peaks = values[: len(values) // _STRIPES * _STRIPES].reshape(-1, _STRIPES).max(axis=0)
    return np.partition(peaks, -count)[-count]
