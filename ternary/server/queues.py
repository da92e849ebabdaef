"""From a request's arrival to its end: the upload, a place in a queue, and the client's going away."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send

from ternary.server.errors import ApiError
from ternary.server.request_log import OUTCOME

MAX_BODY_BYTES = 4 << 20
MAX_WAITING = 128  # requests beyond those being worked on
MAX_UPLOADS = 512
MAX_UPLOAD_BYTES = 256 << 20
_UPLOAD_SECONDS = 60
_UNREAD_SECONDS = 600
Handler = Callable[[bytes, Send], Coroutine[Any, Any, str | None]]  # it may return an outcome, for the log


class Uploads:
    """Bodies that are still arriving. When there are too many, the oldest ends, so they cannot keep others out."""

    def __init__(self) -> None:
        self._bodies: dict[asyncio.Timeout, bytearray] = {}

    async def read(self, request: Request) -> bytes:
        body, deadline = bytearray(), asyncio.timeout(_UPLOAD_SECONDS)
        _check_size(int(request.headers.get("content-length", 0)))
        try:
            async with deadline:
                self._bodies[deadline] = body
                self._make_room()
                async for chunk in request.stream():
                    body += chunk
                    _check_size(len(body))
                    self._make_room()
        except TimeoutError, ClientDisconnect:
            raise ApiError(408, "the request's body did not arrive in time") from None
        finally:
            self._bodies.pop(deadline, None)
        return bytes(body)

    def _make_room(self) -> None:
        while len(self._bodies) > MAX_UPLOADS or sum(map(len, self._bodies.values())) > MAX_UPLOAD_BYTES:
            oldest = next(iter(self._bodies))
            del self._bodies[oldest]
            if not oldest.expired():
                oldest.reschedule(0)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"the request's body is larger than the limit of {MAX_BODY_BYTES} bytes")


class Queue:
    """Places for requests that have arrived whole."""

    def __init__(self, working: int) -> None:
        self._places, self.taken = working + MAX_WAITING, 0

    def __enter__(self) -> None:
        if self.taken == self._places:
            raise ApiError(429, f"the queue is full: {MAX_WAITING} requests are waiting")
        self.taken += 1

    def __exit__(self, *error: object) -> None:
        self.taken -= 1


class Endpoint:
    """Runs a handler on a request's body, and cancels it when the client goes away or has long stopped reading."""

    def __init__(self, handler: Handler, uploads: Uploads, queue: Queue) -> None:
        self._handler, self._uploads, self._queue = handler, uploads, queue

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            timer = asyncio.get_running_loop().call_later(_UNREAD_SECONDS, work.cancel)
            try:
                await send(message)
            finally:
                timer.cancel()

        async def watch_client() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            work.cancel()

        body = await self._uploads.read(Request(scope, receive))
        with self._queue:
            work, watcher = asyncio.create_task(self._handler(body, send_in_time)), asyncio.create_task(watch_client())
            try:
                await asyncio.wait([work])
            finally:
                watcher.cancel()
                work.cancel()
        if outcome := "the client went away or stopped reading" if work.cancelled() else work.result():
            scope[OUTCOME] = outcome
