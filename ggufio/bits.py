"""Unpacking of small codes, arranged so that NumPy's inner loops are long and contiguous."""

import numpy as np

_POWERS_OF_THREE = 3 ** np.arange(5, dtype=np.uint8)[:, None]


def unpack(
    packed: np.ndarray, bits: int, run: int, *, high_first: bool = False, out: np.ndarray | None = None
) -> np.ndarray:
    """Flat codes of `bits` bits. Each `run` of bytes yields its lowest field of every byte, then the next field."""
    fields = 8 // bits
    lane = np.dtype(f"u{min(run, 8)}")
    words = (packed if packed.ndim == 1 else flat(packed)).view(lane)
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
    words = packed.astype("<u4")
    # Multiplying adds a shifted copy without a temporary array, whose page faults would cost more than the work.
    words *= 1 + (1 << 12)
    words &= 0x000F000F
    words *= 1 + (1 << 6)
    words &= 0x03030303
    return words.view(np.uint8)


def flat(field: np.ndarray) -> np.ndarray:
    """`field.ravel()` for some bytes of each block. Copying them as one item a block is twice as fast."""
    return field.view(f"V{field.shape[-1]}").ravel().view(np.uint8)


def fraction_trits(packed: np.ndarray, count: int) -> np.ndarray:
    """[count, bytes]: the leading base-3 digits of flat bytes that stand for fractions of 256."""
    rest = packed * _POWERS_OF_THREE[:count]  # modulo 256
    is_two = rest > 170
    np.greater(rest, 85, out=rest.view(bool))
    rest += is_two.view(np.uint8)
    return rest


def trit_runs(block: int) -> list[tuple[int, int]]:
    """(bytes, digits in each) of the runs of a TQ1_0 or PTQ1_0 block. A run's first digits come before its second."""
    return [(block // 8, 5), (block // 16, 5), (block // 64, 4)]


def field_floats(blocks: np.ndarray, start: int, dtype: str = "<f2") -> np.ndarray:
    """float32 [n, 1]: the number that each of n blocks holds at byte `start`."""
    return blocks[:, start : start + np.dtype(dtype).itemsize].view(dtype).astype(np.float32)
