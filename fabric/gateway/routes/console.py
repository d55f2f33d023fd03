"""Serves the web console's files. They hold no data, so they need no key."""

import functools
import gzip
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

import fabric
from fabric.gateway.errors import UnknownRoute

_FOLDER = Path(fabric.__file__).with_name("console")
_PAGE = "index.html"
_HASHED = "assets/"  # each file there has a hash of its content in its name
# Not from `mimetypes`, which on Windows reads the registry, where scripts may be plain text.
_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".svg": "image/svg+xml",
    ".png": "image/png",
    ".woff2": "font/woff2",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; font-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Vary": "Accept-Encoding",
}


class _File(NamedTuple):
    content_type: str
    content: bytes
    gzipped: bytes


def routes() -> list[web.RouteDef]:
    return [web.get("/console", serve), web.get("/console/{path:.*}", serve)]


async def serve(request: web.Request) -> web.Response:
    """Any path that is no file gets the page, whose script shows the screen for it."""
    path = request.match_info.get("path", "")
    if path not in _names():
        if path.startswith(_HASHED) or _PAGE not in _names():
            raise UnknownRoute("The console has no such file. Load its page again")
        path = _PAGE
    file = _load(path)
    caching = "public, max-age=31536000, immutable" if path.startswith(_HASHED) else "no-cache"
    headers = _HEADERS | {"Content-Type": file.content_type, "Cache-Control": caching}
    if "gzip" in request.headers.get("Accept-Encoding", ""):
        return web.Response(body=file.gzipped, headers=headers | {"Content-Encoding": "gzip"})
    return web.Response(body=file.content, headers=headers)


@functools.cache
def _names() -> frozenset[str]:
    return frozenset(path.relative_to(_FOLDER).as_posix() for path in _FOLDER.rglob("*") if path.is_file())


@functools.cache
def _load(name: str) -> _File:
    content = (_FOLDER / name).read_bytes()
    content_type = _TYPES.get(Path(name).suffix, "text/plain; charset=utf-8")
    return _File(content_type, content, gzip.compress(content, compresslevel=5))
