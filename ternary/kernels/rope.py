"""RoPE's description, and the table of sines and cosines that the attention kernels read for a pass."""

from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from ternary.kernels import memory
from ternary.kernels.kv_layout import padded_head

_BLOCK = 16  # positions that are worked out together, since one alone takes almost as long
_KEPT_BLOCKS = 96  # more than there are sequences


@dataclass(frozen=True)
class Rope:
    frequencies: np.ndarray  # one for each pair of dimensions
    adjacent: bool  # pairs are (2i, 2i + 1), not (i, i + d/2)
    magnitude: float = 1.0
    long: tuple[int, Rope] | None = None  # LongRoPE: what replaces it in a context of more than so many positions

    def for_context(self, context: int) -> Rope:
        return self.long[1] if self.long and context > self.long[0] else self


NO_ROPE = Rope(np.empty(0), adjacent=False)


class Angles:
    """For each token and dimension: what multiplies its own value, its partner's from above, and that from below."""

    def __init__(self, rope: Rope, head_size: int, capacity: int) -> None:
        self.table = memory.zeros((capacity, 3, padded_head(head_size)), np.float32)
        self._block = lru_cache(_KEPT_BLOCKS)(partial(_block, rope, padded_head(head_size)))

    def set_rows(self, row: int, position: int, count: int) -> None:
        while count:
            part = self._block(position // _BLOCK)[position % _BLOCK :][:count]
            self.table[row : row + len(part)] = part
            row, position, count = row + len(part), position + len(part), count - len(part)


def _block(rope: Rope, width: int, number: int) -> np.ndarray:
    pairs, table = len(rope.frequencies), np.zeros((_BLOCK, 3, width), np.float32)
    first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    if rope.adjacent:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    angles = np.multiply.outer(np.arange(_BLOCK) + number * _BLOCK, rope.frequencies)
    table[:, 0] = 1  # for dimensions that do not turn
    table[:, 0, first] = table[:, 0, second] = np.cos(angles) * rope.magnitude
    table[:, 2, second] = np.sin(angles) * rope.magnitude
    table[:, 1, first] = -table[:, 2, second]
    return table
