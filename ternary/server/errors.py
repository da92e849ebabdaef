"""Errors in OpenAI's shape."""

import json
from typing import Any

from starlette.responses import JSONResponse

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()  # ASCII, since a request's lone surrogates may be quoted back


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = {"error": {"message": message[:1000], "type": kind, "param": param and param[:100], "code": None}}

    def response(self) -> Json:
        return Json(self.body, self.status, {"Retry-After": "1"} if self.status == 429 else None)
