"""Trits or 2-bit codes with one scale a row, stored line by line, so that a kernel can skip any line.

A line is a row of the matrix, or a column. It is whole pieces of 64 bytes. Each vector of it holds a run of weights:
the bytes' lowest digits are the run's first weights, their next digits the weights after those, and so on.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from ggufio.types import round_up
from ternary.kernels.digits import from_digits, padded, trit_bytes
from ternary.kernels.isa import Isa

PIECE = 64
Skips = Literal["rows", "columns"]


def middle_code(levels: int) -> float:
    return (levels - 1) / 2


@dataclass(frozen=True)
class LineLayout:
    isa: Isa
    base3: bool  # five trits to a byte, not four
    by_column: bool
    levels: int = 3  # zero is their middle

    # As in `Layout`.
    group: ClassVar = 0
    segment: ClassVar = 0

    @property
    def stored_zero(self) -> float:
        return middle_code(self.levels)

    @property
    def digits(self) -> int:
        return 5 if self.base3 else 4

    @property
    def run(self) -> int:
        """Weights in a vector."""
        return self.digits * self.isa.vector_bytes

    @property
    def piece_weights(self) -> int:
        return self.digits * PIECE

    @property
    def row_multiple(self) -> int:
        return self.piece_weights if self.by_column else 1

    def line_bytes(self, length: int) -> int:
        return -(-length // self.piece_weights) * PIECE

    def size(self, rows: int, columns: int) -> int:
        lines, length = (columns, rows) if self.by_column else (rows, columns)
        return round_up(lines, 64) * self.line_bytes(length)

    def part(self, data: np.ndarray, shape: tuple[int, int], start: int, stop: int) -> np.ndarray:
        """Where these rows of a matrix lie, as [line, byte]."""
        rows, columns = shape
        if self.by_column:
            return data.reshape(-1, self.line_bytes(rows))[:columns, self.line_bytes(start) : self.line_bytes(stop)]
        return data.reshape(-1, self.line_bytes(columns))[start:stop]

    def pack(self, codes: np.ndarray, scales: np.ndarray, mins: np.ndarray | None, out: np.ndarray) -> None:
        size, length = self.isa.vector_bytes, out.shape[1] * self.digits
        if not self.by_column:
            runs = padded(codes, len(out), length).view(np.uint32).reshape(len(out), -1, self.digits, size // 4)
            out[:] = self._stack(runs).reshape(len(out), -1).view(np.uint8)
            return
        runs = padded(codes, length, len(out)).reshape(1, -1, self.digits, size, len(out))
        # Kernels interleave four columns within each 16 bytes. This order makes that give neighbouring rows.
        vectors = self._stack(runs).reshape(-1, 4, size // 16, 4, len(out)).swapaxes(1, 2)
        out[:] = vectors.reshape(-1, len(out)).T

    def _stack(self, runs: np.ndarray) -> np.ndarray:
        return trit_bytes(self.isa, runs) if self.base3 else from_digits(runs, 4)
