"""A fork waits while other threads prepare requests.

A child would inherit whatever locks they hold, such as those of an import or a cached property, and wait for ever.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator

_local = threading.local()
_registering = threading.RLock()
_locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()  # one a thread, so none waits for another
_held: list[threading.RLock] = []


@contextlib.contextmanager
def forks_wait() -> Iterator[None]:
    if not hasattr(_local, "lock"):
        with _registering:
            _locks.add(lock := threading.RLock())
            _local.lock = lock
    with _local.lock:
        yield


def _acquire() -> None:
    _registering.acquire()
    for lock in list(_locks):
        lock.acquire()
        _held.append(lock)


def _release() -> None:
    while _held:
        _held.pop().release()
    _registering.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire, after_in_parent=_release, after_in_child=_release)
