"""Replies onto the wire: one JSON value of any size, or server-sent events."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from itertools import islice

from starlette.types import Send

from ternary.errors import TernaryError
from ternary.server.errors import ApiError, as_api_error
from ternary.server.workers import Workers

_PART_BYTES = 1 << 20  # a longer reply is made as the client reads it
_PIECES_AT_ONCE = 1000  # of one event; only an echoed prompt's log-probabilities have more


async def send_json(send: Send, value: object, workers: Workers) -> None:
    started, part = False, bytearray()
    async for pieces in workers.turns(json_pieces(value)):
        part += "".join(pieces).encode()
        if len(part) > _PART_BYTES:
            if not started:
                await _start(send, {"content-type": "application/json"})
            await _write(send, bytes(part))
            started, part = True, bytearray()
    if not started:
        await _start(send, {"content-type": "application/json", "content-length": str(len(part))})
    await _write(send, bytes(part), more=False)


def json_pieces(value: object) -> Iterator[str]:
    """JSON in which an iterator is an array. One `json.dumps` of it all would hold the GIL throughout."""
    if isinstance(value, dict) and any(isinstance(item, dict | Iterator) for item in value.values()):
        for index, (key, item) in enumerate(value.items()):
            yield f"{', ' if index else '{'}{json.dumps(key)}: "
            yield from json_pieces(item)
        yield "}"
    elif isinstance(value, Iterator):
        yield "["
        for index, item in enumerate(value):
            if index:
                yield ", "
            yield from json_pieces(item)
        yield "]"
    else:
        yield json.dumps(value)


def event(value: object, name: str | None = None, large: bool = False) -> Iterator[str]:
    """A server-sent event. A large one comes in pieces."""
    yield f"event: {name}\ndata: " if name else "data: "
    yield from json_pieces(value) if large else [json.dumps(value, default=list)]
    yield "\n\n"


async def send_events(
    send: Send, events: AsyncIterator[Iterable[str]], failure: Callable[[ApiError], Iterable[str]]
) -> ApiError | None:
    """A stream that fails ends with what `failure` makes of the error, which is also returned."""
    await _start(send, {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"})
    try:
        async for each in events:
            pieces = iter(each)
            while text := "".join(islice(pieces, _PIECES_AT_ONCE)):
                await _write(send, text.encode())
                await asyncio.sleep(0)  # neither of the other waits lets go while there is a backlog
    except Exception as error:
        explained = as_api_error(error)
        await _write(send, "".join(failure(explained)).encode(), more=False)
        if not isinstance(error, ApiError | TernaryError):
            raise  # for the log
        return explained
    await _write(send, b"", more=False)
    return None


async def _start(send: Send, headers: dict[str, str]) -> None:
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": encoded})


async def _write(send: Send, data: bytes, more: bool = True) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": more})
