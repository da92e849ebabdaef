"""NumPy helpers for packing codes."""

import numpy as np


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
