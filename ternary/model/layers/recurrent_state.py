"""A state that cannot be rewound, and the checkpoints that it falls back to."""

import itertools
import weakref
from dataclasses import dataclass
from typing import Self

import numpy as np

from ternary.kernels import memory
from ternary.kernels.delta import DeltaRun
from ternary.model.layers.base import Extension, Memory

CHECKPOINT_BYTES = 320 << 20


def checkpoint_limit(state_bytes: int, sequences: int = 1) -> int:
    """Two serve one chat: after its system prompt, and after its last question."""
    return max(2, CHECKPOINT_BYTES // state_bytes) + sequences - 1


@dataclass(eq=False)
class Checkpoint:
    data: np.ndarray | None  # None once it has had to make room
    last_used: int


class Checkpoints:
    """Keeps all of a model's checkpoints within their budget. States own them, and forks share them."""

    def __init__(self, state_bytes: int) -> None:
        self.state_bytes = state_bytes
        self.states: weakref.WeakSet[RecurrentState] = weakref.WeakSet()
        self._live: weakref.WeakSet[Checkpoint] = weakref.WeakSet()
        self._clock = itertools.count()

    @property
    def limit(self) -> int:
        return checkpoint_limit(self.state_bytes, len(self.states))

    def new(self) -> Checkpoint:
        for oldest in sorted(self._live, key=lambda checkpoint: -checkpoint.last_used)[self.limit - 1 :]:
            oldest.data = None
            self._live.remove(oldest)
        checkpoint = Checkpoint(memory.zeros(self.state_bytes), next(self._clock))
        self._live.add(checkpoint)
        return checkpoint

    def touch(self, checkpoint: Checkpoint) -> None:
        checkpoint.last_used = next(self._clock)


class RecurrentState(Memory):
    """`_data` is the state after `_settled` tokens. Any tokens after those were guesses, and wait in the log."""

    def __init__(self, budget: Checkpoints, log_bytes: int) -> None:
        self._budget, self._log_bytes = budget, log_bytes
        self._data = memory.zeros(budget.state_bytes)
        self._log: np.ndarray | None = None
        self._settled = 0
        self._checkpoints: dict[int, Checkpoint] = {}  # by their number of tokens
        budget.states.add(self)

    def resumable(self, length: int) -> int:
        return length if length >= self._settled else max(self._usable(length), default=0)

    def resume(self, source: Self, length: int) -> None:
        if 0 < length < source._settled:
            self._data[:] = source._checkpoints[length].data
            self._budget.touch(source._checkpoints[length])
        elif length and source is not self:
            if length > source._settled:
                self._reserve_log()[:] = source._log
            self._data[:] = source._data
        self._settled, self._checkpoints = min(length, source._settled), source._usable(length)

    def extend(self, extension: Extension) -> DeltaRun:
        """From here on, it is as the coming pass will leave it."""
        _, position, count, guesses, marks = extension
        replay, self._settled = position - self._settled, position + count - guesses
        due = sorted(length for length in marks[: self._budget.limit] if position < length <= self._settled)
        for length in due:
            if earlier := self._usable(length):  # the first is likely a system prompt, which other sequences will want
                self._budget.touch(earlier[min(earlier)])
            self._checkpoints[length] = self._budget.new()
        copies = {length: data for length in due if (data := self._checkpoints[length].data) is not None}
        log = self._reserve_log() if guesses else self._log
        return DeltaRun(self._data, log, position, count, replay, guesses, copies)

    def _usable(self, length: int) -> dict[int, Checkpoint]:
        return {at: each for at, each in self._checkpoints.items() if at <= length and each.data is not None}

    def _reserve_log(self) -> np.ndarray:
        if self._log is None:
            self._log = memory.zeros(self._log_bytes)
        return self._log
