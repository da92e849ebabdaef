"""Finds the few rows of the output head whose logits can be among the best.

Hidden states share a large common part, the centre. Its logits are estimated once, at the finest stage, so the coarse
stages' errors grow only with the rest of a hidden state. Any centre gives the same bounds on being wrong; a good one
leaves fewer rows to refine. It is the mean of recent hidden states, so it follows the language and the topic.
"""

import math

import numpy as np

from ggufio.types import round_up
from ternary.kernels import memory
from ternary.kernels.linear import Product, linear, quantize_for
from ternary.kernels.pool import Pool
from ternary.kernels.program import Call, Program
from ternary.kernels.screen_records import LOT, QUERY, RECENT_STATES, STAGE
from ternary.model.weights.screen import Screen, rotation_tables

_FIRST_REVIEW, _LONGEST_WAIT = 16, 256  # in hidden states. A new centre costs as much as screening three
_WORTH_MOVING = 0.8  # of the squared length that the old centre leaves
_FEWEST_STRIPES, _STRIPES_PER_ROW = 256, 12


class Screener:
    def __init__(self, screen: Screen, pool: Pool, hidden: np.ndarray, group: int) -> None:
        """The head rounds the rows of `hidden` in groups of this size, unless it is 0."""
        self._screen, first, capacity = screen, screen.stages[0].matrix, len(hidden)
        self._rests, self._estimates = memory.rows(capacity, first.columns), memory.rows(capacity, first.rows)
        self._centre, self._centre_logits = np.zeros(first.columns, np.float32), memory.rows(1, first.rows)[0]
        self._recent = np.zeros((RECENT_STATES, first.columns), np.float32)
        self._seen, self._review = 0, _FIRST_REVIEW
        queries = memory.zeros(capacity, QUERY)
        queries["estimates"] = memory.addresses(self._estimates)
        self._queries = memory.structures(queries)
        self._found, self._found_logits = memory.zeros(first.rows, np.int64), memory.rows(1, first.rows)[0]
        self.findings = {"query": queries, "found": self._found, "found_logits": self._found_logits}
        self.by_row = [self._rests, queries]  # the buffers of `sift` that have a row for each hidden state
        self._estimate, self._sift = Program(pool, capacity), Program(pool, 1, by_row=self.by_row)
        self._record_projection(hidden, group)
        linear(self._estimate, self._rests, [Product(first, self._estimates)])
        [self._projection] = memory.structures(self._estimate.arguments(0))
        self.record_sift(self._sift, peaks=False)

    def record_sift(self, program: Program, peaks: bool) -> None:
        """It finds some rows of which most are among the best, or all that may be. `ask` prepares it."""
        second = self._screen.stages[1].matrix
        stages = [(matrix.data, matrix.row_scales, *figures) for matrix, *figures in self._screen.stages]
        program.add(
            Call("sift", {"layout": second.layout}),
            list(self.findings.values()),
            **quantize_for(program, self._rests, second),
            **self.findings,
            stages=np.array([tuple(map(memory.address, stage)) for stage in stages], STAGE),
            stage_count=len(stages),
            centre=self._centre_logits,
            peaks=peaks,
        )

    def compile(self) -> None:
        self._estimate.schedule(1)

    def estimate(self, count: int) -> None:
        """Start on all logits of the first hidden states, at the first stage."""
        if self._seen >= self._review:
            self._estimate.pool.finish()
            self._review = self._seen + min(3 * self._seen, _LONGEST_WAIT)
            self._review_centre(self._recent[np.isfinite(self._recent).all(axis=1)])
        self._projection.seen = self._seen
        self._seen += count
        self._estimate.start(count)

    def is_finite(self, row: int) -> bool:
        return math.isfinite(self._queries[row].rest_squared)

    def exclude(self, row: int, mask: np.ndarray) -> None:
        self._estimate.pool.finish()
        self._estimates[row][mask] = -np.inf

    def ask(self, row: int, likeliest: int = 0) -> None:
        """Before a `sift` about this hidden state. Its peaks will hold about so many of the `likeliest` rows."""
        query = self._queries[row]
        query.stripes = round_up(max(_FEWEST_STRIPES, _STRIPES_PER_ROW * likeliest), LOT)
        query.found, query.level = 0, -math.inf

    def reaching(self, row: int, level: float) -> np.ndarray:
        """All rows whose logits may be as high as this, valid until the next call."""
        self._sift.pool.finish()
        self.ask(row)
        self._queries[row].level = level - self._queries[row].offset
        self._sift.select_row(row)
        self._sift.run(1)
        return self._found[: self._queries[row].found]

    def _record_projection(self, hidden: np.ndarray, group: int) -> None:
        columns, width = hidden.shape[1], self._rests.shape[1]
        (signs, outer, inner), (factors, mean) = rotation_tables(width), np.zeros((2, width), np.float32)
        factors[:columns], mean[:columns] = signs[:columns] / self._screen.column_scales, self._screen.mean
        self._estimate.add(
            Call("project", {}),
            [self._rests, self._recent, self.findings["query"]],
            input=hidden,
            input_stride=hidden.strides[0],
            out=self._rests,
            out_stride=self._rests.strides[0],
            columns=width,
            group=group,
            factors=factors,
            outer=outer,
            inner=inner,
            mean=mean,
            centre=self._centre,
            queries=self.findings["query"],
            recent=self._recent,
            seen=0,
        )

    @np.errstate(all="ignore")  # a corrupt model's hidden states may be huge, or none of them finite
    def _review_centre(self, recent: np.ndarray) -> None:
        mean = recent.sum(axis=0)
        mean /= np.linalg.norm(mean)
        old, new = (np.square(recent).sum() - np.square(recent @ centre).sum() for centre in (self._centre, mean))
        if new < _WORTH_MOVING * old:
            self._move_centre(mean)

    def _move_centre(self, centre: np.ndarray) -> None:
        """To a vector of length 1."""
        query = self._queries[0]
        self._rests[0], query.share, query.rest_squared, query.offset = centre, 0, 1, 0
        self._estimate.run(1, start=1)
        ids = self.reaching(0, -math.inf)
        self._centre[:], self._centre_logits[ids] = centre, self._found_logits[: len(ids)]
