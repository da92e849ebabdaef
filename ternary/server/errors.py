"""Errors in OpenAI's shape."""

import json
from typing import Any

from starlette.responses import JSONResponse

from ternary.errors import ClosedError, ContextError, ModelError, TernaryError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()  # ASCII, since a request's lone surrogates may be quoted back


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = {"error": {"message": message[:1000], "type": kind, "param": param and param[:100], "code": code}}

    def response(self) -> Json:
        return Json(self.body, self.status, _HEADERS.get(self.status))


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ContextError):
        return ApiError(400, str(error), code="context_length_exceeded")
    if isinstance(error, TernaryError):
        return ApiError(
            503 if isinstance(error, ClosedError) else 500 if isinstance(error, ModelError) else 400, str(error)
        )
    return ApiError(500, "the server failed; its log has the cause")
