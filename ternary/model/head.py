"""From hidden states to logits: all of them, or only those that can be among the best, with the same values."""

import math

import numpy as np

from ternary.errors import ModelError, TernaryError
from ternary.kernels import memory
from ternary.kernels.layout import PackedMatrix
from ternary.kernels.linear import Product, linear
from ternary.kernels.pool import Pool
from ternary.kernels.program import Call, Program
from ternary.kernels.screen_records import LOT
from ternary.model.config import NO_HEAD
from ternary.model.likeliest import Likeliest
from ternary.model.screener import Screener
from ternary.model.shortlist import Logits, Shortlist
from ternary.model.weights import Weights

HEAD_ROWS = 96  # hidden states at a time
_NON_FINITE = "the model gave non-finite logits: the file's weights are corrupt, or overflow"


def check_finite(values: np.ndarray) -> np.ndarray:
    if not (np.isfinite(values.min()) and np.isfinite(values.max())):
        raise ModelError(_NON_FINITE)
    return values


class Head:
    """Holds one batch of hidden states, and computes for them only what is asked, once."""

    def __init__(self, weights: Weights, pool: Pool, hidden: np.ndarray) -> None:
        """`hidden` is the buffer in which the model leaves its hidden states."""
        matrix, self._weights, self._pool, self._hidden = weights.head, weights, pool, hidden[:HEAD_ROWS]
        self._shortlist: Shortlist | None = None
        if matrix is None:
            self.vocabulary = 0
            return
        self.vocabulary = matrix.rows
        group = matrix.layout.segment if isinstance(matrix, PackedMatrix) else 0  # its input is rounded in these
        self._count = 0
        self._has_logits = self._has_estimates = False
        self._ids = np.arange(matrix.rows)
        self._logits = memory.rows(HEAD_ROWS, matrix.rows)
        self._whole = Program(pool, HEAD_ROWS)
        linear(self._whole, self._hidden, [Product(matrix, self._logits)])
        self._peaks = memory.rows(HEAD_ROWS, -(-matrix.rows // LOT))
        rows = {"input": self._logits, "input_stride": self._logits.strides[0], "columns": matrix.rows}
        self._whole.add(Call("peaks", {}), [self._peaks], **rows, out=self._peaks, out_stride=self._peaks.strides[0])
        self._likeliest = Likeliest(self._logits, self._peaks, pool)
        self.screener = weights.screen and Screener(weights.screen, pool, self._hidden, group)
        if self.screener:
            self._shortlist = Shortlist(matrix, self._hidden, self.screener, pool)

    @property
    def rescored(self) -> int:
        """Rows computed exactly after screening, for measurement."""
        return self._shortlist.rescored if self._shortlist else 0

    def compile(self) -> None:
        if self._weights.head:
            self._whole.schedule(1)
            if self.screener and self._shortlist:
                self._shortlist.program.schedule(1)
                self.screener.compile()
            else:
                self._likeliest.program.schedule(1)

    def take(self, hidden: np.ndarray) -> None:
        self._hidden[: len(hidden)] = hidden
        self.expect(len(hidden))

    def expect(self, count: int) -> None:
        """As `take`, for the hidden states of a pass that may still be running."""
        if not self._weights.head:
            raise TernaryError(NO_HEAD)
        self._count, self._has_logits, self._has_estimates = count, False, False
        if self._weights.head_scale != 1:
            self._pool.finish()
            self._hidden[:count] *= self._weights.head_scale

    def logits(self, row: int) -> np.ndarray:
        """Every logit for one hidden state, valid until the next `take`."""
        self._start_whole()
        self._pool.finish()
        check_finite(self._peaks[row])
        return self._logits[row]

    def candidates(self, row: int, needs: tuple[int, np.ndarray] | None, allowed: np.ndarray | None) -> Logits:
        """Exact logits in any order, among the `allowed`. With `needs`, at least its ids and the k best others.

        They are valid until the next call. Ask once for each row, since screening uses up its estimates.
        """
        if needs and not self._has_logits and (found := self.screened(row, *needs, allowed)):
            return found
        if needs and allowed is None and needs[0] + len(needs[1]) <= self._likeliest.limit:
            self._start_whole()
            return _checked(*self._likeliest.best(row, *needs))
        logits = self.logits(row)
        return (self._ids, logits) if allowed is None else (self._ids[allowed], logits[allowed])

    def screened(self, row: int, k: int, touched: np.ndarray, allowed: np.ndarray | None) -> Logits | None:
        """None if the whole head would be as fast."""
        screener, shortlist = self.screener, self._shortlist
        if not screener or not shortlist or 2 * k + len(touched) > shortlist.limit:
            return None
        self.estimate(screener)
        if allowed is not None:
            touched = touched[allowed[touched]]
            screener.exclude(row, ~allowed)
        found, check = shortlist.best(row, k, touched)
        self._weights.check_file()
        return _checked(found, check) if screener.is_finite(row) else None

    def estimate(self, screener: Screener) -> None:
        """Start the first stage for all hidden states, once."""
        if not self._has_estimates:
            self._has_estimates = True
            screener.estimate(self._count)

    def _start_whole(self) -> None:
        if not self._has_logits:
            self._weights.read_whole_head()
            self._whole.start(self._count)
            self._has_logits = True


def _checked[T](found: T, check: float) -> T:
    if not math.isfinite(check):
        raise ModelError(_NON_FINITE)
    return found
