"""A list of kernel calls, recorded once in Python and then run by the pool in one native call."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ternary.kernels import loader, memory, records
from ternary.kernels.pool import Pool


class Call(NamedTuple):
    kernel: str
    variant: dict[str, Any]  # what the kernel is compiled for
    for_many_tokens: str | None = None  # a kernel with the same results, for `isa.table_tokens` tokens or more


class Program:
    """Steps run in order. Threads wait between two of them only if one writes what another uses."""

    def __init__(self, pool: Pool, capacity: int) -> None:
        self.pool, self.capacity = pool, capacity
        self.calls: list[Call] = []
        self.scratch: dict[Hashable, np.ndarray] = {}  # buffers that steps share
        self._recorded: list[np.ndarray] = []
        self._steps = np.empty(0, records.STEP)
        self._tokens = 0  # what the steps are set up for
        self._addresses: dict[bool, np.ndarray] = {}
        self._arrays: list[np.ndarray] = []  # steps hold only their addresses
        self._used: list[np.ndarray] = []  # since the last barrier
        self._written: list[np.ndarray] = []

    def __len__(self) -> int:
        return len(self._recorded)

    def add(self, call: Call, writes: Sequence[np.ndarray], **arguments: Any) -> None:
        """Record a call with all of its arguments. Arrays are passed by address, and None is zero."""
        step = np.zeros(1, records.STEP)
        record = _arguments(step, call.kernel)
        if mismatched := arguments.keys() ^ set(record.dtype.names or ()) - {"tokens"}:
            raise TypeError(f"the {call.kernel} kernel and its call differ in {', '.join(sorted(mismatched))}")
        for name, value in arguments.items():
            record[name] = memory.address(value) if isinstance(value, np.ndarray) else value or 0
        uses = [value for value in arguments.values() if isinstance(value, np.ndarray)]
        if _overlap(uses, self._written) or _overlap(writes, self._used):
            self._used, self._written = [], []
        elif self._recorded:
            self._recorded[-1]["barrier"] = False
        step["barrier"] = True
        self._used += uses
        self._written += writes
        self._arrays += uses
        self._recorded.append(step)
        self.calls.append(call)

    def run(self, tokens: int, start: int = 0, stop: int | None = None) -> None:
        assert 0 < tokens <= self.capacity
        steps = self.steps
        if tokens != self._tokens:
            steps["kernel"], steps["tokens"], self._tokens = self.load(tokens), tokens, tokens
        self.pool.run(steps[start:stop])

    def load(self, tokens: int) -> np.ndarray:
        """Each step's kernel for this many tokens, compiled if it has to be."""
        isa = self.pool.isa
        many = tokens >= isa.table_tokens
        if many not in self._addresses:
            self._addresses[many] = np.array(
                [loader.load(other if many and other else name, isa, **variant) for name, variant, other in self.calls]
            )
        return self._addresses[many]

    def last_arguments(self) -> np.void:
        """Of a finished program's last step, to be changed between runs."""
        return _arguments(self.steps[-1:], self.calls[-1].kernel)

    @property
    def steps(self) -> np.ndarray:
        if len(self._steps) != len(self._recorded):
            data = memory.zeros(len(self._recorded) * records.STEP.itemsize)
            np.concatenate([step.view(np.uint8) for step in self._recorded], out=data)
            self._steps = data.view(records.STEP)
        return self._steps


def _arguments(step: np.ndarray, kernel: str) -> np.void:
    dtype = records.ARGUMENTS[kernel]
    return step.view(np.uint8)[records.ARGUMENTS_OFFSET :][: dtype.itemsize].view(dtype)[0]


def _overlap(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> bool:
    return any(np.may_share_memory(one, other) for one in first for other in second)
