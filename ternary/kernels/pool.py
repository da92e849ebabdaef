"""The threads that run programs. Workers spin briefly between programs, then sleep."""

import contextlib
import ctypes
import sys
import threading
from array import array

from ternary.kernels import loader, memory, records
from ternary.kernels.isa import Isa

# Numba's calling convention: room for a result, room for an exception, then the arguments. ctypes releases the GIL.
_Native = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 4)
_SCRATCH_BYTES = records.WORK_BYTES + records.FOLLOWER_BYTES


def system_function(name: str) -> int:
    library = ctypes.CDLL("kernel32" if sys.platform == "win32" else None)
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


class _Thread:
    """One thread's record and scratch memory."""

    def __init__(self, threads: int, leader: bool) -> None:
        self._memory = memory.zeros(2 * records.CACHE_LINE + records.PRIVATE_BYTES + _SCRATCH_BYTES)
        self.address = memory.address(self._memory)
        self.record = record = self._memory[: records.THREAD.itemsize].view(records.THREAD)
        record["private"] = self.address + 2 * records.CACHE_LINE
        record["work"] = record["private"] + records.PRIVATE_BYTES
        record["threads"], record["last_run"] = threads, -1 if leader else 0
        record["share"] = records.EVEN_SHARE
        self.result_address = self.address + records.CACHE_LINE
        self.asleep = threading.Lock()
        self.asleep.acquire()

    def wake(self) -> None:
        if self.asleep.locked():
            self.asleep.release()


class Pool:
    """Runs programs one after another; the calling thread is one of its `threads`."""

    def __init__(self, isa: Isa, threads: int) -> None:
        self.isa, self.threads = isa, threads
        self._execute = _Native(loader.load("executor", isa))
        control = memory.zeros(1, records.CONTROL)
        control["yield_cpu"] = system_function("SwitchToThread" if sys.platform == "win32" else "sched_yield")
        self._control, self._control_address = memory.structures(control)[0], memory.address(control)
        self._queue = array("q")  # of QUEUED records
        self._leader = _Thread(threads, leader=True)
        self._workers: dict[_Thread, threading.Thread] = {}
        self._closed = False
        with contextlib.suppress(RuntimeError):  # at the system's limit on threads, fewer do the same work
            for _ in range(threads - 1):
                worker = _Thread(threads, leader=False)
                thread = threading.Thread(target=self._serve, args=(worker,), name="ternary", daemon=True)
                thread.start()
                self._workers[worker] = thread

    @property
    def picked_bytes(self) -> int:
        """All that kernels have read so far of the matrices that are stored in lines."""
        return sum(int(thread.record["picked_bytes"][0]) for thread in (self._leader, *self._workers))

    def start(self, steps: range) -> None:
        """Workers begin while the caller goes on. Nothing that the steps use may be touched until `finish`.

        They are given by their addresses, since asking an array for its own is slow once the caches have been emptied.
        """
        is_first = not self._queue
        self._queue.extend((steps.start, len(steps)))
        if is_first and self._workers:
            self._lead(0)

    def finish(self) -> None:
        """Take part in all that has been started, until it is done."""
        if self._queue:
            self._lead(len(self._queue) // 2)
            del self._queue[:]

    def run(self, steps: range) -> None:
        self._queue.extend((steps.start, len(steps)))
        self.finish()

    def close(self) -> None:
        self._closed = True
        for worker in self._workers:
            worker.wake()
        for thread in self._workers.values():
            thread.join()

    def _lead(self, programs: int) -> None:
        self._control.queue, self._control.queued = self._queue.buffer_info()[0], programs
        for worker in self._workers:
            worker.wake()
        self._enter(self._leader)

    def _enter(self, thread: _Thread) -> None:
        self._execute(thread.result_address, thread.result_address, self._control_address, thread.address)

    def _serve(self, worker: _Thread) -> None:
        while worker.asleep.acquire() and not self._closed:
            self._enter(worker)
