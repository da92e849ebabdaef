"""The best logits of one hidden state, from one program that screens the head's rows and rescores the survivors."""

from typing import NamedTuple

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


class Logits(NamedTuple):
    ids: np.ndarray
    values: np.ndarray


class Shortlist:
    """The likeliest rows come first: the k-th best of their exact logits is what every other must be able to reach."""

    def __init__(self, matrix: Matrix, screener: Screener, pool: Pool) -> None:
        self.rescored = 0  # rows so far, for measurement
        tile = pool.isa.tile if isinstance(matrix, PackedMatrix) else 1
        self.limit = int(matrix.rows * (_MOST_RESCORED if tile == 1 else _MOST_TILES_RESCORED / tile))
        self._screener, self._record = screener, memory.zeros(1, SHORTLIST)
        self._ids, picks, places = (memory.zeros(matrix.rows, np.int64) for _ in range(3))
        self._hidden = memory.rows(1, matrix.columns)
        self._logits, exact = memory.rows(1, matrix.rows)[0], memory.rows(1, matrix.rows)
        self.program = program = Program(pool, 1)
        buffers = {"shortlist": self._record, "ids": self._ids, "logits": self._logits, "picks": picks}
        buffers |= screener.findings
        call, common = Call("shortlist", {}), {"exact": exact, "places": places, "tile": tile, "limit": self.limit}
        joins = []
        for number in range(2):
            screener.record_sift(program, peaks=number == 0)
            program.add(call, list(buffers.values()), **buffers, **common, round=number, rescored_rows=None)
            listing = len(program) - 1
            linear_on_picks(program, self._hidden, matrix, picks, exact)
            joins.append((listing, len(program) - 1))
            program.add(call, list(buffers.values()), **buffers, **common, round=number, rescored_rows=None)
        for listing, rescoring in joins:
            program.arguments(listing)["rescored_rows"] = memory.address(program.arguments(rescoring)["rows"])

    def best(self, row: int, hidden: np.ndarray, k: int, fixed: np.ndarray) -> tuple[Logits | None, float]:
        """Exact logits in order of id: the `fixed` rows, and the k best of those that the screener has not excluded.

        They are None if there are too many rows to rescore. The number is not finite if any logit is not.
        """
        likeliest = 2 * k + _SPARE_ROWS
        self._screener.ask(row, likeliest=likeliest)
        self._hidden[0], self._ids[: len(fixed)] = hidden, fixed
        self._record[0] = k, likeliest, len(fixed), len(fixed), 0, 0, 0, 0
        self.program.run(1)
        *_, count, overflows, rescored, check = self._record.item()
        self.rescored += rescored
        if overflows or not count:
            return None, check
        order = self._ids[:count].argsort()
        return Logits(self._ids.take(order), self._logits.take(order)), check
