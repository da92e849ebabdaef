"""The chat page's files. They hold no secret, so they need no API key."""

from importlib.resources import files

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/index.html": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def page_file(request: Request) -> Response:
    name, media_type = PAGE_FILES[request.scope["path"]]
    path = files(__package__) / "page" / name
    if not path.is_file():
        raise HTTPException(404)
    return Response(path.read_bytes(), headers=_HEADERS, media_type=media_type)
