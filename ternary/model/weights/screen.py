"""Two-bit copies of the output head, each finer than the last, whose estimates of the logits have known errors.

Rows lose their mean, take on the final norm's weight, and are rotated. The rotation spreads outliers over all
columns, which makes a row's error in a logit Gaussian, with standard deviation |row error| |hidden| / sqrt(width).
Each stage rounds what the earlier ones missed to four levels, which leaves about a third of the error.
"""

import functools
import hashlib
import math
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ggufio import Codes, Tensor
from ggufio.types import round_up
from ternary.errors import TernaryError
from ternary.kernels.isa import Isa
from ternary.kernels.layout import Layout, PackedMatrix
from ternary.kernels.lines import LineLayout, middle_code
from ternary.kernels.records import CACHE_LINE
from ternary.kernels.screen_records import LOT, SIDE
from ternary.model.weights import repack
from ternary.model.weights.image import Image

STANDARD_ERRORS = 6
_LEVELS = 4
_MIDDLE = middle_code(_LEVELS)
# For each stage, of the RMS of what is left. The early ones are a little coarse, so that the last reaches the tails.
_STEPS = (1.1, 1.1, 0.9)
_STAGES = len(_STEPS)
_ACTIVATION_NOISE = 0.015  # int8 rounding of a rotated hidden state, relative to its RMS
_ROUNDING_NOISE = 1e-5  # float32 sums
_MEAN_SAMPLE = 512
_TINY = 1e-30
_CODES, _FIGURES, _MEAN = "screen.{}", "screen.figures", "screen.mean"


class Stage(NamedTuple):
    """A row's estimate is its product with the matrix, plus the last stage's estimate times its carry."""

    matrix: PackedMatrix
    carries: np.ndarray
    variances: np.ndarray  # the square of each row's margin, for a hidden state of length 1


@dataclass(frozen=True)
class Screen:
    stages: list[Stage]  # the first is read whole, and the others row by row
    mean: np.ndarray
    column_scales: np.ndarray

    @property
    def nbytes(self) -> int:
        """What every hidden state reads: the first stage, and at most all the figures."""
        return self.stages[0].matrix.nbytes + _figures_bytes(self.stages[0].matrix.rows) * 3 // 2


def room_needed(isa: Isa, rows: int, columns: int) -> int:
    matrices = sum(repack.room_needed(layout, rows, round_up(columns, SIDE)) for layout in _layouts(isa))
    return matrices + _figures_bytes(rows) + 4 * columns + (_STAGES + 2) * CACHE_LINE


def add_screen(image: Image, head: Tensor, final_norm: np.ndarray, isa: Isa, executor: Executor) -> None:
    rows, columns = head.shape
    shape = rows, round_up(columns, SIDE)
    image.add(_MEAN, 4 * columns)
    image.add(_FIGURES, _figures_bytes(rows))
    for number, layout in enumerate(_layouts(isa)):
        repack.add_matrix(image, _CODES.format(number), layout, shape)
    screen = stored_screen(image, final_norm, isa)

    @np.errstate(all="ignore")  # non-finite weights are reported below
    def quantize(start: int, stop: int) -> None:
        weights = head.floats(start, stop)
        weights -= screen.mean
        weights *= screen.column_scales
        for stage, (codes, carries, errors) in zip(screen.stages, _refinements(_rotate(weights)), strict=True):
            stage.matrix.fill(start, codes)
            stage.carries[start:stop], stage.variances[start:stop] = carries, (STANDARD_ERRORS * errors + slack) ** 2

    with np.errstate(all="ignore"):
        sample = [head.floats(row, row + 1)[0] for row in range(0, rows, -(-rows // _MEAN_SAMPLE))]
        screen.mean[:] = np.mean(sample, axis=0)
        slack = _ROUNDING_NOISE * np.linalg.norm(screen.mean * screen.column_scales)
    repack.in_pieces(quantize, shape, isa.tile, executor)
    if not np.isfinite(screen.stages[-1].variances[:rows]).all():
        raise TernaryError(f"tensor {head.name} is corrupt: it has non-finite weights")


def stored_screen(image: Image, final_norm: np.ndarray, isa: Isa) -> Screen:
    figures, size = image[_FIGURES].view(np.float32).reshape(_STAGES, 2, -1), np.abs(final_norm)
    stages = [Stage(repack.stored_matrix(image, _CODES.format(n), isa), *own) for n, own in enumerate(figures)]
    return Screen(stages, image[_MEAN].view(np.float32), np.maximum(size, max(1e-4 * size.max(), 1e-20)))


def _refinements(weights: np.ndarray) -> Iterator[tuple[Codes, np.ndarray, np.ndarray]]:
    """Stage after stage: its codes, and each row's carry and standard error."""
    dot, width = functools.partial(np.einsum, "ij,ij->i"), weights.shape[1]
    missed, squares = weights.copy(), dot(weights, weights)
    missed_squares, earlier_gain = squares, np.ones_like(squares)
    for step in _STEPS:
        threshold = step * np.sqrt(missed_squares / width)[:, None]
        codes = (missed > threshold).view(np.uint8) + (missed > 0).view(np.uint8) + (missed > -threshold).view(np.uint8)
        values = np.subtract(codes, _MIDDLE, dtype=np.float32)
        scales = dot(missed, values) / dot(values, values)
        values *= scales[:, None]
        missed -= values
        missed_squares, along = dot(missed, missed), dot(missed, weights) / np.maximum(squares, _TINY)
        # This gain leaves the error at right angles to the row. Least squares would shrink the row, and so would
        # underestimate just the rows that point along the hidden state.
        gain = 1 / (1 - along)
        variance = gain**2 * np.maximum(missed_squares - along**2 * squares, 0) + _ACTIVATION_NOISE**2 * squares
        yield Codes(codes, (gain * scales)[:, None]), gain / earlier_gain, np.sqrt(variance / width)
        earlier_gain = gain


def _rotate(rows: np.ndarray) -> np.ndarray:
    """Random signs, then a cosine transform along each side of the row folded to a rectangle. Any width works."""
    width = round_up(rows.shape[1], SIDE)
    signs, outer, inner = rotation_tables(width)
    if width != rows.shape[1]:
        rows = np.pad(rows, ((0, 0), (0, width - rows.shape[1])))
    return (outer @ (rows * signs).reshape(len(rows), -1, SIDE) @ inner).reshape(len(rows), width)


@functools.cache
def rotation_tables(width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The signs and the two sides' transforms. The `project` kernel applies them to hidden states."""
    # From a hash, because a saved screen needs the same signs in every version of NumPy.
    signs = np.frombuffer(hashlib.shake_128(b"screen").digest(width), np.uint8) % 2 * np.float32(2) - 1

    def cosines(size: int) -> np.ndarray:
        middles = np.arange(size) + 0.5
        return (math.sqrt(2 / size) * np.cos(np.pi / size * np.outer(middles, middles))).astype(np.float32)

    return signs, cosines(width // SIDE), cosines(SIDE)


def _layouts(isa: Isa) -> list[Layout | LineLayout]:
    later = LineLayout(isa, base3=False, by_column=False, levels=_LEVELS)
    return [Layout(isa, _LEVELS, _MIDDLE, 0), *[later] * (_STAGES - 1)]


def _figures_bytes(rows: int) -> int:
    return 4 * _STAGES * 2 * round_up(rows, LOT)
