"""A request's generations on the engine, seen from the event loop."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial
from typing import Self

from ternary.engine.generation import Generation
from ternary.engine.results import Event, Paused, Progress, Result
from ternary.engine.thread import Engine

MOST_UNSENT = 1024  # events


class Running:
    """However the `with` block ends, the slots are freed.

    When the client falls behind, all generations pause. They resume together, so that they stay one request.
    """

    def __init__(self, engine: Engine, generations: list[Generation], stream: bool) -> None:
        self._engine, self._generations = engine, generations
        self._loop, self._events = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Event]]()
        self._finished: dict[int, Result] = {}
        self._delivered = self._taken = 0  # counted apart, as the engine cannot see events on their way to the queue
        self._pausing = False
        for index, generation in enumerate(generations):
            generation.listener, generation.reports_progress = partial(self._deliver, index), stream
            generation.reader_is_behind = self._is_behind

    def __enter__(self) -> Self:
        self._engine.start(*self._generations)
        return self

    def __exit__(self, *error: object) -> None:
        for generation in self._generations:
            generation.cancel()

    async def events(self) -> AsyncIterator[tuple[int, Progress | Result]]:
        """Each choice's events as they come."""
        paused: list[int] = []
        while len(self._finished) < len(self._generations):
            if len(self._finished) + len(paused) == len(self._generations):
                self._pausing = False
                self._engine.start(*(self._generations[index] for index in paused))
                paused.clear()
            index, event = await self._events.get()
            self._taken += 1
            if isinstance(event, BaseException):
                raise event
            if isinstance(event, Paused):
                paused.append(index)
                continue
            if isinstance(event, Result):
                self._finished[index] = event
            yield index, event

    async def results(self) -> list[Result]:
        async for _ in self.events():
            pass
        return [result for _, result in sorted(self._finished.items())]

    def _deliver(self, index: int, event: Event) -> None:
        self._delivered += 1
        with contextlib.suppress(RuntimeError):  # the server has stopped
            self._loop.call_soon_threadsafe(self._events.put_nowait, (index, event))

    def _is_behind(self) -> bool:
        if self._delivered - self._taken > MOST_UNSENT:
            self._pausing = True
        return self._pausing
