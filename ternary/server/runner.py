"""Listening, and stopping cleanly."""

import asyncio
import signal
import socket
import sys
from collections.abc import Callable
from types import FrameType

import uvicorn

from ternary.errors import TernaryError
from ternary.llm import LLM
from ternary.server.app import Service
from ternary.server.connection import Connection
from ternary.server.guard import Access
from ternary.server.request_log import in_background, logged
from ternary.server.settings import Settings

_GRACE_SECONDS = 3  # for running replies, once a signal asks the server to stop
# The engine takes the GIL many times a token, and by default would wait 5 ms each time for a thread that is parsing.
_SWITCH_SECONDS = 0.0002


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise TernaryError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def address(listener: socket.socket) -> str:
    """One that a browser on this computer can open."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def run_server(
    llm: LLM,
    listener: socket.socket,
    access: Access,
    settings: Settings,
    on_ready: Callable[[str], None],
    write_log: Callable[[str], None],
) -> None:
    engine = llm.loaded.engine()

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            on_ready(address(listener))

        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            if not self.should_exit:  # a second Ctrl-C would tear requests down with tracebacks
                super().handle_exit(sig, frame)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            # Closing the engine ends each unfinished reply with an error that its client can read.
            asyncio.get_running_loop().call_later(_GRACE_SECONDS, engine.close)
            await super().shutdown(sockets)

    # uvicorn raises the signal again once it has stopped, which would turn a clean stop into a killed process.
    signal.signal(signal.SIGTERM, lambda *_: None)
    sys.setswitchinterval(_SWITCH_SECONDS)
    with in_background(write_log) as write:
        config = uvicorn.Config(
            logged(access.guarded(Service(llm, settings).app), write),
            http=Connection,
            lifespan="off",
            ws="none",
            log_level="error",
            proxy_headers=False,
            timeout_graceful_shutdown=2 * _GRACE_SECONDS,
        )
        Server(config).run([listener])
