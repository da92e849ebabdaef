"""The steps that round activations to int8 and multiply them by a packed matrix, for a few tokens and for many."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ggufio import Codes
from ggufio.types import round_up
from ternary.kernels import memory, records
from ternary.kernels.arguments import Norm, Product, norm_arguments, product_arguments, row_arguments, signs_for
from ternary.kernels.layout import TERNARY_BLOCK, Layout, PackedMatrix, Rotation, word_layout
from ternary.kernels.lines import LineLayout
from ternary.kernels.program import Call, IsMany, Program
from ternary.kernels.records import Combine
from ternary.kernels.slabs import block_count, list_offset, slab_bytes, slab_count
from ternary.kernels.tuning import Crossover

_SHARING_THREADS, _MOST_SHARED_BYTES = 8, 32 << 20
_TRIAL_SHAPE = 1280, 2560
_OPEN_GATES, _NONZERO_INPUTS = 0.5, 0.3


class InputForm(NamedTuple):
    """Matrices with the same form share their rounded input."""

    group: int
    zero: float
    rotation: Rotation | None


def input_form(matrix: PackedMatrix) -> InputForm:
    return InputForm(matrix.layout.segment, matrix.layout.stored_zero, matrix.rotation)


def segments_offset(columns: int) -> int:
    return round_up(columns, TERNARY_BLOCK) + 64


def quantize(program: Program, x: np.ndarray, norm: Norm | None, form: InputForm) -> np.ndarray:
    """A row of the result is a token's bytes, then a `records.SEGMENT` for each group of them."""
    columns, (group, zero, rotation) = x.shape[1], form
    if (key := (x.shape, group)) not in program.scratch:
        size = segments_offset(columns) + (-(-columns // group) if group else 1) * records.SEGMENT.itemsize
        assert size <= records.PRIVATE_BYTES
        rows = round_up(len(x), records.TOKEN_PADDING) + 1  # a line's padding may reach into the next row
        program.scratch[key] = memory.zeros((rows, round_up(size, 128) + 64))
    out = program.scratch[key]
    program.add(
        Call("quantize", {"group": group, "rotation_block": rotation.block if rotation else 0}),
        [out],
        **row_arguments(program, x, out),
        **norm_arguments(x, norm),
        signs=rotation and signs_for(x, rotation),
        segments=segments_offset(columns),
        twice_zero=int(2 * zero),
    )
    return out


def multiply_bytes(program: Program, rounded: np.ndarray, product: Product, previous: Product | None) -> None:
    """`previous` is the product of the last step, if that had the same input."""
    matrix = product.matrix
    assert isinstance(matrix, PackedMatrix)
    if not isinstance(layout := matrix.layout, LineLayout):
        multiply_tiles(program, rounded, matrix, product)
        return
    is_many, arguments = _crossover(layout), _packed_arguments(program, rounded, matrix, product)
    if layout.by_column:
        call, own = Call("sparse_columns", {"layout": layout}, None, is_many), _partial_sums(program, matrix)
    else:
        assert product.combine == Combine.RELU2_GATE
        gate = previous.matrix if previous and previous.out is product.out else None
        item_tiles = gate.layout.item_tiles if isinstance(gate, PackedMatrix) and isinstance(gate.layout, Layout) else 0
        call, own = Call("sparse_rows", {"layout": layout}, None, is_many, item_tiles > 0), {"item_tiles": item_tiles}
    program.add(call, [product.out, *(x for x in own.values() if isinstance(x, np.ndarray))], **arguments, **own)
    if _takes_slabs(layout):
        _multiply_slabs(program, rounded, matrix, product, is_many)
        return
    # Many tokens share too few zeros, so they get the whole matrix.
    tiled = word_layout(layout.isa)
    copy = _scratch(program, (layout, matrix.rows, matrix.columns), tiled.size(matrix.rows, matrix.columns))
    shape = {"rows": matrix.rows, "columns": matrix.columns}
    program.add(Call(None, {"layout": layout}, "retile", is_many), [copy], weights=matrix.data, out=copy, **shape)
    indices = _shared_indices(program, replace(matrix, layout=tiled, data=copy), is_many)
    call = Call(None, {"layout": tiled}, tiled.prompt_kernel, is_many)
    program.add(call, [product.out], **arguments | {"weights": copy}, picks=None, indices=indices)


def _takes_slabs(layout: LineLayout) -> bool:
    """For many tokens. Without such a dot product, skipping columns is no faster than tables on all of them."""
    return layout.by_column and layout.isa.unsigned_dot


def _multiply_slabs(
    program: Program, rounded: np.ndarray, matrix: PackedMatrix, product: Product, is_many: IsMany
) -> None:
    layout, rows, columns = matrix.layout, matrix.rows, matrix.columns
    copy = _scratch(program, (layout, rows, columns), slab_count(layout.isa, rows) * slab_bytes(layout.isa, columns))
    lists = _scratch(program, ("lists", columns), list_offset(program.capacity, block_count(columns), 0))
    call = Call(None, {"layout": layout}, "cut_slabs", is_many)
    program.add(call, [copy], weights=matrix.data, rows=rows, columns=columns, out=copy)
    call = Call(None, {}, "list_columns", is_many)
    program.add(call, [lists], input=rounded, input_stride=rounded.strides[0], columns=columns, lists=lists)
    arguments = _packed_arguments(program, rounded, matrix, product) | {"weights": copy}
    program.add(Call(None, {}, "slab_sums", is_many), [product.out], **arguments, lists=lists)


def multiply_tiles(
    program: Program, rounded: np.ndarray, matrix: PackedMatrix, product: Product, picks: np.ndarray | None = None
) -> None:
    layout = matrix.layout
    assert isinstance(layout, Layout)
    assert not layout.group or matrix.columns % layout.block == 0  # padding would have no activation scales
    is_many: IsMany | None = _crossover(layout) if layout.prompt_kernel else None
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


def _crossover(layout: Layout | LineLayout) -> Crossover:
    if isinstance(layout, Layout):
        return Crossover(layout.isa, layout, _record_trial, layout.token_tile, overtakes=True)
    token_tile = 1 if _takes_slabs(layout) else word_layout(layout.isa).token_tile
    return Crossover(layout.isa, layout, _record_trial, token_tile, overtakes=layout.by_column)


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
    multiply_bytes(program, quantize(program, x, None, input_form(matrix)), Product(matrix, out, combine), None)


def _packed_arguments(program: Program, rounded: np.ndarray, matrix: PackedMatrix, product: Product) -> dict[str, Any]:
    assert matrix.nbytes >= matrix.layout.size(matrix.rows, matrix.columns)
    own = {"weights": matrix.data, "row_scales": matrix.row_scales, "segments": segments_offset(matrix.columns)}
    return product_arguments(program, rounded, product) | own


def _scratch(program: Program, purpose: Hashable, size: int) -> np.ndarray:
    if purpose not in program.scratch:
        program.scratch[purpose] = memory.zeros(size)
    return program.scratch[purpose]
