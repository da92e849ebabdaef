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
from typing import NamedTuple

from ternary.engine.generation import Generation
from ternary.engine.scheduler import Scheduler
from ternary.errors import ClosedError, TernaryError
from ternary.kernels.isa import Isa
from ternary.kernels.pool import Pool
from ternary.model.config import Config
from ternary.model.graph import Model
from ternary.model.head import Head
from ternary.model.weights import Weights

_POLL_SECONDS = 0.2  # Windows delivers Ctrl-C only between waits
_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


class _Task(NamedTuple):
    run: Callable[[], None]
    fail: Callable[[BaseException], None]  # tells the caller, if `run` raises or is never called


def receive[T](source: queue.SimpleQueue[T]) -> T:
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
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._closed = False
        self._accepting = threading.RLock()  # reentrant, as a signal handler may close the model
        self.pool = Pool(isa, threads)
        try:
            self.model = Model(config, weights, self.pool, context)
            self.head = Head(weights, self.pool, self.model.hidden)
            self.model.program.schedule(1)
            self.head.compile()
            self._scheduler = Scheduler(self.model, self.head, slots, self._tasks.empty)
            self._start_thread()
        except BaseException:
            self.stop()
            self.pool.close()
            raise
        _engines.add(self)

    @property
    def healthy(self) -> bool:
        """Whether work that is handed in will be done. Any thread may ask."""
        return not self._closed and self._thread.is_alive()

    def call[T](self, function: Callable[[], T]) -> T:
        # Not a Future: an interrupt can leave its lock held, but a SimpleQueue has no such moment.
        outcome: queue.SimpleQueue[list[T] | BaseException] = queue.SimpleQueue()
        self._submit(_Task(lambda: outcome.put([function()]), outcome.put))
        result = receive(outcome)
        if isinstance(result, BaseException):
            raise result
        return result[0]

    def start(self, *generations: Generation) -> None:
        def fail(error: BaseException) -> None:
            for generation in generations:
                generation.fail(error)

        self._submit(_Task(lambda: self._scheduler.add(generations), fail))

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

    def _start_thread(self) -> None:
        self._thread = threading.Thread(target=self._work, name="ternary-engine", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:
            raise TernaryError(f"the system is out of threads or of memory ({error})") from None

    def _submit(self, task: _Task) -> None:
        if threading.current_thread() is self._thread:
            raise TernaryError("a sampling stage cannot call the model that is running it")
        with self._accepting:
            if self._closed:
                raise ClosedError
            self._tasks.put(task)

    def _work(self) -> None:
        """However this thread ends, every caller is told."""
        try:
            while self._take_turn():
                pass
        finally:
            with self._accepting:
                self._closed = True
            while not self._tasks.empty():
                if task := self._tasks.get():
                    task.fail(ClosedError())
            self._scheduler.abort(ClosedError("the model was closed during generation"))
            self.pool.close()

    def _take_turn(self) -> bool:
        """The tasks that are waiting, then a step of generation. False once the engine is to stop."""
        for _ in range(self._tasks.qsize() if self._scheduler.busy else 1):
            if (task := self._tasks.get()) is None:
                return False
            try:
                task.run()
            except BaseException as error:
                task.fail(error)
            del task  # it may hold the last reference to a model that is no longer used
        if self._scheduler.busy:
            try:
                self._scheduler.step()
            except BaseException as error:
                self._scheduler.abort(error)
        return True
