"""The one thread on which a model computes, with its pool and buffers.

Callers hand it tasks and wait. So any number of threads can share a model without locks, each gets its turn, and
a KeyboardInterrupt can only ever land in a caller, never halfway through a pass.
"""

import atexit
import contextlib
import os
import queue
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

from ternary.engine.generation import Generation
from ternary.engine.scheduler import Scheduler
from ternary.errors import ClosedError, TernaryError
from ternary.kernels.isa import Isa
from ternary.kernels.pool import Pool
from ternary.model.config import Config
from ternary.model.graph import Model
from ternary.model.head import Head
from ternary.model.weights import Weights

T = TypeVar("T")
_POLL_SECONDS = 0.2  # Windows delivers Ctrl-C only between waits
_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def receive(source: queue.SimpleQueue[T]) -> T:
    while True:
        with contextlib.suppress(queue.Empty):
            return source.get(timeout=_POLL_SECONDS)


@atexit.register
def _close_engines() -> None:
    """No kernel may still be running when the interpreter frees its code."""
    for engine in list(_engines):
        engine.close()


class Engine:
    def __init__(self, config: Config, weights: Weights, isa: Isa, threads: int, context: int, slots: int) -> None:
        self._process = os.getpid()
        self.pool = Pool(isa, threads)
        try:
            self.model, self.head = Model(config, weights, self.pool, context), Head(weights, self.pool)
            self.model.program.load(1)
            self.head.compile()
        except BaseException:
            self.pool.close()
            raise
        self._scheduler = Scheduler(self.model, self.head, slots)
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._closed = False
        self._accepting = threading.RLock()  # reentrant, as a signal handler may close the model
        self._thread = threading.Thread(target=self._work, name="ternary-engine", daemon=True)
        self._thread.start()
        _engines.add(self)

    @property
    def healthy(self) -> bool:
        """Whether work that is handed in will be done. Any thread may ask."""
        return not self._closed and self._thread.is_alive()

    def call(self, function: Callable[[], T]) -> T:
        # Not a Future: an interrupt can leave its lock held, but a SimpleQueue has no such moment.
        outcome: queue.SimpleQueue[list[T] | BaseException] = queue.SimpleQueue()

        def task() -> None:
            try:
                outcome.put([function()])
            except BaseException as error:
                outcome.put(error)

        self._submit(task)
        result = receive(outcome)
        if isinstance(result, BaseException):
            raise result
        return result[0]

    def start(self, *generations: Generation) -> None:
        self._submit(lambda: self._scheduler.add(generations))

    def stop(self) -> None:
        """Ask the threads to end. It never waits, since the garbage collector may call it on any thread."""
        self._closed = True
        self._tasks.put(None)

    def close(self) -> None:
        if self._process != os.getpid():  # a forked copy has no threads to stop
            return
        with self._accepting:
            self.stop()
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
