"""A list of kernel calls, recorded once in Python and then run by the pool in one native call."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ternary.kernels import loader, memory, records
from ternary.kernels.pool import Pool

IsMany = Callable[[int], bool]  # says of a number of tokens whether it is better served as many


class Call(NamedTuple):
    """With `is_many`, a step has one kernel for a few tokens and one for many. Where that is None, it is skipped."""

    kernel: str | None
    variant: dict[str, Any]  # what the kernels are compiled for
    for_many_tokens: str | None = None
    is_many: IsMany | None = None
    follows: bool = False  # for a lone token, a thread does each run of the previous step's items in this one too

    @property
    def arguments(self) -> np.dtype:
        return records.ARGUMENTS[self.kernel or self.for_many_tokens or ""]


class Program:
    """Steps run in order. Threads wait between two of them only if one writes what another uses."""

    def __init__(
        self, pool: Pool, capacity: int, always_many: bool | None = None, by_row: Sequence[np.ndarray] = ()
    ) -> None:
        """Steps take the buffers in `by_row` from the row that `select_row` names."""
        self.pool, self.capacity, self._always_many = pool, capacity, always_many
        self.threads = pool.threads  # that share each step
        self.calls: list[Call] = []
        self.scratch: dict[Hashable, np.ndarray] = {}  # buffers that steps share
        self._recorded: list[bytes] = []  # each step's arguments
        self._steps, self._addresses = np.empty(0, records.STEP), range(0)
        self._tokens = 0  # what the steps are set up for
        self._by_row, self._row = by_row, 0
        self._row_arguments: list[tuple[int, range]] = []  # which word of the steps each is, and its value for each row
        self._tests: dict[IsMany, None] = {}
        self._schedules: dict[tuple[bool, ...], np.ndarray] = {}
        # What each step uses and writes. That also keeps the arrays alive, since steps hold only their addresses.
        self._arrays: list[tuple[list[np.ndarray], Sequence[np.ndarray]]] = []

    def __len__(self) -> int:
        return len(self._recorded)

    def add(self, call: Call, writes: Sequence[np.ndarray], **arguments: Any) -> None:
        """Record a call with all of its arguments. Arrays are passed by address, and None is zero."""
        names = (call.arguments.names or ())[1:]  # after `tokens`
        if mismatched := arguments.keys() ^ set(names):
            name = call.kernel or call.for_many_tokens
            raise TypeError(f"the {name} kernel and its call differ in {', '.join(sorted(mismatched))}")
        arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
        values = (memory.address(arrays[name]) if name in arrays else arguments[name] or 0 for name in names)
        for index, name in enumerate(names, 1):
            if any(arguments[name] is buffer for buffer in self._by_row):
                offset = len(self) * records.STEP.itemsize + records.ARGUMENTS_OFFSET
                self._row_arguments.append((offset // 8 + index, memory.addresses(arguments[name])))
        self._recorded.append(np.array((0, *values), call.arguments).tobytes())
        if call.is_many:
            self._tests[call.is_many] = None
        self._arrays.append((list(arrays.values()), writes))
        self.calls.append(call)
        self._tokens = 0

    def select_row(self, row: int) -> None:
        if row != self._row:
            words, self._row = self.steps.view(np.int64).data, row
            for word, addresses in self._row_arguments:
                words[word] = addresses[row]

    def run(self, tokens: int, start: int = 0, stop: int | None = None) -> None:
        self._set_tokens(tokens)
        self.pool.run(self._addresses[start:stop])

    def start(self, tokens: int) -> None:
        """It is done by the end of the pool's `finish`, or of any program's `run`."""
        self._set_tokens(tokens)
        self.pool.start(self._addresses)

    def schedule(self, tokens: int) -> np.ndarray:
        """Each step's `records.SCHEDULE` for this many tokens. Kernels are compiled if they have to be."""
        many = {test: test(tokens) if self._always_many is None else self._always_many for test in self._tests}
        if (key := (tokens == 1, *many.values())) not in self._schedules:
            names = [
                call.for_many_tokens if call.is_many and many[call.is_many] else call.kernel for call in self.calls
            ]
            self._schedules[key] = self._new_schedule(names, tokens == 1)
        return self._schedules[key]

    def arguments(self, step: int) -> np.ndarray:
        """Of a finished program's step, to be changed later."""
        kind, data = self.calls[step].arguments, self.steps[step : step + 1].view(np.uint8)
        return data[records.ARGUMENTS_OFFSET :][: kind.itemsize].view(kind)

    @property
    def steps(self) -> np.ndarray:
        if len(self._steps) != len(self._recorded):
            size, before = records.STEP.itemsize, bytes(records.ARGUMENTS_OFFSET)
            data = memory.zeros(len(self._recorded) * size)
            data.data[:] = b"".join((before + arguments).ljust(size, b"\0") for arguments in self._recorded)
            self._steps = data.view(records.STEP)
            self._addresses = memory.addresses(self._steps)
        return self._steps

    def _set_tokens(self, tokens: int) -> None:
        if tokens != self._tokens:
            assert 0 < tokens <= self.capacity
            self.pool.finish()  # a new schedule may time kernels
            self.steps["schedule"], self.steps["tokens"], self._tokens = self.schedule(tokens), tokens, tokens

    def _new_schedule(self, names: Sequence[str | None], alone: bool) -> np.ndarray:
        schedule = np.zeros(len(self), records.SCHEDULE)
        kernels, runs, leads, barriers = (schedule[field] for field in ("kernel", "runs", "leads", "barrier"))
        used: list[np.ndarray] = []  # since the last barrier
        written: list[np.ndarray] = []
        for index, (name, call, (uses, writes)) in enumerate(zip(names, self.calls, self._arrays, strict=True)):
            if name is None:
                continue
            kernels[index] = loader.load(name, self.pool.isa, **call.variant)
            if alone and call.follows:
                leads[index - 1] = True
            else:
                runs[index] = True
                if _overlap(uses, written) or _overlap(writes, used):
                    barriers[index - 1], used, written = True, [], []
            used += uses
            written += writes
        barriers[-1:] = True
        return schedule


def _overlap(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> bool:
    return any(np.may_share_memory(one, other) for one in first for other in second)
