"""Aligned arrays for the kernels."""

import contextlib
import ctypes
import math
import mmap
import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ggufio.types import round_up
from ternary.kernels.records import CACHE_LINE

_HUGE_PAGE = 2 << 20
_MAP_FROM = 1 << 18


def zeros(shape: int | tuple[int, ...], dtype: DTypeLike = np.uint8) -> np.ndarray:
    """Zeros that take no memory until touched."""
    size = (shape if isinstance(shape, int) else math.prod(shape)) * np.dtype(dtype).itemsize
    alignment = _HUGE_PAGE if size >= 2 * _HUGE_PAGE else CACHE_LINE
    raw = _fresh_pages(size + alignment) if size >= _MAP_FROM else np.zeros(size + alignment, np.uint8)
    start = -address(raw) % alignment
    return raw[start : start + size].view(dtype).reshape(shape)


def _fresh_pages(size: int) -> np.ndarray:
    """From the system, which gets them back. The C allocator would clear and keep pages that it has used before."""
    if sys.platform == "win32":  # whose allocator does go to the system for large blocks
        return np.zeros(size, np.uint8)
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError, OverflowError:
        raise MemoryError(f"cannot allocate {size / 1e6:,.0f} MB") from None
    if size >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel without huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def rows(count: int, width: int) -> np.ndarray:
    """Float rows whose zero padding lets kernels work in whole blocks, and keeps rows in different cache sets."""
    return zeros((count, round_up(width, 256) + 16), np.float32)[:, :width]


def address(array: np.ndarray) -> int:
    return array.ctypes.data


def addresses(array: np.ndarray) -> range:
    """Of each of its rows."""
    return range(start := address(array), start + len(array) * array.strides[0], array.strides[0])


def structures(records: np.ndarray) -> list[Any]:
    """The records, with fields as attributes. That is several times faster than NumPy between passes."""
    fields, end = list[tuple[str, Any]](), 0
    for name, (scalar, offset, *_) in (records.dtype.fields or {}).items():
        fields += [("", ctypes.c_char * (offset - end)), (name, np.ctypeslib.as_ctypes_type(scalar))]
        end = offset + scalar.itemsize
    kind: Any = type("Record", (ctypes.Structure,), {"_fields_": fields})
    assert all(getattr(kind, name).offset == place[1] for name, place in (records.dtype.fields or {}).items())
    return [kind.from_buffer(records.view(np.uint8), index * records.itemsize) for index in range(len(records))]
