"""Where keys and values lie in a KV cache. Python and the kernels both ask here, with numbers or with Values.

A cache is a list of chunks of positions. A chunk holds, for each layer and KV head, each position's two scales, then
int16 keys as [tile of positions][pair of dimensions][position][2], and then values as
[tile of dimensions][pair of positions][dimension][2]. Those are the orders in which attention reads them.
"""

from dataclasses import dataclass
from typing import Any

from ggufio.types import round_up

KEY_CHUNK = 128  # positions; also those under one softmax, so that results do not depend on how work is split
_SCALES_BYTES = 2 * 4 * KEY_CHUNK


def chunk_count(positions: Any) -> Any:
    return (positions + KEY_CHUNK - 1) // KEY_CHUNK


def window_chunks(position: int, window: int) -> range:
    """The chunks of the earlier positions that a token sees. A window counts the token too, and 0 is no limit."""
    return range(max(position + 1 - window, 0) // KEY_CHUNK if window else 0, chunk_count(position))


def padded_head(head_size: int) -> int:
    """Whole tiles on every instruction set."""
    return round_up(head_size, 64)


def head_bytes(head_size: int) -> int:
    """One KV head's part of a chunk."""
    return _SCALES_BYTES + 2 * KEY_CHUNK * (round_up(head_size, 4) + padded_head(head_size))


@dataclass(frozen=True)
class HeadLayout:
    """Byte offsets within one KV head's part of a chunk. A slot is a position within the chunk."""

    head_size: int
    tile: int

    @property
    def depth(self) -> int:
        """A key's dimensions, padded with zeros."""
        return round_up(self.head_size, 4)

    def key_scale(self, slot: Any) -> Any:
        return 4 * slot

    def value_scale(self, slot: Any) -> Any:
        return 4 * (KEY_CHUNK + slot)

    def key(self, slot: Any, dimension: Any) -> Any:
        return _SCALES_BYTES + self._tiled(slot, dimension, self.depth)

    def value(self, slot: Any, dimension: Any) -> Any:
        return _SCALES_BYTES + 2 * KEY_CHUNK * self.depth + self._tiled(dimension, slot, KEY_CHUNK)

    def _tiled(self, column: Any, term: Any, terms: int) -> Any:
        return 4 * ((column // self.tile * (terms // 2) + term // 2) * self.tile + column % self.tile) + 2 * (term % 2)
