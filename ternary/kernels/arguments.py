"""What a linear layer's steps are given, checked. Buffers come from `memory.rows`, with a row for each token."""

from typing import Any, NamedTuple

import numpy as np

from ggufio.types import round_up
from ternary.kernels import records
from ternary.kernels.layout import TERNARY_BLOCK, Matrix, Rotation
from ternary.kernels.program import Program
from ternary.kernels.records import Combine


class Product(NamedTuple):
    matrix: Matrix
    out: np.ndarray
    combine: Combine = Combine.STORE


class Norm(NamedTuple):
    weight: np.ndarray  # from memory.rows
    epsilon: float


def check_rows(program: Program, buffer: np.ndarray, width: int) -> None:
    """Kernels check no bounds, and work in whole blocks."""
    padded = buffer.strides[0] >= 4 * round_up(width, TERNARY_BLOCK)
    tokens = 1 if program.capacity == 1 else round_up(program.capacity, records.TOKEN_TILE)
    if not (buffer.dtype == np.float32 and padded and buffer.shape[1] == width and len(buffer) >= tokens):
        raise ValueError(f"a buffer of {buffer.shape} is not from memory.rows({tokens}, {width})")


def product_arguments(program: Program, source: np.ndarray, product: Product) -> dict[str, Any]:
    matrix, out, combine = product
    check_rows(program, out, matrix.rows)
    return {
        "input": source,
        "input_stride": source.strides[0],
        "out": out,
        "out_stride": out.strides[0],
        "combine": int(combine),
        "rows": matrix.rows,
        "columns": matrix.columns,
    }


def row_arguments(program: Program, x: np.ndarray, out: np.ndarray) -> dict[str, Any]:
    check_rows(program, x, x.shape[1])
    assert x.shape[1] <= records.MAX_WIDTH
    return {"input": x, "input_stride": x.strides[0], "columns": x.shape[1], "out": out, "out_stride": out.strides[0]}


def norm_arguments(x: np.ndarray, norm: Norm | None) -> dict[str, Any]:
    assert norm is None or len(norm.weight) == x.shape[1]
    return {"norm": norm and norm.weight, "epsilon": norm and norm.epsilon}


def signs_for(x: np.ndarray, rotation: Rotation) -> np.ndarray:
    assert len(rotation.signs) == x.shape[1] and x.shape[1] % rotation.block == 0
    return rotation.signs
