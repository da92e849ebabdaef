"""How a kernel takes its share of a step's work."""

from collections.abc import Callable
from typing import Any

from ternary.kernels.source.values import I64, Value
from ternary.kernels.source.vector import Emitter, Record, inline

Kernel = Callable[[Any, Any], None]


@inline
def least(e: Emitter, first: Value, second: Value) -> Value:
    """Numba's own `min` goes through its JIT, which a host program may have turned off."""
    return first.at_most(second)


def _claim(e: Emitter, thread: Record, items: Value, in_runs: bool) -> Value:
    thread.items = items
    with e.when(thread.next >= thread.stop):
        size = e.constant(I64, 1)
        if in_runs:
            size = ((items - e.atomic_load(thread.counter)).at_least(0) // (2 * thread.threads)).at_least(1)
        first = e.atomic_add(thread.counter, size)
        thread.next = first
        thread.stop = (first + size).at_most(items)
    item = thread.next
    thread.item, thread.next = item, item + 1
    with e.when(item < items):
        thread.finished += 1
    return (item < items).choose(e.constant(I64, 1), 0)


@inline
def claim_item(e: Emitter, thread: Record, items: Value) -> Value:
    """Whether this step has an item left, which is then `thread.item`. Slow cores simply take fewer."""
    return _claim(e, thread, items, in_runs=False)


@inline
def claim_neighbour(e: Emitter, thread: Record, items: Value) -> Value:
    """As `claim_item`, but claimed in runs that shrink toward the end, so that memory is read in long streams."""
    return _claim(e, thread, items, in_runs=True)
