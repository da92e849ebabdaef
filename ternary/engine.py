"""The one thread on which a model computes, with its pool and buffers.

Callers hand it tasks and wait. So any number of threads can share a model without locks, each gets its turn, and
a KeyboardInterrupt can only ever land in a caller, never halfway through a pass.
"""

import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from ternary.config import Config
from ternary.errors import ClosedError, TernaryError
from ternary.generation.scheduler import Scheduler
from ternary.generation.sequence import Generation
from ternary.head import Head
from ternary.kernels.isa import Isa
from ternary.kernels.pool import Pool
from ternary.model import Model
from ternary.weights import Weights

T = TypeVar("T")
POLL_SECONDS = 0.2  # Windows delivers Ctrl-C only between waits


class Engine:
    def __init__(self, config: Config, weights: Weights, isa: Isa, threads: int, context: int, slots: int) -> None:
        self.process = os.getpid()
        self.pool = Pool(isa, threads)
        self.model = Model(config, weights, self.pool, context)
        self.head = Head(weights, self.pool)
        self.model.program.load(1)
        self.head.compile()
        self._scheduler = Scheduler(self.model, self.head, slots)
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._closed = False
        self._accepting = threading.RLock()  # a finalizer may close the engine while this thread holds it
        self._thread = threading.Thread(target=self._work, name="ternary-engine", daemon=True)
        self._thread.start()

    def call(self, function: Callable[[], T]) -> T:
        future: Future[T] = Future()

        def task() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

        self._submit(task)
        while not wait([future], POLL_SECONDS).done:
            pass
        return future.result()

    def start(self, *generations: Generation) -> None:
        self._submit(lambda: self._scheduler.add(generations))

    def close(self) -> None:
        if self.process != os.getpid():  # a forked copy has no threads to stop
            return
        with self._accepting:
            self._closed = True
            self._tasks.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _submit(self, task: Callable[[], None]) -> None:
        if threading.current_thread() is self._thread:
            raise TernaryError("a sampling stage cannot call the model that is running it")
        with self._accepting:
            if self._closed:
                raise ClosedError
            self._tasks.put(task)

    def _work(self) -> None:
        """Tasks that are waiting take turns with steps of generation."""
        while True:
            for _ in range(self._tasks.qsize() if self._scheduler.busy else 1):
                if (task := self._tasks.get()) is None:
                    self._scheduler.abort(ClosedError("the model was closed during generation"))
                    self.pool.close()
                    return
                task()
                del task  # it may hold the last reference to a model that is no longer used
            if self._scheduler.busy:
                self._scheduler.step()
