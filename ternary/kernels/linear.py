"""A linear layer's steps: its input normalized, rotated and rounded to int8 as each matrix needs, then the products.

Buffers come from `memory.rows`, with a row for each of the program's tokens.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ggufio.types import round_up
from ternary.kernels import memory, records
from ternary.kernels.layout import TERNARY_BLOCK, DenseMatrix, Matrix, PackedMatrix, Rotation
from ternary.kernels.pool import system_function
from ternary.kernels.program import Call, Program
from ternary.kernels.records import Combine


class Product(NamedTuple):
    matrix: Matrix
    out: np.ndarray
    combine: Combine = Combine.STORE


class Norm(NamedTuple):
    weight: np.ndarray  # from memory.rows
    epsilon: float


class _InputForm(NamedTuple):
    """Matrices with the same form share their rounded input."""

    group: int
    zero: int
    rotation: Rotation | None


def normalize(program: Program, x: np.ndarray, norm: Norm, out: np.ndarray, adds: bool = False) -> None:
    _check_rows(program, out, x.shape[1])
    program.add(Call("normalize", {"adds": adds}), [out], **_row_arguments(program, x, out), **_norm_arguments(x, norm))


def rotate(program: Program, x: np.ndarray, rotation: Rotation, out: np.ndarray, inverse: bool = False) -> None:
    _check_rows(program, out, len(rotation.signs))
    call = Call("hadamard", {"block": rotation.block, "inverse": inverse})
    program.add(call, [out], **_row_arguments(program, x, out), signs=_signs(x, rotation))


def linear(program: Program, x: np.ndarray, products: Sequence[Product], norm: Norm | None = None) -> None:
    """Multiply the (normalized) rows of x by each matrix. Neighbours that can share their input do."""
    floats, form = x, None
    if norm and any(isinstance(product.matrix, DenseMatrix) for product in products):
        floats = scratch_rows(program, x, "normalized")
        normalize(program, x, norm, floats)
    rotated: dict[Rotation | None, np.ndarray] = {None: floats}
    for product in products:
        matrix = product.matrix
        # Each thread rounds a lone token for itself, so no barrier keeps x from changing under it.
        assert not np.may_share_memory(x, product.out) and x.shape[1] == matrix.columns
        if isinstance(matrix, PackedMatrix):
            if form != (form := _input_form(matrix)):
                rounded = _quantize(program, x, norm, form)
            _multiply_bytes(program, rounded, matrix, product)
            continue
        if matrix.rotation and matrix.rotation not in rotated:
            rotated[matrix.rotation] = scratch_rows(program, x, matrix.rotation)
            rotate(program, floats, matrix.rotation, rotated[matrix.rotation])
        _multiply_floats(program, rotated[matrix.rotation], matrix, product)


def linear_on_picks(program: Program, x: np.ndarray, matrix: Matrix, picks: np.ndarray, out: np.ndarray) -> np.void:
    """Multiply one token by the rows of a float matrix, or the tiles of a grouped one, that `picks` lists.

    This ends the program. Before each run, set `rows` in the returned arguments to the number of outputs.
    """
    assert matrix.rotation is None
    if isinstance(matrix, DenseMatrix):
        _multiply_floats(program, x, matrix, Product(matrix, out), picks)
    else:
        assert matrix.layout.group  # so that its row scales are all the same
        _multiply_bytes(program, _quantize(program, x, None, _input_form(matrix)), matrix, Product(matrix, out), picks)
    return program.last_arguments()


def scaled(matrix: Matrix, factor: float) -> Matrix:
    """The same weights, with every product multiplied by a factor."""
    if factor == 1:
        return matrix
    if isinstance(matrix, DenseMatrix):
        return replace(matrix, scale=matrix.scale * factor)
    return replace(matrix, row_scales=matrix.row_scales * np.float32(factor))


def _input_form(matrix: PackedMatrix) -> _InputForm:
    return _InputForm(matrix.layout.segment, matrix.layout.stored_zero, matrix.rotation)


def scratch_rows(program: Program, x: np.ndarray, purpose: Hashable) -> np.ndarray:
    if (key := (x.shape, purpose)) not in program.scratch:
        program.scratch[key] = memory.rows(*x.shape)
    return program.scratch[key]


def _quantize(program: Program, x: np.ndarray, norm: Norm | None, form: _InputForm) -> np.ndarray:
    """A row of the result is a token's bytes, then a `records.SEGMENT` for each group of them."""
    columns, (group, zero, rotation) = x.shape[1], form
    if (key := (x.shape, group)) not in program.scratch:
        size = _segments_offset(columns) + (-(-columns // group) if group else 1) * records.SEGMENT.itemsize
        assert size <= records.PRIVATE_BYTES
        program.scratch[key] = memory.zeros((round_up(len(x), records.TOKEN_PADDING), round_up(size, 128) + 64))
    out = program.scratch[key]
    program.add(
        Call("quantize", {"group": group, "rotation_block": rotation.block if rotation else 0}),
        [out],
        **_row_arguments(program, x, out),
        **_norm_arguments(x, norm),
        signs=rotation and _signs(x, rotation),
        segments=_segments_offset(columns),
        zero=zero,
    )
    return out


def _multiply_bytes(
    program: Program, rounded: np.ndarray, matrix: PackedMatrix, product: Product, picks: np.ndarray | None = None
) -> None:
    layout = matrix.layout
    assert not layout.group or matrix.columns % layout.block == 0  # padding would have no activation scales
    assert matrix.nbytes >= layout.size(matrix.rows, matrix.columns)
    program.add(
        Call(layout.kernel, {"layout": layout}, layout.table_kernel),
        [product.out],
        **_product_arguments(program, rounded, product),
        weights=matrix.data,
        row_scales=matrix.row_scales,
        segments=_segments_offset(matrix.columns),
        picks=picks,
    )


def _multiply_floats(
    program: Program, x: np.ndarray, matrix: DenseMatrix, product: Product, picks: np.ndarray | None = None
) -> None:
    _check_rows(program, x, matrix.columns)
    program.add(
        Call("dense", {"format": matrix.kind, "tail": matrix.columns % program.pool.isa.lanes}),
        [product.out],
        **_product_arguments(program, x, product),
        weights=matrix.mapping or matrix.data,
        scale=matrix.scale,
        picks=picks,
        read=system_function("pread") if picks is not None and matrix.file >= 0 else None,
        file=matrix.file,
        file_offset=matrix.file_offset,
    )


def _segments_offset(columns: int) -> int:
    return round_up(columns, TERNARY_BLOCK) + 64


def _check_rows(program: Program, buffer: np.ndarray, width: int) -> None:
    """Kernels check no bounds, and work in whole blocks."""
    padded = buffer.strides[0] >= 4 * round_up(width, TERNARY_BLOCK)
    tokens = 1 if program.capacity == 1 else round_up(program.capacity, records.TOKEN_TILE)
    if not (buffer.dtype == np.float32 and padded and buffer.shape[1] == width and len(buffer) >= tokens):
        raise ValueError(f"a buffer of {buffer.shape} is not from memory.rows({tokens}, {width})")


def _product_arguments(program: Program, source: np.ndarray, product: Product) -> dict[str, Any]:
    matrix, out, combine = product
    _check_rows(program, out, matrix.rows)
    return {
        "input": source,
        "input_stride": source.strides[0],
        "out": out,
        "out_stride": out.strides[0],
        "combine": int(combine),
        "rows": matrix.rows,
        "columns": matrix.columns,
    }


def _row_arguments(program: Program, x: np.ndarray, out: np.ndarray) -> dict[str, Any]:
    _check_rows(program, x, x.shape[1])
    assert x.shape[1] <= records.MAX_WIDTH
    return {"input": x, "input_stride": x.strides[0], "columns": x.shape[1], "out": out, "out_stride": out.strides[0]}


def _norm_arguments(x: np.ndarray, norm: Norm | None) -> dict[str, Any]:
    assert norm is None or len(norm.weight) == x.shape[1]
    return {"norm": norm and norm.weight, "epsilon": norm and norm.epsilon}


def _signs(x: np.ndarray, rotation: Rotation) -> np.ndarray:
    assert len(rotation.signs) == x.shape[1] and x.shape[1] % rotation.block == 0
    return rotation.signs
