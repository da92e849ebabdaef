"""Who may call, and how much they may send."""

import asyncio
import hmac
import ipaddress
import json
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from ternary.server.errors import ApiError

MAX_BODY_BYTES = 4 << 20
MAX_WAITING = 128  # requests beyond those being generated
_BODY_SECONDS = 60


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class Guard:
    """On loopback, a web page in the user's browser is the threat, so its Host and Origin headers are refused."""

    def __init__(self, app: ASGIApp, on_loopback: bool, api_key: str | None, slots: int) -> None:
        self._app, self._on_loopback, self._api_key = app, on_loopback, api_key
        self._room = slots + MAX_WAITING

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_work = scope["method"] == "POST"
        try:
            self._check(Headers(scope=scope), scope["path"])
            if is_work and not self._room:
                raise ApiError(429, f"the queue is full: {MAX_WAITING} requests are waiting")
        except ApiError as error:
            return await error.response()(scope, receive, send)
        self._room -= is_work
        try:
            await self._app(scope, receive, send)
        finally:
            self._room += is_work

    def _check(self, headers: Headers, path: str) -> None:
        if self._on_loopback:
            for name, prefix in (("Host", "//"), ("Origin", "")):
                if name in headers and not is_loopback(_host_of(prefix + headers[name])):
                    raise ApiError(403, f"the {name} header must name this computer, such as localhost")
        if self._api_key and path != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode("latin-1"), self._api_key.encode()):
                raise ApiError(401, "the API key is missing or wrong: send `Authorization: Bearer KEY`")


def _host_of(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None


async def read_json(request: Request) -> dict[str, Any]:
    """The body's fields, without those that are null."""
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            chunks = request.stream()
            while max(declared, len(body)) <= MAX_BODY_BYTES and (chunk := await anext(chunks, b"")):
                body += chunk
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, "the request's body did not arrive") from None
    if max(declared, len(body)) > MAX_BODY_BYTES:
        raise ApiError(413, f"the request's body is larger than the limit of {MAX_BODY_BYTES} bytes")
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the request's body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the request's body must be a JSON object")
    return {name: value for name, value in fields.items() if value is not None}
