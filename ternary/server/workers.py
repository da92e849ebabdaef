"""Threads for work that would hold up the event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor

_TURN_SECONDS = 0.01


class Workers:
    """They run iterators a turn at a time, so requests alternate, and a cancelled one gets no further turn.

    Work that is large, or outlasts its first turn, moves to one thread of its own, where small work never waits.
    """

    def __init__(self, quick_threads: int) -> None:
        self._quick, self._slow = ThreadPoolExecutor(quick_threads), ThreadPoolExecutor(1)
        self._rested = 0.0

    async def turns[T](self, steps: Iterator[T], large: bool = False) -> AsyncIterator[list[T]]:
        loop, finished = asyncio.get_running_loop(), False
        while not finished:
            threads, turn = (self._slow, self._slow_turn) if large else (self._quick, _turn)
            items, finished = await loop.run_in_executor(threads, turn, steps)
            large = True
            yield items

    async def collect[T](self, steps: Iterator[T], large: bool = False) -> list[T]:
        return [item async for items in self.turns(steps, large) for item in items]

    def _slow_turn[T](self, steps: Iterator[T]) -> tuple[list[T], bool]:
        """A long step, such as `json.loads`, may hold the GIL throughout. Other threads then get it for as long."""
        time.sleep(max(0, self._rested - time.monotonic()))
        started = time.thread_time()
        try:
            return _turn(steps)
        finally:
            self._rested = time.monotonic() + time.thread_time() - started - _TURN_SECONDS


def _turn[T](steps: Iterator[T]) -> tuple[list[T], bool]:
    """What a turn gives, and whether that is all. Time spent waiting for other threads does not count."""
    items, end = [], time.thread_time() + _TURN_SECONDS
    for item in steps:
        items.append(item)
        if time.thread_time() > end:
            return items, False
    return items, True
