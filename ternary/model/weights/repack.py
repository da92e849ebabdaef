"""From a file's codes and scales to the most compact kernel layout that holds them unchanged."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

import numpy as np

from ggufio import Codes, TensorType
from ggufio.types import round_up
from ternary.kernels.density import Density
from ternary.kernels.isa import Isa
from ternary.kernels.layout import FINE_INPUT, TERNARY_BLOCK, Layout, PackedMatrix, word_layout
from ternary.kernels.lines import LineLayout, Skips
from ternary.model.tensors import StoredMatrix
from ternary.model.weights.image import Image

_PIECE_WEIGHTS = 1 << 20


@dataclass(frozen=True)
class Packing:
    """What decides a matrix's layout, beside its own weights."""

    isa: Isa
    bitnet: bool  # the model was trained with one activation scale for a token
    density: Density

    def ternary(self, skips: Skips | None = None) -> Layout | LineLayout:
        """For trits with one scale a row."""
        tiled = Layout(self.isa, 3, 1, 0, dense=self.density.row_scales)
        return LineLayout(self.isa, tiled.base3, by_column=skips == "columns") if skips else tiled


def layouts(matrix: StoredMatrix, packing: Packing) -> Iterator[Layout | LineLayout]:
    """Layouts that might hold the matrix, best first. The last one always does."""
    kind, isa, bitnet = matrix.tensor.type, packing.isa, packing.bitnet
    if not kind.group:
        is_ternary = (kind.levels, kind.zero) == (3, 1)
        yield packing.ternary(matrix.skips) if is_ternary else Layout(isa, kind.levels, kind.zero, 0)
        return
    if kind.name == "STQ1_0":
        dense = packing.density.one_zero_in_four
        yield Layout(isa, 3, 1, kind.group, half_scales=True, dense=dense, one_zero_in_four=True)
        return
    # Outliers crush their neighbours under a shared scale, unless training or a rotation has dealt with them.
    # The TQ types keep llama.cpp's one scale for 256, as all types keep its answers.
    fine = not bitnet and not matrix.rotation and FINE_INPUT < kind.group < TERNARY_BLOCK
    dense = packing.density.group_scales
    if _is_binary(kind) or (kind.levels <= 4 and kind.zero == 1 and not kind.has_mins):
        # Whole-row scales go with whole-token activation scales, which only BitNet's training makes safe.
        if bitnet and not _is_binary(kind):
            yield packing.ternary(matrix.skips)
        for group in dict.fromkeys([max(kind.group, 128), kind.group]):  # Q2_0's scales may come in equal pairs
            if matrix.shape[1] % TERNARY_BLOCK == 0:
                yield Layout(isa, 3, 1, group, True, fine_input=fine, binary=_is_binary(kind), dense=dense)
            elif matrix.shape[1] % group == 0 and not _is_binary(kind):  # with four levels, a block is one group
                yield Layout(isa, 4, 1, group, half_scales=True, fine_input=fine)
    for half_scales in (True, False):
        yield Layout(isa, kind.levels, kind.zero, min(kind.group, 128), half_scales, kind.has_mins, fine)


def _is_binary(kind: TensorType) -> bool:
    return kind.name == "Q1_0"


def likely_layouts(matrix: StoredMatrix, packing: Packing) -> Iterator[Layout | LineLayout]:
    """Those that hold the first row, where a misfit nearly always shows."""
    for layout in layouts(matrix, packing):
        if not matrix.tensor.type.group or _fitted_codes(matrix, layout, 0, 1):
            yield layout


def room_needed(layout: Layout | LineLayout, rows: int, columns: int) -> int:
    return _scale_bytes(rows) + layout.size(rows, columns)


def add_stored(image: Image, matrix: StoredMatrix, packing: Packing, executor: Executor) -> None:
    def pack(packed: PackedMatrix, start: int, stop: int) -> bool:
        if codes := _fitted_codes(matrix, packed.layout, start, stop):
            packed.fill(start, codes)
        return codes is not None

    # A TL tile is decoded whole, so pieces should not cut one.
    file_rows = matrix.tensor.tiles.rows if matrix.tensor.tiles else 1
    for layout in likely_layouts(matrix, packing):
        packed = add_matrix(image, matrix.name, layout, matrix.shape)
        if all(in_pieces(partial(pack, packed), matrix.shape, math.lcm(file_rows, layout.row_multiple), executor)):
            return
    raise AssertionError(f"no layout holds {matrix.tensor}")


def add_matrix(image: Image, name: str, layout: Layout | LineLayout, shape: tuple[int, ...]) -> PackedMatrix:
    """Room for one, which is yet to be filled."""
    fields = {field.name: getattr(layout, field.name) for field in dataclasses.fields(layout) if field.name != "isa"}
    room = image.add(name, room_needed(layout, *shape), layout=fields, shape=shape)
    room[: _scale_bytes(shape[0])] = 0
    return stored_matrix(image, name, layout.isa)


def in_pieces[T](work: Callable[[int, int], T], shape: tuple[int, ...], multiple: int, executor: Executor) -> list[T]:
    """Call `work` on ranges of a matrix's rows that start at a multiple, and are small enough for the caches."""
    rows, columns = shape
    step = round_up(_PIECE_WEIGHTS // columns, multiple)
    return list(executor.map(lambda start: work(start, min(start + step, rows)), range(0, rows, step)))


def stored_matrix(image: Image, name: str, isa: Isa) -> PackedMatrix:
    fields, data = image.entries[name]["layout"], image[name]
    rows, columns = image.entries[name]["shape"]
    layout, split = (LineLayout if "by_column" in fields else Layout)(isa, **fields), _scale_bytes(rows)
    return PackedMatrix(layout, rows, columns, data[split:], data[:split].view(np.float32))


def _scale_bytes(rows: int) -> int:
    return 4 * round_up(rows, 64)


def _fitted_codes(matrix: StoredMatrix, layout: Layout | LineLayout, start: int, stop: int) -> Codes | None:
    kind = matrix.tensor.type
    codes, scales, mins = matrix.codes(start, stop)
    layout = word_layout(layout.isa) if isinstance(layout, LineLayout) else layout
    if layout.binary:  # the file's codes 0 and 1 stand for the minimum and its negative
        codes, scales, mins = codes + codes, scales / 2, None
    if layout.levels < kind.levels and codes.max() >= layout.levels:
        return None
    if kind.group and (layout.group or matrix.shape[1]) > kind.group:
        joined = _joined_scales(codes, scales, (layout.group or matrix.shape[1]) // kind.group, kind.zero)
        if joined is None:
            return None
        scales = joined
    elif layout.group and layout.group < kind.group:
        scales = scales.repeat(kind.group // layout.group, axis=1)
    with np.errstate(over="ignore"):
        if layout.half_scales and any(x is not None and (x.astype(np.float16) != x).any() for x in (scales, mins)):
            return None
    return Codes(codes, scales, mins)


def _joined_scales(codes: np.ndarray, scales: np.ndarray, count: int, zero: int) -> np.ndarray | None:
    """One scale for each `count` groups, if they agree. Quantizers give a group of zeros the scale zero."""
    runs = scales.reshape(len(scales), -1, count)
    if (runs == runs[..., :1]).all():
        return runs[..., 0]
    common = np.take_along_axis(runs, np.abs(runs).argmax(axis=2, keepdims=True), axis=2)
    if not ((runs == common) | (runs == 0)).all():
        return None
    codes.reshape(*scales.shape, -1)[scales == 0] = zero
    return common[..., 0]
