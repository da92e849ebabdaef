"""Work that takes passes of its own beside generation: embeddings, and the scores of an echoed prompt."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from typing import Any, cast

from ternary.engine.thread import Engine
from ternary.errors import translated_errors
from ternary.model.graph import BATCH_TOKENS


class Sharing:
    """Requests take turns, a piece at a time. Those of one pass have a thread to themselves."""

    def __init__(self, generator: Engine, generating: Callable[[], bool]) -> None:
        self._generator, self._generating = generator, generating
        self._small, self._large = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._passes = ThreadPoolExecutor(1)  # one at a time and in order, which a lock does not promise

    async def map[P, T](
        self, engine: Engine, work: Callable[[Engine, P], T], pieces: Iterable[P], tokens: int
    ) -> list[T]:
        """work(engine, piece) for each piece of a request that has so many tokens in all."""
        thread, dropped = self._small if tokens <= BATCH_TOKENS else self._large, threading.Event()
        shared = cast(Engine, _SharedEngine(engine, partial(self._call, engine, dropped)))
        loop, translated = asyncio.get_running_loop(), translated_errors()(work)
        try:
            return [await loop.run_in_executor(thread, translated, shared, piece) for piece in pieces]
        finally:
            dropped.set()

    def _call[T](self, engine: Engine, dropped: threading.Event, function: Callable[[], T]) -> T:
        """Runs no pass once the request is dropped, and leaves generation half of the time."""

        def timed() -> tuple[T, float]:
            started = time.perf_counter()
            # The generator waits for a second model's pass, or their threads would compete for the same cores.
            result = function() if engine is self._generator else engine.call(function)
            return result, time.perf_counter() - started

        def turn() -> T:
            if dropped.is_set():
                raise CancelledError
            result, seconds = self._generator.call(timed)
            if self._generating():
                dropped.wait(seconds)
            return result

        return self._passes.submit(turn).result()


class _SharedEngine:
    """An engine with another `call`."""

    def __init__(self, engine: Engine, call: Callable[[Callable[[], Any]], Any]) -> None:
        self._engine, self.call = engine, call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)
