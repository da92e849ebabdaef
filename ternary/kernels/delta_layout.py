"""Where a delta layer's numbers lie. Python and the kernels both ask here, with numbers or with Values.

Heads are counted through the queries, the keys and then the values, as the convolution's channels are.
"""

from dataclasses import dataclass
from typing import Any

MAX_GUESSES = 7  # tokens at the end of a run that can still be taken back
_LOG_SLOTS = 16  # room for one pass's guesses, the next pass's first token, and its guesses


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int  # G, and as many query heads
    value_heads: int  # V
    head_size: int  # d, a multiple of 16
    taps: int  # of the convolution

    @property
    def heads(self) -> int:
        return 2 * self.key_heads + self.value_heads

    @property
    def head_bytes(self) -> int:
        return 4 * self.head_size

    # A state holds, for each layer, every head's last inputs as [tap][channel], and then every value head's matrix
    # as [tile of values][key][value]. A tile's values never meet the others, so it stays in the cache for a whole run.

    def window(self, layer: Any, head: Any) -> Any:
        return layer * self.state_bytes + head * ((self.taps - 1) * self.head_bytes)

    def matrix(self, layer: Any, value_head: Any) -> Any:
        return self.window(layer, self.heads) + value_head * (self.head_size * self.head_bytes)

    @property
    def state_bytes(self) -> int:
        """For one layer."""
        return (self.heads * (self.taps - 1) + self.value_heads * self.head_size) * self.head_bytes

    # A prepared token has a cache line after each head, where a value head keeps `records.GATES`.

    def prepared(self, head: Any) -> Any:
        return head * (self.head_bytes + 64)

    def gates(self, head: Any) -> Any:
        return self.prepared(head) + self.head_bytes

    # The log holds guessed tokens, prepared and then raw, until the next pass knows how many of them were right.

    def log_entry(self, layer: Any, position: Any) -> Any:
        return (layer * _LOG_SLOTS + position % _LOG_SLOTS) * self.logged_input(self.heads)

    def logged_input(self, head: Any) -> Any:
        return self.prepared(self.heads) + head * self.head_bytes
