"""Builds unary replies, and the headers that they share with streams."""

import urllib.parse
from contextvars import ContextVar

import msgspec
from aiohttp import web

CORS_HEADERS: ContextVar[dict[str, str]] = ContextVar("cors_headers")
"""Left by the CORS middleware for a stream, which sends its headers before that middleware sees it."""
RATE_LIMIT_HEADERS = web.RequestKey("rate_limit_headers", dict)
"""For the reply, whatever that turns out to be."""


def bytes_response(body: bytes, content_type: str, status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, headers=content_type_header(content_type))


def json_response(value: object, status: int = 200) -> web.Response:
    return bytes_response(msgspec.json.encode(value), "application/json", status)


def content_type_header(content_type: str) -> dict[str, str]:
    """The value may be an engine's, so it is left out unless a header can hold it."""
    return {"Content-Type": content_type} if content_type and content_type.isprintable() else {}


def model_header(model: str) -> dict[str, str]:
    """Says which model answered a model name. What a header cannot hold is percent-encoded."""
    return {"X-Fabric-Model": urllib.parse.quote(model, safe="/:@+=")} if model else {}


def job_headers(job_id: str) -> dict[str, str]:
    """OpenAI's clients show `X-Request-Id` on their results and errors."""
    return {"X-Fabric-Job-Id": job_id, "X-Request-Id": job_id}
