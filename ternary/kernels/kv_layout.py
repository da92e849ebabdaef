"""Where keys and values lie in a KV cache. Python and the kernels both ask here, with numbers or with Values.

A cache is a list of chunks of positions. A chunk holds, for each layer and KV head, float16 keys as
[tile of positions][dimension][position] and then values as [tile of dimensions][position][dimension]. Those are the
orders in which attention reads them.
"""

from dataclasses import dataclass
from typing import Any

from ggufio.types import round_up

KEY_CHUNK = 128  # positions; also those under one softmax, so that results do not depend on how work is split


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
    return 2 * KEY_CHUNK * (head_size + padded_head(head_size))


@dataclass(frozen=True)
class HeadLayout:
    """Byte offsets within one KV head's part of a chunk. A slot is a position within the chunk."""

    head_size: int
    tile: int

    def key(self, slot: Any, dimension: Any) -> Any:
        return 2 * ((slot // self.tile * self.head_size + dimension) * self.tile + slot % self.tile)

    def value(self, slot: Any, dimension: Any) -> Any:
        tiled = (dimension // self.tile * KEY_CHUNK + slot) * self.tile + dimension % self.tile
        return 2 * (KEY_CHUNK * self.head_size + tiled)
