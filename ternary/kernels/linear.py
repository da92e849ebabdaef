"""A linear layer's steps: its input normalized, rotated and rounded to int8 as each matrix needs, then the products.

Buffers come from `memory.rows`, with a row for each of the program's tokens.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ggufio import Codes
from ggufio.types import round_up
from ternary.kernels import memory, records
from ternary.kernels.layout import TERNARY_BLOCK, DenseMatrix, Layout, Matrix, PackedMatrix, Rotation, word_layout
from ternary.kernels.lines import LineLayout
from ternary.kernels.pool import system_function
from ternary.kernels.program import Call, IsMany, Program
from ternary.kernels.records import Combine
from ternary.kernels.tuning import Crossover

_SHARING_THREADS, _MOST_SHARED_BYTES = 8, 32 << 20
_TRIAL_SHAPE = 1280, 2560
_OPEN_GATES, _NONZERO_INPUTS = 0.5, 0.3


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
    for previous, product in zip([None, *products], products, strict=False):
        matrix = product.matrix
        # Each thread rounds a lone token for itself, so no barrier keeps x from changing under it.
        assert not np.may_share_memory(x, product.out) and x.shape[1] == matrix.columns
        if isinstance(matrix, PackedMatrix):
            if form != (form := _input_form(matrix)):
                rounded, previous = _quantize(program, x, norm, form), None
            _multiply_bytes(program, rounded, matrix, product, previous)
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
        _multiply_tiles(program, _quantize(program, x, None, _input_form(matrix)), matrix, Product(matrix, out), picks)
    return program.last_arguments()


def quantize_for(program: Program, x: np.ndarray, matrix: PackedMatrix) -> dict[str, int]:
    """Round a lone token for a kernel that is not recorded here. Returns the arguments which that needs."""
    assert program.capacity == 1 and x.shape[1] == matrix.columns
    _quantize(program, x, None, _input_form(matrix))
    return {"rows": matrix.rows, "columns": matrix.columns, "segments": _segments_offset(matrix.columns)}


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


def _scratch(program: Program, purpose: Hashable, size: int) -> np.ndarray:
    if purpose not in program.scratch:
        program.scratch[purpose] = memory.zeros(size)
    return program.scratch[purpose]


def _quantize(program: Program, x: np.ndarray, norm: Norm | None, form: _InputForm) -> np.ndarray:
    """A row of the result is a token's bytes, then a `records.SEGMENT` for each group of them."""
    columns, (group, zero, rotation) = x.shape[1], form
    if (key := (x.shape, group)) not in program.scratch:
        size = _segments_offset(columns) + (-(-columns // group) if group else 1) * records.SEGMENT.itemsize
        assert size <= records.PRIVATE_BYTES
        rows = round_up(len(x), records.TOKEN_PADDING) + 1  # a line's padding may reach into the next row
        program.scratch[key] = memory.zeros((rows, round_up(size, 128) + 64))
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
    program: Program, rounded: np.ndarray, matrix: PackedMatrix, product: Product, previous: Product | None
) -> None:
    """`previous` is the product of the last step, if that had the same input."""
    if not isinstance(layout := matrix.layout, LineLayout):
        _multiply_tiles(program, rounded, matrix, product)
        return
    is_many, arguments = (
        Crossover(layout.isa, layout, _record_trial),
        _packed_arguments(program, rounded, matrix, product),
    )
    if layout.by_column:
        call, own = Call("sparse_columns", {"layout": layout}, None, is_many), _partial_sums(program, matrix)
    else:
        assert product.combine == Combine.RELU2_GATE
        gate = previous.matrix if previous and previous.out is product.out else None
        item_tiles = gate.layout.item_tiles if isinstance(gate, PackedMatrix) and isinstance(gate.layout, Layout) else 0
        call, own = Call("sparse_rows", {"layout": layout}, None, is_many, item_tiles > 0), {"item_tiles": item_tiles}
    program.add(call, [product.out, *(x for x in own.values() if isinstance(x, np.ndarray))], **arguments, **own)
    # Many tokens share too few zeros, so they get the whole matrix.
    tiled = word_layout(layout.isa)
    copy = _scratch(program, (layout, matrix.rows, matrix.columns), tiled.size(matrix.rows, matrix.columns))
    shape = {"rows": matrix.rows, "columns": matrix.columns}
    program.add(Call(None, {"layout": layout}, "retile", is_many), [copy], weights=matrix.data, out=copy, **shape)
    indices = _shared_indices(program, replace(matrix, layout=tiled, data=copy), is_many)
    call = Call(None, {"layout": tiled}, tiled.prompt_kernel, is_many)
    program.add(call, [product.out], **arguments | {"weights": copy}, picks=None, indices=indices)


def _multiply_tiles(
    program: Program, rounded: np.ndarray, matrix: PackedMatrix, product: Product, picks: np.ndarray | None = None
) -> None:
    layout = matrix.layout
    assert isinstance(layout, Layout)
    assert not layout.group or matrix.columns % layout.block == 0  # padding would have no activation scales
    is_many: IsMany | None = Crossover(layout.isa, layout, _record_trial) if layout.prompt_kernel else None
    call = Call(layout.kernel, {"layout": layout}, layout.prompt_kernel, is_many)
    indices = _shared_indices(program, matrix, is_many)
    program.add(
        call, [product.out], **_packed_arguments(program, rounded, matrix, product), picks=picks, indices=indices
    )


def _shared_indices(program: Program, matrix: PackedMatrix, is_many: IsMany | None) -> np.ndarray | None:
    """Record the step that makes them, if there are enough threads for that to pay."""
    layout, shape = matrix.layout, {"rows": matrix.rows, "columns": matrix.columns}
    assert isinstance(layout, Layout)
    size = round_up(matrix.rows, layout.isa.tile) * -(-matrix.columns // layout.block) * layout.index_bytes
    if layout.prompt_kernel != "memory_tables" or program.threads < _SHARING_THREADS or size > _MOST_SHARED_BYTES:
        return None
    indices = _scratch(program, ("indices", size), size + records.CACHE_LINE)
    call = Call(None, {"layout": layout}, "table_indices", is_many)
    program.add(call, [indices], weights=matrix.data, indices=indices, **shape)
    return indices


def _partial_sums(program: Program, matrix: PackedMatrix) -> dict[str, Any]:
    assert isinstance(matrix.layout, LineLayout)
    items = program.capacity + records.PARTS_PER_THREAD * program.threads
    stride = 4 * round_up(matrix.rows, matrix.layout.piece_weights)
    partials = _scratch(program, ("partials", stride), items * stride)
    counters = _scratch(program, "counters", items * records.CACHE_LINE)
    return {"partials": partials, "partials_stride": stride, "counters": counters}


def _record_trial(program: Program, layout: Any) -> None:
    """A product for `tuning` to time. Lines are skipped as often as in trained models."""
    rng, (rows, columns) = np.random.default_rng(0), _TRIAL_SHAPE
    x, out, combine = memory.rows(program.capacity, columns), memory.rows(program.capacity, rows), Combine.STORE
    x[:] = 1
    if isinstance(layout, LineLayout) and layout.by_column:
        x[:] = rng.random(x.shape) < _NONZERO_INPUTS
    elif isinstance(layout, LineLayout):  # positive products keep the open gates open from run to run
        out[:], combine = rng.random(out.shape) < _OPEN_GATES, Combine.RELU2_GATE
    matrix = PackedMatrix(layout, rows, columns, memory.zeros(layout.size(rows, columns)), memory.rows(1, rows)[0])
    scales = np.ones((rows, columns // (layout.group or columns)), np.float32)
    matrix.fill(0, Codes(rng.integers(1, 3, (rows, columns), np.uint8), scales))
    linear(program, x, [Product(matrix, out, combine)])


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


def _packed_arguments(program: Program, rounded: np.ndarray, matrix: PackedMatrix, product: Product) -> dict[str, Any]:
    assert matrix.nbytes >= matrix.layout.size(matrix.rows, matrix.columns)
    own = {"weights": matrix.data, "row_scales": matrix.row_scales, "segments": _segments_offset(matrix.columns)}
    return _product_arguments(program, rounded, product) | own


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
