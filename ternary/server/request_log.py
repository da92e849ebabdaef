"""One line for each request, with nothing of its body, query or headers, nor an error that may quote them."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

OUTCOME = "ternary.outcome"  # the key in a request's scope under which an endpoint says what it did
_MOST_UNWRITTEN = 1000
_LAST_LINES_SECONDS = 3


def logged(app: ASGIApp, write: Callable[[str], None]) -> ASGIApp:
    async def logged_app(scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), "-"

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await app(scope, receive, noting_status)
        finally:
            request = f"{scope['method'][:10]} {quote(scope['path'][:80], errors='replace')}"
            line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {request} {status} {time.perf_counter() - started:.2f} s"
            write(f"{line}, {scope[OUTCOME]}" if OUTCOME in scope else line)

    return logged_app


@contextlib.contextmanager
def in_background(write: Callable[[str], None]) -> Iterator[Callable[[str], None]]:
    """A `write` that never waits. When nobody reads the log, lines are dropped and requests go on."""
    lines = queue.SimpleQueue[str | None]()

    def put(line: str) -> None:
        if lines.qsize() < _MOST_UNWRITTEN:
            lines.put(line)

    def work() -> None:
        while (line := lines.get()) is not None:
            write(line)

    thread = threading.Thread(target=work, name="ternary-log", daemon=True)
    thread.start()
    try:
        yield put
    finally:
        lines.put(None)
        thread.join(_LAST_LINES_SECONDS)
