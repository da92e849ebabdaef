"""Unpacking of small codes, arranged so that NumPy's inner loops are long and contiguous."""

import numpy as np


def unpack(
    packed: np.ndarray, bits: int, run: int, *, high_first: bool = False, out: np.ndarray | None = None
) -> np.ndarray:
    """Flat codes of `bits` bits. Each `run` of bytes yields its lowest field of every byte, then the next field."""
    fields = 8 // bits
    lane = np.dtype(f"u{min(run, 8)}")
    words = np.ascontiguousarray(packed).reshape(-1).view(lane)
    mask = lane.type(int.from_bytes(bytes([(1 << bits) - 1]) * lane.itemsize))
    if out is None:
        out = np.empty(packed.size * fields, np.uint8)
    runs = out.view(f"V{run}").reshape(-1, fields)
    plane = np.empty_like(words)
    for field in range(fields):
        shift = bits * (fields - 1 - field if high_first else field)
        np.bitwise_and(np.right_shift(words, shift, out=plane) if shift else words, mask, out=plane)
        runs[:, field] = plane.view(runs.dtype)
    return out


def unpack_adjacent(packed: np.ndarray) -> np.ndarray:
    """Flat two-bit codes, four neighbours to a byte from the low bits up."""
    words = packed.astype("<u4").reshape(-1)
    words |= words << 12
    words &= 0x000F000F
    words |= words << 6
    words &= 0x03030303
    return words.view(np.uint8)


def fraction_trits(packed: np.ndarray, count: int) -> np.ndarray:
    """[count, *packed.shape]: the leading base-3 digits of bytes that stand for fractions of 256."""
    rest = packed.copy()
    trits = np.empty((count, *packed.shape), np.uint8)
    for digit in trits:
        np.add((rest > 85).view(np.uint8), (rest > 170).view(np.uint8), out=digit)
        rest *= 3
    return trits


def trit_runs(block: int) -> list[tuple[int, int]]:
    """(bytes, digits in each) of the runs of a TQ1_0 or PTQ1_0 block. A run's first digits come before its second."""
    return [(block // 8, 5), (block // 16, 5), (block // 64, 4)]


def field_floats(blocks: np.ndarray, start: int, dtype: str = "<f2") -> np.ndarray:
    """float32 [n, 1]: the number that each of n blocks holds at byte `start`."""
    return blocks[:, start : start + np.dtype(dtype).itemsize].view(dtype).astype(np.float32)
