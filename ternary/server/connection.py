"""uvicorn's HTTP connection, with a limit on the wait for a request's headers."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

_HEADER_SECONDS = 30


class Connection(H11Protocol):
    """uvicorn's own keep-alive timer starts only after a reply, and stops at the next byte."""

    _deadline: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._wait_for_headers()

    def on_response_complete(self) -> None:
        self._deadline.cancel()
        self._wait_for_headers()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(exc)

    def _wait_for_headers(self) -> None:
        last_request = self.cycle

        def close_if_waiting() -> None:
            if self.cycle is last_request:
                self.transport.close()

        self._deadline = self.loop.call_later(_HEADER_SECONDS, close_if_waiting)
