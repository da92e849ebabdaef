"""Finds the few rows of the output head whose logits can be among the best.

Hidden states share a large common part, the centre. Its logits are estimated once, at the finest stage, so the coarse
stages' errors grow only with the rest of a hidden state. Any centre gives the same bounds on being wrong; a good one
leaves fewer rows to refine. It is the mean of recent hidden states, so it follows the language and the topic.
"""

import numpy as np

from ggufio.types import round_up
from ternary.kernels import memory
from ternary.kernels.linear import Product, linear, quantize_for
from ternary.kernels.pool import Pool
from ternary.kernels.program import Call, Program
from ternary.kernels.screen_records import QUERY, SIFT_LOT, STAGE
from ternary.model.weights.screen import Screen

_RECENT = 64  # hidden states, whose mean is the next centre
_FIRST_REVIEW, _LONGEST_WAIT = 16, 256  # in hidden states. A new centre costs as much as screening three
_WORTH_MOVING = 0.8  # of the squared length that the old centre leaves
_FEWEST_STRIPES, _STRIPES_PER_ROW = 256, 12


class Screener:
    def __init__(self, screen: Screen, pool: Pool, capacity: int) -> None:
        self._screen, first = screen, screen.stages[0].matrix
        self._input, self._estimates = memory.rows(capacity, first.columns), memory.rows(capacity, first.rows)
        self._centre, self._centre_logits = np.zeros(first.columns, np.float32), memory.rows(1, first.rows)[0]
        self._recent = np.zeros((_RECENT, first.columns), np.float32)
        self._seen, self._review = 0, _FIRST_REVIEW
        # For each hidden state: its length along the centre, the square of the rest's, and what its estimates lack.
        self._shares = self._rests = self._offsets = np.empty(0)
        self._one, self._query = memory.rows(1, first.columns), memory.zeros(1, QUERY)
        self._found, self._found_logits = memory.zeros(first.rows, np.int64), memory.rows(1, first.rows)[0]
        self.findings = {"query": self._query, "found": self._found, "found_logits": self._found_logits}
        self._estimate, self._sift = Program(pool, capacity), Program(pool, 1)
        self._addresses = memory.addresses(self._estimates)
        linear(self._estimate, self._input, [Product(first, self._estimates)])
        self.record_sift(self._sift, peaks=False)

    def record_sift(self, program: Program, peaks: bool) -> None:
        """For the hidden state of the latest `ask`: some rows of which most are among the best, or all that may be."""
        second = self._screen.stages[1].matrix
        stages = [(matrix.data, matrix.row_scales, *figures) for matrix, *figures in self._screen.stages]
        program.add(
            Call("sift", {"layout": second.layout}),
            list(self.findings.values()),
            **quantize_for(program, self._one, second),
            **self.findings,
            stages=np.array([tuple(map(memory.address, stage)) for stage in stages], STAGE),
            stage_count=len(stages),
            centre=self._centre_logits,
            peaks=peaks,
        )

    def compile(self) -> None:
        self._estimate.schedule(1)

    @np.errstate(all="ignore")  # another sequence's hidden state may be non-finite
    def take(self, hidden: np.ndarray) -> None:
        """Estimate all logits of these hidden states at the first stage."""
        rotated = self._screen.rotated(hidden)
        self._remember(rotated)
        self._shares, self._offsets = rotated @ self._centre, hidden @ self._screen.mean
        rests = np.subtract(rotated, self._shares[:, None] * self._centre, out=self._input[: len(hidden)])
        self._rests = np.vecdot(rests, rests)
        self._estimate.run(len(hidden))

    def is_finite(self, row: int) -> bool:
        return bool(self._rests[row] < np.inf)

    def exclude(self, row: int, ids: np.ndarray) -> None:
        """By their numbers, or by a mask."""
        self._estimates[row][ids] = -np.inf

    def ask(self, row: int, level: float = -np.inf, likeliest: int = 0) -> None:
        """Make the next `sift` about this hidden state. Its peaks will hold about so many of the `likeliest` rows."""
        stripes, offset = round_up(max(_FEWEST_STRIPES, _STRIPES_PER_ROW * likeliest), SIFT_LOT), self._offsets[row]
        self._one[0] = self._input[row]
        self._query[0] = self._addresses[row], stripes, 0, self._shares[row], self._rests[row], offset, level - offset

    def reaching(self, row: int, level: float) -> np.ndarray:
        """All rows whose logits may be as high as this, valid until the next call."""
        self.ask(row, level)
        self._sift.run(1)
        return self._found[: self._query["found"][0]]

    def _remember(self, rotated: np.ndarray) -> None:
        if self._seen >= self._review:
            self._review = self._seen + min(3 * self._seen, _LONGEST_WAIT)
            self._review_centre(self._recent[np.isfinite(self._recent).all(axis=1)])
        for state in rotated[-_RECENT:]:
            self._recent[self._seen % _RECENT] = state
            self._seen += 1

    def _review_centre(self, recent: np.ndarray) -> None:
        mean = recent.sum(axis=0)
        mean /= np.linalg.norm(mean)
        old, new = (np.square(recent).sum() - np.square(recent @ centre).sum() for centre in (self._centre, mean))
        if new < _WORTH_MOVING * old:
            self._move_centre(mean)

    def _move_centre(self, centre: np.ndarray) -> None:
        """To a vector of length 1."""
        self._input[0], self._shares, self._offsets, self._rests = centre, np.zeros(1), np.zeros(1), np.ones(1)
        self._estimate.run(1)
        ids = self.reaching(0, -np.inf)
        self._centre, self._centre_logits[ids] = centre, self._found_logits[: len(ids)]
