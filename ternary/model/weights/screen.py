"""A 4-bit copy of the output head, which bounds every logit from above so that few need computing exactly.

Rows lose their mean, take on the final norm's weight, and are rotated. The rotation spreads outliers over all
columns, which makes a row's error in a logit Gaussian, with standard deviation |row error| |hidden| / sqrt(width).
"""

import functools
import hashlib
import math
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

from ggufio import Codes, Tensor
from ggufio.types import round_up
from ternary.errors import TernaryError
from ternary.kernels.isa import Isa
from ternary.kernels.layout import Layout, PackedMatrix
from ternary.model.weights import repack
from ternary.model.weights.image import Image

STANDARD_ERRORS = 6
_LEVELS = 16
_STEP = 0.34  # of a row's RMS: about the least squared error for Gaussian values on 16 even levels
_ACTIVATION_NOISE = 0.015  # int8 rounding of a rotated hidden state, relative to its RMS
_ROUNDING_NOISE = 1e-5  # float32 sums
_MEAN_SAMPLE = 512
_SIDE = 64
_CODES, _ERRORS, _MEAN = "screen", "screen.errors", "screen.mean"


@dataclass(frozen=True)
class Screen:
    matrix: PackedMatrix
    errors: np.ndarray  # each row's margin for a hidden state of length 1
    mean: np.ndarray
    column_scales: np.ndarray

    def prepare(self, hidden: np.ndarray, rotated: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        """Fill in the kernel's input and the margins that it adds to. Returns what the bounds lack, row by row."""
        rotated[:] = rotate(hidden / self.column_scales)
        np.multiply(self.errors, np.linalg.norm(rotated, axis=1, keepdims=True), out=bounds)
        return (hidden * self.mean).sum(axis=1)


def room_needed(isa: Isa, rows: int, columns: int) -> int:
    return repack.room_needed(_layout(isa), rows, round_up(columns, _SIDE)) + 4 * (rows + columns)


def add_screen(image: Image, head: Tensor, final_norm: np.ndarray, isa: Isa, executor: Executor) -> None:
    rows, columns = head.shape
    width, column_scales = round_up(columns, _SIDE), _column_scales(final_norm)
    mean, errors = image.add(_MEAN, 4 * columns).view(np.float32), image.add(_ERRORS, 4 * rows).view(np.float32)

    @np.errstate(all="ignore")  # non-finite weights are reported below
    def quantize(start: int, stop: int) -> Codes:
        weights = head.floats(start, stop)
        weights -= mean
        weights *= column_scales
        weights = rotate(weights)
        squares = np.einsum("ij,ij->i", weights, weights)
        steps = np.maximum(np.sqrt(squares / width) * _STEP, 1e-30)
        levels = np.rint(weights / steps[:, None]).clip(-_LEVELS // 2, _LEVELS // 2 - 1)
        # This scale leaves the error at right angles to the row. Least squares would shrink the row, and so would
        # underestimate just the rows that point along the hidden state.
        scales = squares / np.maximum(np.einsum("ij,ij->i", weights, levels), 1e-30)
        weights -= levels * scales[:, None]
        variance = np.einsum("ij,ij->i", weights, weights) + _ACTIVATION_NOISE**2 * squares
        errors[start:stop] = STANDARD_ERRORS * np.sqrt(variance / width) + slack
        return Codes((levels + _LEVELS // 2).astype(np.uint8), scales[:, None])

    with np.errstate(all="ignore"):
        mean[:] = np.mean([head.floats(row, row + 1)[0] for row in range(0, rows, -(-rows // _MEAN_SAMPLE))], axis=0)
        slack = _ROUNDING_NOISE * np.linalg.norm(mean * column_scales)
    repack.add_matrix(image, _CODES, _layout(isa), (rows, width), quantize, executor)
    if not np.isfinite(errors).all():
        raise TernaryError(f"tensor {head.name} is corrupt: it has non-finite weights")


def stored_screen(image: Image, final_norm: np.ndarray, isa: Isa) -> Screen:
    errors, mean = (image[name].view(np.float32) for name in (_ERRORS, _MEAN))
    return Screen(repack.stored_matrix(image, _CODES, isa), errors, mean, _column_scales(final_norm))


def rotate(rows: np.ndarray) -> np.ndarray:
    """Random signs, then a cosine transform along each side of the row folded to a rectangle. Any width works."""
    width = round_up(rows.shape[1], _SIDE)
    signs, outer, inner = _rotation(width)
    if width != rows.shape[1]:
        rows = np.pad(rows, ((0, 0), (0, width - rows.shape[1])))
    return (outer @ (rows * signs).reshape(len(rows), -1, _SIDE) @ inner).reshape(len(rows), width)


@functools.cache
def _rotation(width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    # From a hash, because a saved screen needs the same signs in every version of NumPy.
    signs = np.frombuffer(hashlib.shake_128(b"screen").digest(width), np.uint8) % 2 * np.float32(2) - 1

    def cosines(size: int) -> np.ndarray:
        middles = np.arange(size) + 0.5
        return (math.sqrt(2 / size) * np.cos(np.pi / size * np.outer(middles, middles))).astype(np.float32)

    return signs, cosines(width // _SIDE), cosines(_SIDE)


def _layout(isa: Isa) -> Layout:
    return Layout(isa, _LEVELS, _LEVELS // 2, 0)


def _column_scales(final_norm: np.ndarray) -> np.ndarray:
    size = np.abs(final_norm)
    return np.maximum(size, max(1e-4 * size.max(), 1e-20))
