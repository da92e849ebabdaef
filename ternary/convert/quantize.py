"""Which type each tensor is written in, and its bytes in that type."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import gguf
import numpy as np

from ggufio import TYPES, Codes, TensorType
from ggufio.encode import encode, i2s_body, scale_tail
from ggufio.tensor import I2S_RUNS
from ternary.convert.model import SourceTensor, row_ranges
from ternary.convert.tensor_names import part_of
from ternary.errors import TernaryError

_FLOAT16_MAX = float(np.finfo(np.float16).max)
_RUN = I2S_RUNS["x86"]
# Bonsai's types, which it uses for the embedding and the head too.
_BONSAI_TYPES = ("PQ2_0", "PTQ1_0", "Q2_0", "Q2_0_G128", "Q1_0")
# A delta layer's gates are tiny, and their errors add up along the text.
_GATES = ("ssm_alpha", "ssm_beta", "ssm_beta_alpha")


class Target(NamedTuple):
    layers: str  # the type of the layers' matrices
    vocabulary: str  # of an embedding or head that holds floats
    file_type: int


TARGETS = {
    "i2_s": Target("I2_S", "F16", 40),
    "tq1_0": Target("TQ1_0", "F16", 36),
    "tq2_0": Target("TQ2_0", "F16", 37),
    "pq2_0": Target("PQ2_0", "F16", 141),
    "ptq1_0": Target("PTQ1_0", "F16", 143),
    "q2_0": Target("Q2_0", "F16", 41),
    "q1_0": Target("Q1_0", "F16", 40),
    "q8_0": Target("Q8_0", "Q8_0", 7),
    "q4_0": Target("Q4_0", "Q8_0", 2),
    "f16": Target("F16", "F16", 1),
}


def choose_type(weights: SourceTensor, target: Target) -> TensorType:
    part, source = part_of(weights.name), weights.stored.type if weights.stored else None
    if len(weights.shape) == 1 or part == "ssm_conv1d":
        return TYPES["F32"]
    kind = TYPES[target.layers]
    if weights.name.startswith("blk.") and part not in _GATES and not weights.is_draft:
        return _checked(weights, kind)

    is_bonsai = kind.name in _BONSAI_TYPES
    if source and source.group and kind.name != "F16":  # in another type it would only grow, or lose precision
        return _checked(weights, kind) if is_bonsai and source.name in _BONSAI_TYPES else source
    if part in _GATES:
        return source if source and not source.levels else TYPES["F32"]
    if is_bonsai and kind.nbytes(*weights.shape) and _is_exact(weights, kind):
        return kind
    if is_bonsai and source and not source.levels:
        return source
    return _checked(weights, TYPES[target.vocabulary])


def _checked(weights: SourceTensor, kind: TensorType) -> TensorType:
    rows, columns = weights.shape
    if kind.name == "I2_S" and rows * columns % _RUN:
        raise TernaryError(f"{weights.name} is {rows} x {columns}, but i2_s needs a multiple of {_RUN} weights")
    if kind.nbytes(rows, columns):
        return kind
    if _is_low_bit(kind):
        other = "i2_s" if columns % TYPES["Q2_0"].block else "q2_0"
        needs = f"{kind.name.lower()} needs a multiple of {kind.block}"
        raise TernaryError(f"{weights.name} has {columns} columns, but {needs}: use {other}")
    return TYPES["F16"]


def _is_low_bit(kind: TensorType) -> bool:
    """Nothing is ever rounded to such a type."""
    return 0 < kind.levels <= 4


def _is_exact(weights: SourceTensor, kind: TensorType) -> bool:
    return all(_exact_codes(values, kind) for _, _, values in _finite_rows(weights, weights.rows_together))


def stored_pieces(weights: SourceTensor, kind: TensorType) -> Iterator[np.ndarray]:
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


def _finite_rows(weights: SourceTensor, multiple: int) -> Iterator[tuple[int, int, np.ndarray]]:
    for start, stop in row_ranges(weights.shape, multiple):
        values = weights.read(start, stop)
        if not np.isfinite(values).all():
            raise TernaryError(f"{weights.name} holds weights that are not finite")
        yield start, stop, values


def _encode(name: str, values: np.ndarray, kind: TensorType) -> np.ndarray:
    if max(values.max(), -values.min()) > _FLOAT16_MAX:
        raise TernaryError(f"{name} holds weights beyond the range of float16, which {kind.name} relies on")
    if kind.name == "F16":
        return values.astype("<f2")
    # Ternary weights are stored as they are in any type; Q4_0's usual rounding would shrink one sign by an eighth.
    if codes := _exact_codes(values, kind):
        return encode(codes, kind.name)
    if _is_low_bit(kind):
        raise _not_exact(name, values, kind)
    return gguf.quantize(values, gguf.GGMLQuantizationType(kind.id))


def _exact_codes(values: np.ndarray, kind: TensorType) -> Codes | None:
    """The codes and scales that give these very weights, if the type has any."""
    # Equal scales in pairs let Q2_0 run as fast as its twins, so a group of zeros takes its neighbour's.
    sizes = [128, 64] if kind.name == "Q2_0" and values.shape[1] % 128 == 0 else [kind.group]
    for size in sizes:
        groups = values.reshape(len(values), -1, size)
        if _group_codes(groups[:1, :1], kind) and (codes := _group_codes(groups, kind)):  # floats fail at once
            return codes
    return None


def _group_codes(groups: np.ndarray, kind: TensorType) -> Codes | None:
    magnitudes = np.abs(groups)
    scales, rows = magnitudes.max(axis=2), len(groups)
    if kind.name == "Q1_0":
        is_binary = (magnitudes == scales[..., None]).all()
        return Codes((groups > 0).view(np.uint8).reshape(rows, -1), 2 * scales, -scales) if is_binary else None
    if _is_ternary(magnitudes, scales[..., None]):
        return Codes(_trit_codes(groups.reshape(rows, -1), kind.zero), scales)
    if kind.levels <= 3:
        return None
    # Two bits can also say twice the scale, which may be negative.
    extremes = np.take_along_axis(groups, magnitudes.argmax(axis=2)[..., None], axis=2)
    is_ternary = ((magnitudes == scales[..., None]) | (magnitudes == 0)).all(axis=2, keepdims=True)
    steps = np.where(is_ternary, scales[..., None], extremes / 2)
    levels = np.rint(groups / np.where(steps == 0, 1, steps)).clip(-1, 2)
    if not np.array_equal(levels * steps, groups):
        return None
    return Codes((levels + kind.zero).astype(np.uint8).reshape(rows, -1), steps[..., 0])


def _i2s_pieces(weights: SourceTensor) -> Iterator[np.ndarray]:
    whole_runs = _RUN // math.gcd(_RUN, weights.shape[1])
    scale = 0.0
    for _, _, values in _finite_rows(weights, math.lcm(weights.rows_together, whole_runs)):
        magnitudes = np.abs(values)
        scale = scale or float(magnitudes.max())
        if not _is_ternary(magnitudes, scale):
            raise _not_exact(weights.name, values, TYPES["I2_S"])
        yield i2s_body(_trit_codes(values, 1))
    yield scale_tail(scale)


def _is_ternary(magnitudes: np.ndarray, scales: np.ndarray | float) -> bool:
    return bool(((magnitudes == scales) | (magnitudes == 0)).all())


def _trit_codes(values: np.ndarray, zero: int) -> np.ndarray:
    return (values > 0).view(np.uint8) + zero - (values < 0).view(np.uint8)


def _not_exact(name: str, values: np.ndarray, kind: TensorType) -> TernaryError:
    finest = TYPES["Q2_0"]
    fits_finest = finest.nbytes(*values.shape) and _exact_codes(values, finest)
    return TernaryError(
        f"{name} is not {'binary' if kind.levels == 2 else 'ternary'} with one scale for "
        f"{f'each {kind.group} weights' if kind.group else 'the whole matrix'}, and rounding it would ruin the model: "
        f"use {'q2_0' if fits_finest else 'q8_0, q4_0 or f16'}"
    )
