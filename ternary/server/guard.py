"""Who may call."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ternary.server.chat_page import PAGE_FILES
from ternary.server.errors import ApiError


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class Guard:
    """On loopback, a web page in the user's browser is the threat, so its Host and Origin headers are refused."""

    def __init__(self, app: ASGIApp, on_loopback: bool, api_key: str | None) -> None:
        self._app, self._on_loopback, self._api_key = app, on_loopback, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check(Headers(scope=scope), scope["path"])
        except ApiError as error:
            return await error.response()(scope, receive, send)
        await self._app(scope, receive, send)

    def _check(self, headers: Headers, path: str) -> None:
        if self._on_loopback:
            for name, prefix in (("Host", "//"), ("Origin", "")):
                if name in headers and not is_loopback(_host_of(prefix + headers[name])):
                    raise ApiError(403, f"the {name} header must name this computer, such as localhost")
        if self._api_key and path != "/health" and path not in PAGE_FILES:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode("latin-1"), self._api_key.encode()):
                raise ApiError(401, "the API key is missing or wrong: send `Authorization: Bearer KEY`")


def _host_of(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None
