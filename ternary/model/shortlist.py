"""The best logits of one hidden state, from one program that screens the head's rows and rescores the survivors."""

import numpy as np

from ternary.kernels import memory
from ternary.kernels.layout import Matrix, PackedMatrix
from ternary.kernels.linear import linear_on_picks
from ternary.kernels.pool import Pool
from ternary.kernels.program import Call, Program
from ternary.kernels.screen_records import SHORTLIST
from ternary.model.screener import Screener

_MOST_RESCORED = 1 / 8  # of the vocabulary; beyond that the whole head is as fast
_MOST_TILES_RESCORED = 1 / 2  # rows that share a tile make the true share smaller
_SPARE_ROWS = 4  # so that greedy sampling, too, seldom starts from the wrong row
_TO_EXCLUDE = "query", "shortlist", "ids"

Logits = tuple[np.ndarray, np.ndarray]  # ids, and their logits


class Shortlist:
    """The likeliest rows come first: the k-th best of their exact logits is what every other must be able to reach."""

    def __init__(self, matrix: Matrix, hidden: np.ndarray, screener: Screener, pool: Pool) -> None:
        tile = pool.isa.tile if isinstance(matrix, PackedMatrix) else 1
        self.limit = int(matrix.rows * (_MOST_RESCORED if tile == 1 else _MOST_TILES_RESCORED / tile))
        self._screener, record = screener, memory.zeros(1, SHORTLIST)
        [self._record] = memory.structures(record)
        self._ids, picks, places = (memory.zeros(matrix.rows, np.int64) for _ in range(3))
        self._logits, exact = memory.rows(1, matrix.rows)[0], memory.rows(1, matrix.rows)
        self.program = program = Program(pool, 1, by_row=[hidden, *screener.by_row])
        buffers = {"shortlist": record, "ids": self._ids, "logits": self._logits, "picks": picks}
        buffers |= screener.findings
        call, common = Call("shortlist", {}), {"exact": exact, "places": places, "tile": tile, "limit": self.limit}
        program.add(Call("exclude_fixed", {}), list(buffers.values()), **{key: buffers[key] for key in _TO_EXCLUDE})
        joins = []
        for number in range(2):
            screener.record_sift(program, peaks=number == 0)
            program.add(call, list(buffers.values()), **buffers, **common, round=number, rescored_rows=None)
            listing = len(program) - 1
            linear_on_picks(program, hidden, matrix, picks, exact)
            joins.append((listing, len(program) - 1))
            program.add(call, list(buffers.values()), **buffers, **common, round=number, rescored_rows=None)
        for listing, rescoring in joins:
            program.arguments(listing)["rescored_rows"] = memory.address(program.arguments(rescoring)["rows"])

    @property
    def rescored(self) -> int:
        """Rows so far, for measurement."""
        return self._record.rescored

    def best(self, row: int, k: int, fixed: np.ndarray) -> tuple[Logits | None, float]:
        """Exact logits, valid until the next call: the `fixed` rows, and the k best that have not been excluded.

        They are None if there are too many rows to rescore. The number is not finite if any logit is not.
        """
        record = self._record
        record.best, record.likeliest = k, 2 * k + _SPARE_ROWS
        record.fixed = record.listed = len(fixed)
        record.scored = record.overflows = record.check = 0
        if len(fixed):
            self._ids[: len(fixed)] = fixed
        self._screener.ask(row, likeliest=record.likeliest)
        self.program.select_row(row)
        self.program.run(1)
        if record.overflows or not record.scored:
            return None, record.check
        return (self._ids[: record.scored], self._logits[: record.scored]), record.check
