"""The few of a whole head's logits that sampling needs, since a large vocabulary is slow to sample from."""

import numpy as np

from ternary.kernels import memory
from ternary.kernels.pool import Pool
from ternary.kernels.program import Call, Program
from ternary.kernels.screen_records import SHORTLIST
from ternary.model.shortlist import Logits

_LOTS_PER_CANDIDATE = 4  # with fewer, the peaks rule out too little


class Likeliest:
    def __init__(self, logits: np.ndarray, peaks: np.ndarray, pool: Pool) -> None:
        """Both have a row for each hidden state. `peaks` holds the largest logit of each lot."""
        self.limit, vocabulary = peaks.shape[1] // _LOTS_PER_CANDIDATE, logits.shape[1]
        self._ids, self._logits = memory.zeros(vocabulary, np.int64), memory.zeros(vocabulary, np.float32)
        record = memory.zeros(1, SHORTLIST)
        [self._record] = memory.structures(record)
        self.program = Program(pool, 1, by_row=[logits, peaks])
        buffers = {"input": logits, "peaks": peaks, "shortlist": record, "ids": self._ids, "logits": self._logits}
        self.program.add(Call("likeliest", {}), list(buffers.values()), **buffers, columns=vocabulary)

    def best(self, row: int, k: int, fixed: np.ndarray) -> tuple[Logits, float]:
        """As `Shortlist.best`, but there may be more than k others."""
        record = self._record
        record.best, record.fixed = k, len(fixed)
        if len(fixed):
            self._ids[: len(fixed)] = fixed
        self.program.select_row(row)
        self.program.run(1)
        return (self._ids[: record.listed], self._logits[: record.listed]), record.check
