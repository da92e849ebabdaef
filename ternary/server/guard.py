"""Who may call."""

import hmac
import ipaddress
from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ternary.errors import TernaryError
from ternary.server.chat_page import PAGE_FILES
from ternary.server.errors import ApiError

_WITHOUT_KEY = {"/health", "/v1/health", *PAGE_FILES}
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class Access:
    """On loopback, a web page in the user's browser is the threat, so foreign Host and Origin headers are refused.

    Elsewhere the key keeps callers out, and `origins` only says which pages get CORS.
    """

    def __init__(
        self, host: str, api_key: str | None = None, origins: Sequence[str] = (), hosts: Sequence[str] = ()
    ) -> None:
        self.on_loopback, self._api_key = is_loopback(host), api_key
        self._origins, self._hosts = set(map(_read_origin, origins)), set(map(_read_host, hosts))
        if not api_key and not self.on_loopback:
            raise TernaryError(f"other computers could reach {host!r}, so listening there needs --api-key")

    def guarded(self, app: ASGIApp) -> ASGIApp:
        """In this order, a browser's preflight needs no key, and a page can read that its key is wrong."""
        return _checked(_Cors(_checked(app, self._check_key), self._admits_origin), self._check_caller)

    def _admits_origin(self, origin: str) -> bool:
        return is_loopback(_host_of(origin)) or not self._origins.isdisjoint({origin.lower(), "*"})

    def _check_caller(self, headers: Headers, path: str) -> None:
        if not self.on_loopback:
            return
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        name = _host_of(f"//{host}")
        if not is_loopback(name) and self._hosts.isdisjoint({name, "*"}):
            raise ApiError(403, "the Host header must name this computer, such as localhost; --allow-host adds a name")
        is_our_page = origin in (f"http://{host}", f"https://{host}")
        if origin is not None and not is_our_page and not self._admits_origin(origin):
            raise ApiError(403, "the Origin header must name this computer, such as localhost; --allow-origin adds one")

    def _check_key(self, headers: Headers, path: str) -> None:
        if self._api_key and path not in _WITHOUT_KEY:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode("latin-1"), self._api_key.encode()):
                raise ApiError(401, "the API key is missing or wrong: send `Authorization: Bearer KEY`")


class _Cors(CORSMiddleware):
    def __init__(self, app: ASGIApp, admits: Callable[[str], bool]) -> None:
        super().__init__(app, allow_methods=["GET", "POST"], allow_headers=["*"], expose_headers=["Retry-After"])
        self._admits = admits

    def is_allowed_origin(self, origin: str) -> bool:
        return self._admits(origin)


def _checked(app: ASGIApp, check: Callable[[Headers, str], None]) -> ASGIApp:
    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            check(Headers(scope=scope), scope["path"])
        except ApiError as error:
            return await error.response()(scope, receive, send)
        await app(scope, receive, send)

    return checked


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _host_of(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None


def _read_origin(given: str) -> str:
    """As a browser sends it."""
    origin = given.lower().removesuffix("/")
    scheme, _, place = origin.partition("://")
    if origin not in ("*", "null") and (not _host_of(origin) or not set(place).isdisjoint("/*?#@, ")):
        raise TernaryError(f"--allow-origin takes one origin, such as https://example.com:8443, or *, not {given!r}")
    return origin.removesuffix(_DEFAULT_PORTS.get(scheme, ""))


def _read_host(given: str) -> str:
    name = _host_of(f"//{given}")
    if not name or (given != "*" and not set(given).isdisjoint("/*?#@, ")):
        raise TernaryError(f"--allow-host takes one name, such as chat.example.com, or *, not {given!r}")
    return name
