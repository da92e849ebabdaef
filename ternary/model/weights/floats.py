"""Tensors that kernels read as floats. They are copied: touching a mapped file that has shrunk kills the process."""

import os
from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial

import numpy as np

from ggufio import Tensor
from ternary.kernels import memory
from ternary.kernels.layout import DenseMatrix
from ternary.kernels.records import CACHE_LINE
from ternary.model.tensors import StoredMatrix
from ternary.model.weights.image import Image

_PIECE = 1 << 24


def read_parameter(tensor: Tensor) -> np.ndarray:
    """A vector gets the padding that kernels need."""
    if len(tensor.shape) > 1:
        return tensor.floats()
    vector = memory.rows(1, tensor.shape[0])[0]
    vector[:] = tensor.floats()
    return vector


def read_matrices(matrices: Sequence[StoredMatrix], executor: Executor) -> dict[str, DenseMatrix]:
    """Into one block of memory, which gets huge pages however small each matrix is."""
    block = Image(memory.zeros(sum(stored.nbytes + CACHE_LINE for stored in matrices)))
    found = {}
    for stored in matrices:
        data, starts = block.add(stored.name, stored.nbytes), range(0, stored.nbytes, _PIECE)
        list(executor.map(partial(fill, stored, data), starts, (start + _PIECE for start in starts)))
        found[stored.name] = DenseMatrix(stored.tensor.type.name, stored.shape[0], stored.shape[1], data)
    return found


def leave_in_file(stored: StoredMatrix) -> DenseMatrix:
    """For a matrix of which few rows are needed. While its `file` is set, call `fill` before using all of it."""
    tensor, (rows, columns) = stored.tensor, stored.shape
    if not hasattr(os, "pread"):  # Windows, which lets nobody shrink a mapped file
        return DenseMatrix(tensor.type.name, rows, columns, np.empty(0, np.uint8), mapping=tensor.map())
    return DenseMatrix(tensor.type.name, rows, columns, memory.zeros(tensor.nbytes), tensor.fileno, tensor.offset)


def fill(stored: StoredMatrix, data: np.ndarray, start: int = 0, stop: int | None = None) -> None:
    stored.tensor.read_into(data[start:stop], stored.first * (stored.nbytes // stored.shape[0]) + start)
