"""Which type each tensor is written in, and its bytes in that type."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import gguf
import numpy as np

from ggufio import TYPES, Codes, TensorType
from ggufio.encode import encode, i2s_body, scale_tail
from ggufio.tensor import I2S_RUNS
from ternary.convert.model import Weights, row_ranges
from ternary.errors import TernaryError

_FLOAT16_MAX = float(np.finfo(np.float16).max)
_RUN = I2S_RUNS["x86"]


class Target(NamedTuple):
    layers: str  # the type of the layers' matrices
    vocabulary: str  # of the embedding and the head
    file_type: int


TARGETS = {
    "i2_s": Target("I2_S", "F16", 40),
    "tq1_0": Target("TQ1_0", "F16", 36),
    "tq2_0": Target("TQ2_0", "F16", 37),
    "q8_0": Target("Q8_0", "Q8_0", 7),
    "q4_0": Target("Q4_0", "Q8_0", 2),
    "f16": Target("F16", "F16", 1),
}


def choose_type(weights: Weights, target: Target) -> TensorType:
    if len(weights.shape) == 1:
        return TYPES["F32"]
    in_layer = weights.name.startswith("blk.")
    source = weights.stored.type if weights.stored else None
    if not in_layer and source and source.group and target.layers != "F16":
        return source  # an embedding or head that is quantized already would only grow, or lose precision
    kind = TYPES[target.layers if in_layer else target.vocabulary]
    rows, columns = weights.shape
    if kind.name == "I2_S" and rows * columns % _RUN:
        raise TernaryError(f"{weights.name} is {rows} x {columns}, but i2_s needs a multiple of {_RUN} weights")
    if kind.nbytes(rows, columns):
        return kind
    if kind.name.startswith("TQ"):
        raise TernaryError(
            f"{weights.name} has {columns} columns, but {kind.name.lower()} needs a multiple of {kind.block}: use i2_s"
        )
    return TYPES["F16"]


def stored_pieces(weights: Weights, kind: TensorType) -> Iterator[np.ndarray]:
    if kind.name == "I2_S":
        yield from _i2s_pieces(weights)
        return
    for start, stop, values in _finite_rows(weights, weights.rows_together):
        if weights.stored and weights.stored.type == kind:
            row_bytes = kind.nbytes(1, weights.shape[-1]) or 0
            yield weights.stored.read(start * row_bytes, (stop - start) * row_bytes)
        elif kind.name == "F32":
            yield values
        else:
            yield _encode(weights.name, values, kind)


def _finite_rows(weights: Weights, multiple: int) -> Iterator[tuple[int, int, np.ndarray]]:
    for start, stop in row_ranges(weights.shape, multiple):
        values = weights.read(start, stop)
        if not np.isfinite(values).all():
            raise TernaryError(f"{weights.name} holds weights that are not finite")
        yield start, stop, values


def _encode(name: str, values: np.ndarray, kind: TensorType) -> np.ndarray:
    magnitudes = np.abs(values)
    if magnitudes.max() > _FLOAT16_MAX:
        raise TernaryError(f"{name} holds weights beyond the range of float16, which {kind.name} relies on")
    if kind.name == "F16":
        return values.astype("<f2")
    groups = magnitudes.reshape(len(values), -1, kind.group)
    # Ternary weights are stored as they are in any type; Q4_0's usual rounding would shrink one sign by an eighth.
    if _is_ternary(groups[0, 0], groups[0, 0].max()):
        scales = groups.max(axis=2)
        if _is_ternary(groups, scales[..., None]):
            return encode(Codes(_trit_codes(values, kind.zero), scales), kind.name)
    if kind.name.startswith("TQ"):
        raise _not_ternary(name, f"for each {kind.group} weights")
    return gguf.quantize(values, gguf.GGMLQuantizationType(kind.id))


def _i2s_pieces(weights: Weights) -> Iterator[np.ndarray]:
    whole_runs = _RUN // math.gcd(_RUN, weights.shape[1])
    scale = 0.0
    for _, _, values in _finite_rows(weights, math.lcm(weights.rows_together, whole_runs)):
        magnitudes = np.abs(values)
        scale = scale or float(magnitudes.max())
        if not _is_ternary(magnitudes, scale):
            raise _not_ternary(weights.name, "for the whole matrix (tq2_0 allows one for each 256 weights)")
        yield i2s_body(_trit_codes(values, 1))
    yield scale_tail(scale)


def _is_ternary(magnitudes: np.ndarray, scales: np.ndarray | float) -> bool:
    return bool(((magnitudes == scales) | (magnitudes == 0)).all())


def _trit_codes(values: np.ndarray, zero: int) -> np.ndarray:
    return (values > 0).view(np.uint8) + zero - (values < 0).view(np.uint8)


def _not_ternary(name: str, scales: str) -> TernaryError:
    return TernaryError(
        f"{name} is not ternary with one scale {scales}, and rounding it would ruin the model: use q8_0, q4_0 or f16"
    )
