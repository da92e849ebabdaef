"""Embedding requests, which share the engine with completions."""

import asyncio
import base64
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, TypeVar, cast

import numpy as np

from ternary.engine.thread import Engine
from ternary.errors import translated_errors
from ternary.evaluation import vectors
from ternary.model.graph import BATCH_TOKENS
from ternary.server.parsing import Embedding

T = TypeVar("T")


class Embedder:
    """Requests take turns, a piece at a time. Those of one pass have a thread to themselves."""

    def __init__(self, engine: Engine, generating: Callable[[], bool]) -> None:
        self._engine, self._generating = engine, generating
        self._small, self._large = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._passes = ThreadPoolExecutor(1)  # one at a time and in order, which a lock does not promise

    async def embed(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        thread = self._small if sum(map(len, inputs)) <= BATCH_TOKENS else self._large
        engine, found = _SharedEngine(self._engine, self._passes, self._generating), list[np.ndarray]()
        try:
            for piece in _pieces(inputs):
                found.extend(await asyncio.get_running_loop().run_in_executor(thread, _embed, engine, piece))
        finally:
            engine.dropped.set()
        return found


class _SharedEngine:
    """The engine for one request: it runs no pass once that is dropped, and leaves generation half of the time."""

    def __init__(self, engine: Engine, passes: ThreadPoolExecutor, generating: Callable[[], bool]) -> None:
        self._engine, self._passes, self._generating = engine, passes, generating
        self.dropped = threading.Event()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def call(self, function: Callable[[], T]) -> T:
        def timed() -> tuple[T, float]:
            started = time.perf_counter()
            return function(), time.perf_counter() - started

        def turn() -> T:
            if self.dropped.is_set():
                raise CancelledError
            result, seconds = self._engine.call(timed)
            if self._generating():
                self.dropped.wait(seconds)
            return result

        return self._passes.submit(turn).result()


@translated_errors()
def _embed(engine: _SharedEngine, piece: list[np.ndarray]) -> np.ndarray:
    return vectors.embed(cast(Engine, engine), [ids.tolist() for ids in piece], "mean", normalize=True)


def _pieces(inputs: list[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """Runs of inputs that fit in one pass, or a longer input alone."""
    start = tokens = 0
    for index, ids in enumerate(inputs):
        if tokens and tokens + len(ids) > BATCH_TOKENS:
            yield inputs[start:index]
            start, tokens = index, 0
        tokens += len(ids)
    yield inputs[start:]


def embedding_reply(job: Embedding, found: list[np.ndarray], name: str) -> dict[str, object]:
    def item(index: int, vector: np.ndarray) -> dict[str, object]:
        value = base64.b64encode(vector.astype("<f4").tobytes()).decode() if job.as_base64 else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": value}

    tokens = sum(map(len, job.inputs))
    data = (item(index, vector) for index, vector in enumerate(found))
    return {"object": "list", "data": data, "model": name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
