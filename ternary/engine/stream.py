"""The caller's side of a generation: waiting for it, or reading it as it comes."""

import os
import queue
from collections.abc import Callable, Iterator
from typing import Self

from ternary.engine.generation import Generation
from ternary.engine.results import Event, Paused, Progress, Result
from ternary.engine.thread import receive
from ternary.errors import TernaryError

_MOST_UNREAD = 16


class Stream(Iterator[str]):
    """Pieces of the answer's text. Once they end, `result` is set.

    Generation runs only a little ahead of the reader, and stops when the stream is closed or dropped.
    """

    def __init__(self, generation: Generation, start: Callable[[Generation], None]) -> None:
        self.result: Result | None = None
        self.dropped_messages = generation.dropped_messages
        self._generation = generation
        self._start: Callable[[Generation], None] | None = start  # it also keeps the model alive
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._process = os.getpid()
        events = self._events  # not `self`, which the engine would then keep from being dropped
        generation.listener, generation.reader_is_behind = events.put, lambda: events.qsize() >= _MOST_UNREAD

    def __next__(self) -> str:
        while progress := self._next_progress():
            if progress.text:
                return progress.text
        raise StopIteration

    def events(self) -> Iterator[Progress]:
        """Every report in place of only the text: also reasoning, tool calls and log-probabilities."""
        return iter(self._next_progress, None)

    def wait(self) -> Result:
        """Skip the rest of the text, and give the result."""
        for _ in self:
            pass
        if self.result is None:
            raise TernaryError("the stream was closed before it ended")
        return self.result

    def close(self) -> None:
        self._start = None
        self._generation.cancel()
        self._events.put(None)  # wakes a reader on another thread

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _next_progress(self) -> Progress | None:
        try:
            while start := self._start:
                event = self._next_event()
                if isinstance(event, BaseException):
                    raise event
                if isinstance(event, Result):
                    self.result = event
                    break
                if isinstance(event, Paused):
                    start(self._generation)
                if isinstance(event, Progress):
                    return event
        except BaseException:
            self.close()
            raise
        self.close()
        return None

    def _next_event(self) -> Event | None:
        if self._process != os.getpid():
            raise TernaryError("a stream cannot be continued after a fork")
        return receive(self._events)
