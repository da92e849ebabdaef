"""How a kernel takes its share of a step's work, and of its thread's memory."""

from collections.abc import Callable
from typing import Any

from ggufio.types import round_up
from ternary.kernels.records import ARGUMENTS_OFFSET, EVEN_SHARE, FOLLOWER_BYTES, SCHEDULE, WORK_BYTES
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import I32, I64, Value
from ternary.kernels.source.vector import Emitter

Kernel = Callable[[Any, Any], None]


class Scratch:
    """Hands out offsets into `thread.work` while a kernel is built, so that one which needs too much never runs."""

    def __init__(self, follower: bool = False) -> None:
        """A kernel that may follow another runs in the middle of it, and so has a part of its own."""
        self._used, self._end = (WORK_BYTES, WORK_BYTES + FOLLOWER_BYTES) if follower else (0, WORK_BYTES)

    def take(self, size: int) -> int:
        offset, self._used = self._used, self._used + round_up(size, 64)
        if self._used > self._end:
            raise ValueError(f"a kernel needs {self._used} bytes of scratch memory, but a thread has {self._end}")
        return offset


@inline
def least(e: Emitter, first: Value, second: Value) -> Value:
    """Numba's own `min` goes through its JIT, which a host program may have turned off."""
    return first.at_most(second)


def call_step(e: Emitter, address: Value, thread: Record) -> None:
    unused = thread.work  # where Numba's calling convention wants room for a result and an exception
    e.call(Record(e, address, SCHEDULE.fields).kernel, I32, unused, unused, address + ARGUMENTS_OFFSET, thread.address)


def _run_length(thread: Record, items: Value) -> Value:
    """First most of what this thread usually manages, then small runs that shrink toward the end."""
    opening = (items * thread.share * 63 // 64 + EVEN_SHARE) // (EVEN_SHARE * thread.threads)
    later = (items // 8).at_most((items - thread.stop).at_least(0)) // (2 * thread.threads)
    return thread.taken.equals(0).choose(opening, later).at_least(1)


def _learn_share(e: Emitter, thread: Record, items: Value) -> None:
    with e.when(items >= 8 * thread.threads):  # fewer items say little about speed
        managed = (thread.taken * thread.threads * EVEN_SHARE // items).at_most(EVEN_SHARE * 3 // 2)
        thread.share = (7 * thread.share + managed) // 8


def _claim(e: Emitter, thread: Record, items: Value, in_runs: bool) -> Value:
    thread.items = items
    with e.when(thread.next >= thread.stop):
        if in_runs:  # a step that follows this one does the same items, from `thread.first` to `thread.stop`
            with e.when((thread.follower > 0) & (thread.taken > 0)):
                call_step(e, thread.follower, thread)
        size = _run_length(thread, items) if in_runs else e.constant(I64, 1)
        first = e.atomic_add(thread.counter, size)
        thread.first, thread.next, thread.stop = first, first, (first + size).at_most(items)
    item = thread.next
    found = (item < items).choose(e.constant(I64, 1), 0)
    thread.item, thread.next, thread.taken = item, item + 1, thread.taken + found
    if in_runs:
        with e.when(found.equals(0)):
            _learn_share(e, thread, items)
    return found


@inline
def claim_item(e: Emitter, thread: Record, items: Value) -> Value:
    """Whether this step has an item left, which is then `thread.item`. Slow cores simply take fewer."""
    return _claim(e, thread, items, in_runs=False)


@inline
def claim_neighbour(e: Emitter, thread: Record, items: Value) -> Value:
    """As `claim_item`, but claimed in runs: memory is read in long streams, and the counter changes cores seldom."""
    return _claim(e, thread, items, in_runs=True)


@inline
def extend_claim(e: Emitter, thread: Record, limit: Value) -> Value:
    """After `claim_neighbour`: take the rest of the run too, up to `limit`. Returns where the taken items end."""
    stop = thread.stop.at_most(limit)
    thread.next, thread.taken = stop, thread.taken + (stop - thread.next)
    return stop
