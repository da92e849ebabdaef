"""NumPy helpers for packing codes."""

import numpy as np

from ternary.kernels.isa import Isa

VALUES_PER_QUARTER = 63  # of the 64 in a quarter of a byte's range: a multiple of nine


def padded(values: np.ndarray, rows: int, columns: int, filler: int = 0) -> np.ndarray:
    if values.shape == (rows, columns):
        return values
    return np.pad(values, ((0, rows - values.shape[0]), (0, columns - values.shape[1])), constant_values=filler)


def from_digits(digits: np.ndarray, radix: int) -> np.ndarray:
    """Numbers from their digits along axis 2, lowest first. In wider words, no byte carries into its neighbour."""
    total = digits[:, :, -1].copy()
    for place in range(digits.shape[2] - 2, -1, -1):
        total *= digits.dtype.type(radix)
        total += digits[:, :, place]
    return total


def trit_bytes(isa: Isa, trits: np.ndarray) -> np.ndarray:
    """Five trits to a byte, as `from_digits` takes them.

    For byte tables every 64th value is left out, so that the six bits which index one decide the first two trits.
    """
    total = from_digits(trits, 3)
    if isa.byte_tables:
        values = total.view(np.uint8)
        values += values // np.uint8(VALUES_PER_QUARTER)
    return total
