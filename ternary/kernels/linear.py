"""A linear layer's steps: its input normalized, rotated and rounded as each matrix needs, then the products."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from ternary.kernels import memory
from ternary.kernels.arguments import (
    Norm,
    Product,
    check_rows,
    norm_arguments,
    product_arguments,
    row_arguments,
    signs_for,
)
from ternary.kernels.layout import DenseMatrix, Matrix, PackedMatrix, Rotation
from ternary.kernels.packed import input_form, multiply_bytes, multiply_tiles, quantize, segments_offset
from ternary.kernels.pool import system_function
from ternary.kernels.program import Call, Program


def normalize(program: Program, x: np.ndarray, norm: Norm, out: np.ndarray, adds: bool = False) -> None:
    check_rows(program, out, x.shape[1])
    program.add(Call("normalize", {"adds": adds}), [out], **row_arguments(program, x, out), **norm_arguments(x, norm))


def rotate(program: Program, x: np.ndarray, rotation: Rotation, out: np.ndarray, inverse: bool = False) -> None:
    check_rows(program, out, len(rotation.signs))
    call = Call("hadamard", {"block": rotation.block, "inverse": inverse})
    program.add(call, [out], **row_arguments(program, x, out), signs=signs_for(x, rotation))


def linear(program: Program, x: np.ndarray, products: Sequence[Product], norm: Norm | None = None) -> None:
    """Multiply the (normalized) rows of x by each matrix. Neighbours that can share their input do."""
    floats, form = x, None
    if norm and any(isinstance(product.matrix, DenseMatrix) for product in products):
        floats = scratch_rows(program, x, "normalized")
        normalize(program, x, norm, floats)
    rotated: dict[Rotation | None, np.ndarray] = {None: floats}
    for previous, product in zip([None, *products], products, strict=False):
        matrix = product.matrix
        # Each thread rounds a lone token for itself, so no barrier keeps x from changing under it.
        assert not np.may_share_memory(x, product.out) and x.shape[1] == matrix.columns
        if isinstance(matrix, PackedMatrix):
            if form != (form := input_form(matrix)):
                rounded, previous = quantize(program, x, norm, form), None
            multiply_bytes(program, rounded, product, previous)
            continue
        if matrix.rotation and matrix.rotation not in rotated:
            rotated[matrix.rotation] = scratch_rows(program, x, matrix.rotation)
            rotate(program, floats, matrix.rotation, rotated[matrix.rotation])
        _multiply_floats(program, rotated[matrix.rotation], matrix, product)


def linear_on_picks(program: Program, x: np.ndarray, matrix: Matrix, picks: np.ndarray, out: np.ndarray) -> None:
    """Multiply one token by the rows of a float matrix, or the tiles of a grouped one, that `picks` lists.

    The last step's `rows` must be set to the number of outputs before it runs.
    """
    assert matrix.rotation is None
    if isinstance(matrix, DenseMatrix):
        _multiply_floats(program, x, matrix, Product(matrix, out), picks)
    else:
        assert matrix.layout.group  # so that its row scales are all the same
        multiply_tiles(program, quantize(program, x, None, input_form(matrix)), matrix, Product(matrix, out), picks)


def quantize_for(program: Program, x: np.ndarray, matrix: PackedMatrix) -> dict[str, int]:
    """Round a lone token for a kernel that is not recorded here. Returns the arguments which that needs."""
    assert program.capacity == 1 and x.shape[1] == matrix.columns
    quantize(program, x, None, input_form(matrix))
    return {"rows": matrix.rows, "columns": matrix.columns, "segments": segments_offset(matrix.columns)}


def scaled(matrix: Matrix, factor: float) -> Matrix:
    """The same weights, with every product multiplied by a factor."""
    if factor == 1:
        return matrix
    if isinstance(matrix, DenseMatrix):
        return replace(matrix, scale=matrix.scale * factor)
    return replace(matrix, row_scales=matrix.row_scales * np.float32(factor))


def scratch_rows(program: Program, x: np.ndarray, purpose: Hashable) -> np.ndarray:
    if (key := (x.shape, purpose)) not in program.scratch:
        program.scratch[key] = memory.rows(*x.shape)
    return program.scratch[key]


def _multiply_floats(
    program: Program, x: np.ndarray, matrix: DenseMatrix, product: Product, picks: np.ndarray | None = None
) -> None:
    check_rows(program, x, matrix.columns)
    program.add(
        Call("dense", {"format": matrix.kind, "tail": matrix.columns % program.pool.isa.lanes}),
        [product.out],
        **product_arguments(program, x, product),
        weights=matrix.mapping or matrix.data,
        scale=matrix.scale,
        picks=picks,
        read=system_function("pread") if picks is not None and matrix.file >= 0 else None,
        file=matrix.file,
        file_offset=matrix.file_offset,
    )
