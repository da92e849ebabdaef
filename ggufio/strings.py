"""Arrays of length-prefixed strings, located without a Python step for each string."""

import io
from collections.abc import Callable, Iterator, Sequence
from typing import Self, overload

import numpy as np

_PREFIX = 8
_WINDOW = 1 << 17
# Strings to step over one by one after a window ends early. This bounds the cost of arrays that defeat the windows.
_SLOW_STEPS = 1024


class StringArray(Sequence[str]):
    """A GGUF array of strings, decoded on demand."""

    def __init__(self, data: bytes, bounds: np.ndarray) -> None:
        self._data = data
        self._bounds = bounds  # where each length prefix starts, then the end

    @classmethod
    def of(cls, items: Sequence[bytes]) -> Self:
        stored = [len(item).to_bytes(_PREFIX, "little") + item for item in items]
        return cls(b"".join(stored), np.cumsum([0, *map(len, stored)]))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        i = range(len(self))[index]
        return self._data[self._bounds[i] + _PREFIX : self._bounds[i + 1]].decode(errors="replace")

    def __iter__(self) -> Iterator[str]:
        return (item.decode(errors="replace") for item in self.to_bytes())

    def __repr__(self) -> str:
        return f"StringArray({len(self)} strings)"

    def to_bytes(self) -> list[bytes]:
        """Every string as it is stored."""
        return list(map(io.BytesIO(self._joined()).read, self._lengths().tolist()))

    def count_byte(self, byte: int) -> int:
        """How often it occurs in all the strings."""
        stored = np.frombuffer(self._data, np.uint8), self._lengths().astype("<u8").view(np.uint8)
        in_all, in_prefixes = (int(np.count_nonzero(data == byte)) for data in stored)
        return in_all - in_prefixes

    def _lengths(self) -> np.ndarray:
        return np.diff(self._bounds) - _PREFIX

    def _joined(self) -> bytes:
        is_text = np.ones(len(self._data), bool)
        for place in range(_PREFIX):
            is_text[place:][self._bounds[:-1]] = False
        return np.frombuffer(self._data, np.uint8)[is_text].tobytes()


def find_bounds(peek: Callable[[int, int], bytes], start: int, count: int, limit: int) -> np.ndarray | None:
    """The offsets of `count` strings and of their end, or None if they run past `limit`."""
    bounds = np.empty(count + 1, np.int64)
    bounds[0] = position = start
    found = 0
    while found < count:
        size = min(_WINDOW, limit - position, 64 * (count - found))
        ends = _chain_of_short_strings(np.frombuffer(peek(position, size), np.uint8))[: count - found]
        bounds[found + 1 : found + 1 + len(ends)] = ends + position
        found += len(ends)
        position = int(bounds[found])
        if len(ends) < _SLOW_STEPS:
            steps = []
            for _ in range(min(_SLOW_STEPS, count - found)):
                if position + _PREFIX > limit:
                    return None
                position += _PREFIX + int.from_bytes(peek(position, _PREFIX), "little")
                steps.append(position)
            if position > limit:
                return None
            bounds[found + 1 : found + 1 + len(steps)] = steps
            found += len(steps)
        if position > limit:
            return None
    return bounds


def _chain_of_short_strings(window: np.ndarray) -> np.ndarray:
    """The ends of the strings of 1 to 255 bytes that follow each other from the start of the window.

    Their prefixes are a non-zero byte and seven zeros. Text can look like that too, so a match counts only while
    it starts where the one before it ends.
    """
    zero = window == 0
    two = zero[:-1] & zero[1:]
    four = two[:-2] & two[2:]
    seven = (four[:-3] & four[3:])[1:]
    starts = np.flatnonzero(seven > zero[: len(seven)])
    if len(starts) == 0 or starts[0] != 0:
        return starts[:0]
    ends = starts + _PREFIX + window[starts]
    breaks = np.flatnonzero(ends[:-1] != starts[1:])
    return ends[: breaks[0] + 1] if len(breaks) else ends
