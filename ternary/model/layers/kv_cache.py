"""What attention layers remember of a sequence: all of it, a sliding window, or nothing past the pass."""

from array import array
from collections.abc import Sequence
from typing import Self

import numpy as np

from ternary.kernels import memory
from ternary.kernels.attention import AttentionRun
from ternary.kernels.kv_layout import KEY_CHUNK, chunk_count, window_chunks
from ternary.kernels.records import MAX_TOKENS
from ternary.model.layers.base import Extension, Memory

KEPT_MARKS = 4  # the earliest, which is likely a system prompt's end, and the latest prompt's likeliest
_STEP_BACK = 32  # tokens before a pass to which a window can still be rewound


class KVCache(Memory):
    """Grows a chunk at a time, and can be cut anywhere. Forks share their chunks until one of them writes."""

    def __init__(self, chunk_bytes: int) -> None:
        self._chunk_bytes = chunk_bytes
        self._chunks: dict[int, np.ndarray] = {}
        self._shared: set[int] = set()
        self._addresses = array("q")

    @property
    def nbytes(self) -> int:
        return len(self._chunks) * self._chunk_bytes

    def resume(self, source: Self, length: int) -> None:
        if source is not self:
            taken = {index: chunk for index, chunk in source._chunks.items() if index < chunk_count(length)}
            self._chunks |= taken
            for cache in (self, source):
                cache._shared.update(taken)
            self._list_addresses()

    def extend(self, extension: Extension) -> AttentionRun:
        """Make the coming pass's positions writable."""
        start, count = extension.position, extension.tokens
        for index in range(start // KEY_CHUNK, chunk_count(start + count)):
            if index not in self._chunks or index in self._shared:
                chunk = self._new_chunk()
                if index * KEY_CHUNK < start:
                    chunk[:] = self._chunks[index]
                self._chunks[index] = chunk
                self._shared.discard(index)
                self._list_addresses()
        return AttentionRun(self._addresses, start, count)

    def _new_chunk(self) -> np.ndarray:
        return memory.zeros(self._chunk_bytes)

    def _list_addresses(self) -> None:
        self._addresses = array("q", [0]) * (max(self._chunks, default=0) + 1)
        for index, chunk in self._chunks.items():
            self._addresses[index] = memory.address(chunk)


class PassingCache(KVCache):
    """Has room for one layer, which every layer uses in turn. So it stays in the processor's cache."""

    def resumable(self, length: int) -> int:
        return 0

    def extend(self, extension: Extension) -> AttentionRun:
        return super().extend(extension)._replace(passing=True)


class WindowCache(KVCache):
    """Lets go of the chunks that the window has passed, except those that it had at a few marks."""

    def __init__(self, chunk_bytes: int, window: int) -> None:
        super().__init__(chunk_bytes)
        self._window = window
        self._marks: list[int] = []  # oldest first
        self._spare: list[np.ndarray] = []

    @staticmethod
    def most_chunks(window: int) -> int:
        """Apart from those at marks."""
        return chunk_count(window + _STEP_BACK + MAX_TOKENS) + 1

    def resumable(self, length: int) -> int:
        while not all(index in self._chunks for index in window_chunks(length, self._window)):
            length = (length - 1) // KEY_CHUNK * KEY_CHUNK  # fewer tokens of the same chunk would need no less
        return length

    def resume(self, source: Self, length: int) -> None:
        # Whatever chunks it has must hold its own tokens, since `resumable` goes by them.
        self._drop([index for index in self._chunks if source is not self or index >= chunk_count(length)])
        self._marks = [mark for mark in source._marks if mark <= length]
        super().resume(source, length)

    def extend(self, extension: Extension) -> AttentionRun:
        _, start, count, _, marks = extension
        self._marks += [mark for mark in marks[: KEPT_MARKS - 1] if start < mark <= start + count]
        while len(self._marks) > KEPT_MARKS:
            self._marks.remove(next(mark for mark in self._marks if mark != min(self._marks)))
        first = window_chunks(start - _STEP_BACK, self._window).start
        marked = {*window_chunks(mark, self._window) for mark in self._marks}
        self._drop([index for index in self._chunks if index < first and index not in marked])
        return super().extend(extension)

    def _new_chunk(self) -> np.ndarray:
        return self._spare.pop() if self._spare else super()._new_chunk()

    def _drop(self, indices: Sequence[int]) -> None:
        for index in indices:
            chunk = self._chunks.pop(index)
            if index not in self._shared and len(self._spare) < chunk_count(MAX_TOKENS):
                self._spare.append(chunk)
            self._shared.discard(index)
        if indices:
            self._list_addresses()
