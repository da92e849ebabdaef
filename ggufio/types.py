"""Tensor types: what their codes mean and how many bytes they take."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

# I2_S, TL1 and TL2 end with their one float32 scale, padded to this many bytes.
SCALE_TAIL = 32


class Codes(NamedTuple):
    """Rows of a quantized tensor: weight = (code - type.zero) * scale + min."""

    codes: np.ndarray  # uint8 [rows, K]
    scales: np.ndarray  # float32 [rows, K // group], or [rows, 1] when group is 0
    mins: np.ndarray | None = None  # float32, shaped like scales


@dataclass(frozen=True)
class TensorType:
    name: str
    id: int
    block: int = 1  # weights in a block
    block_bytes: int = 0  # 0 when the size is unknown
    levels: int = 0  # codes lie in 0..levels-1; 0 for types without codes
    zero: int = 0
    group: int = 0  # columns per scale; 0 for one scale per row or tensor
    has_mins: bool = False
    row_scale_bytes: int = 0
    supported: bool = True

    def nbytes(self, rows: int, columns: int) -> int | None:
        """The size of such a matrix, or None if this type cannot hold it."""
        if self.name == "I2_S":  # its runs cross the ends of rows
            return None if rows * columns % self.block else rows * columns // 4 + SCALE_TAIL
        if columns % self.block or (self.name == "IQ2_BN_R4" and rows % 4):
            return None
        if self.name == "TL1":
            return rows * columns // 4 + SCALE_TAIL
        if self.name == "TL2":
            return round_up((columns - 256) * rows // 3 * 5 // 8 + 64 * rows, 32) + SCALE_TAIL
        return rows * (columns // self.block * self.block_bytes + self.row_scale_bytes)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


_SUPPORTED = [
    TensorType("F32", 0, 1, 4),
    TensorType("F16", 1, 1, 2),
    TensorType("BF16", 30, 1, 2),
    TensorType("Q4_0", 2, 32, 18, levels=16, zero=8, group=32),
    TensorType("Q4_1", 3, 32, 20, levels=16, group=32, has_mins=True),
    TensorType("Q5_0", 6, 32, 22, levels=32, zero=16, group=32),
    TensorType("Q5_1", 7, 32, 24, levels=32, group=32, has_mins=True),
    TensorType("Q8_0", 8, 32, 34, levels=256, zero=128, group=32),
    TensorType("Q2_K", 10, 256, 84, levels=4, group=16, has_mins=True),
    TensorType("Q3_K", 11, 256, 110, levels=8, zero=4, group=16),
    TensorType("Q4_K", 12, 256, 144, levels=16, group=32, has_mins=True),
    TensorType("Q5_K", 13, 256, 176, levels=32, group=32, has_mins=True),
    TensorType("Q6_K", 14, 256, 210, levels=64, zero=32, group=16),
    TensorType("IQ4_NL", 20, 32, 18, levels=256, zero=128, group=32),
    TensorType("TQ1_0", 34, 256, 54, levels=3, zero=1, group=256),
    TensorType("TQ2_0", 35, 256, 66, levels=4, zero=1, group=256),
    TensorType("I2_S", 36, 64, 16, levels=3, zero=1),
    TensorType("TL1", 38, 8, levels=3, zero=1),
    TensorType("TL2", 39, 8, levels=3, zero=1),
    TensorType("Q1_0", 41, 128, 18, levels=2, group=128, has_mins=True),
    TensorType("Q2_0", 42, 64, 18, levels=4, zero=1, group=64),
    TensorType("Q2_0_G128", 42, 128, 34, levels=4, zero=1, group=128),
    TensorType("STQ1_0", 42, 256, 42, levels=3, zero=1, group=256),
    TensorType("IQ1_BN", 134, 64, 13, levels=3, zero=1, row_scale_bytes=2),
    TensorType("IQ2_BN", 135, 64, 16, levels=3, zero=1, row_scale_bytes=4),
    TensorType("PQ2_0", 142, 128, 34, levels=4, zero=1, group=128),
    TensorType("PTQ1_0", 143, 128, 28, levels=3, zero=1, group=128),
    TensorType("IQ2_BN_R4", 335, 64, 16, levels=3, zero=1, row_scale_bytes=4),
]
TYPES = {kind.name: kind for kind in _SUPPORTED}

# Known only so that they can be named, and told from the types whose id they share.
_UNSUPPORTED = [
    TensorType(name, type_id, block, block_bytes, supported=False)
    for name, type_id, block, block_bytes in [
        ("Q8_1", 9, 32, 0),
        ("Q8_K", 15, 256, 292),
        ("IQ2_XXS", 16, 256, 66),
        ("IQ2_XS", 17, 256, 74),
        ("IQ3_XXS", 18, 256, 98),
        ("IQ1_S", 19, 256, 50),
        ("IQ3_S", 21, 256, 110),
        ("IQ2_S", 22, 256, 82),
        ("IQ4_XS", 23, 256, 136),
        ("I8", 24, 1, 1),
        ("I16", 25, 1, 2),
        ("I32", 26, 1, 4),
        ("I64", 27, 1, 8),
        ("F64", 28, 1, 8),
        ("IQ1_M", 29, 256, 56),
        ("MXFP4", 39, 32, 17),
        ("NVFP4", 40, 64, 0),
        ("F8_E4M3", 43, 1, 1),
    ]
]

_ALL = [*_SUPPORTED, replace(TYPES["TL2"], id=42), replace(TYPES["STQ1_0"], id=43), *_UNSUPPORTED]
# Every type that an id may stand for.
READINGS = {kind.id: [other for other in _ALL if other.id == kind.id] for kind in _ALL}
# Forks hand out the ids from here on independently, so such an id is believed only if the tensor's size agrees.
FIRST_DOUBTFUL_ID = 36
