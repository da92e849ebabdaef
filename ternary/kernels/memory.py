"""Aligned arrays for the kernels."""

import math

import numpy as np
from numpy.typing import DTypeLike

from ggufio.types import round_up
from ternary.kernels.records import CACHE_LINE

_HUGE_PAGE = 2 << 20


def zeros(shape: int | tuple[int, ...], dtype: DTypeLike = np.uint8) -> np.ndarray:
    """Zeros that take no memory until touched. NumPy asks for huge pages for large ones."""
    size = (shape if isinstance(shape, int) else math.prod(shape)) * np.dtype(dtype).itemsize
    alignment = _HUGE_PAGE if size >= 2 * _HUGE_PAGE else CACHE_LINE
    raw = np.zeros(size + alignment, np.uint8)
    start = -address(raw) % alignment
    return raw[start : start + size].view(dtype).reshape(shape)


def rows(count: int, width: int) -> np.ndarray:
    """Float rows whose zero padding lets kernels work in whole blocks, and keeps rows in different cache sets."""
    return zeros((count, round_up(width, 256) + 16), np.float32)[:, :width]


def address(array: np.ndarray) -> int:
    return array.ctypes.data
