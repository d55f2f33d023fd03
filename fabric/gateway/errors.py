"""How an error looks over HTTP: a true status before the first output, an error event after it."""

import math
import re
from typing import ClassVar

from aiohttp import web

from fabric.bus.admission import JobTooLarge
from fabric.bus.versions import UpgradeRequired
from fabric.core.budgets import BudgetSpent
from fabric.errors import (
    BusUnavailable,
    EngineError,
    FabricError,
    InvalidRequest,
    JobCancelled,
    JobNotFound,
    JobTimeout,
    QueueFull,
    StreamInterrupted,
    UnknownModel,
)
from fabric.gateway.responses import bytes_response, json_response
from fabric.protocol import routes, sse
from fabric.protocol.apis import api_for
from fabric.protocol.base import error_type


class GatewayError(FabricError):
    """An error that only exists over HTTP."""

    status: ClassVar[int]


class Unauthorized(GatewayError):
    status, code = 401, "invalid_api_key"


class Forbidden(GatewayError):
    status, code = 403, "forbidden"


class UnknownRoute(GatewayError):
    status, code = 404, "unknown_route"


class MethodNotAllowed(GatewayError):
    status, code = 405, "method_not_allowed"

    def __init__(self, allowed: list[str]) -> None:
        super().__init__(f"This route takes {' or '.join(allowed)}")
        self.allowed = allowed


class RequestTimeout(GatewayError):
    status, code = 408, "request_timeout"


class RequestTooLarge(GatewayError):
    status, code = 413, "request_too_large"


class UnsupportedEncoding(GatewayError):
    status, code = 415, "unsupported_encoding"


class RateLimited(GatewayError):
    status, code = 429, "rate_limit_exceeded"

    def __init__(self, message: str, retry_after: float = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class InternalError(GatewayError):
    status = 500


class ShuttingDown(GatewayError):
    status, code = 503, "shutting_down"


_STATUSES: dict[type[FabricError], int] = {
    JobTooLarge: 413,
    InvalidRequest: 400,
    UnknownModel: 404,
    JobNotFound: 404,
    JobCancelled: 410,  # not 409, which OpenAI's clients retry
    QueueFull: 429,
    StreamInterrupted: 502,
    BusUnavailable: 503,
    UpgradeRequired: 503,
    JobTimeout: 504,
}
_OWN_ERRORS = (BusUnavailable, GatewayError, UpgradeRequired)
_REDIS_ADDRESS = re.compile(r"\bRedis at \S*[^\s.,:]")


def routing_error(request: web.Request, error: web.HTTPException) -> FabricError:
    """The router's 404 or 405 as one of our own errors."""
    if isinstance(error, web.HTTPMethodNotAllowed):
        return MethodNotAllowed(sorted(error.allowed_methods))
    path, served = request.rel_url.raw_path, (*routes.STANDARD, "/v1/models", "/v1/files", "/v1/batches")
    if f"/v1{path}" in served:
        hint = "An OpenAI client's base URL ends in /v1"
    elif path.startswith("/v1/v1/") and path.removeprefix("/v1") in served:
        hint = "An Anthropic client's base URL does not end in /v1"
    else:
        hint = f"It serves {', '.join(served)}, /console and the routes in /openapi.json"
    return UnknownRoute(f"This gateway has no route {path[:256]!r}. {hint}")


def status_of(error: FabricError) -> int:
    if isinstance(error, GatewayError | EngineError):
        return error.status if error.status >= 400 else 502
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return status
    return status_of(error.__cause__) if isinstance(error.__cause__, FabricError) else 500


def public_message(error: FabricError) -> str:
    """The message for a tenant, who must not learn where Redis is or as whom the gateway logs in."""
    if isinstance(error, BusUnavailable):
        return "Redis is unavailable. Try again"
    return _REDIS_ADDRESS.sub("Redis", str(error))


def error_response(error: FabricError, route: str) -> web.Response:
    """The reply for an error that comes before the status line. An engine's own error passes unchanged."""
    status, api = status_of(error), api_for(route)
    if isinstance(error, EngineError) and error.content and not sse.is_stream(error.content_type):
        response = bytes_response(error.content, error.content_type, status)
    elif event := _engine_event(error, route):
        response = bytes_response(sse.payload(event) or b"", "application/json", status)
    else:
        response = json_response(api.error_body(_error_object(error)), status)

    if isinstance(error, MethodNotAllowed):
        response.headers["Allow"] = ", ".join(error.allowed)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if status in (429, 503):
        response.headers["Retry-After"] = str(math.ceil(getattr(error, "retry_after", None) or 1))
    # The official clients retry every 5xx twice, which would triple the attempts that the job has had.
    passing = status == 429 or (status in (408, 503) and isinstance(error, _OWN_ERRORS))
    if isinstance(error, BudgetSpent) or not passing:
        response.headers["X-Should-Retry"] = "false"
    return response


def error_event(error: FabricError, route: str, last: bytes) -> bytes:
    """The SSE event that ends a stream with the error. `last` is the output that was sent before it."""
    return _engine_event(error, route) or api_for(route).error_event(_error_object(error), last)


def _error_object(error: FabricError) -> dict[str, object]:
    kind = error_type(status_of(error))
    return {"message": public_message(error), "type": kind, "param": None, "code": error.code}


def _engine_event(error: FabricError, route: str) -> bytes | None:
    """The engine's own error event, if it sent one that this route's clients will recognise."""
    if isinstance(error, EngineError) and sse.is_stream(error.content_type):
        return error.content if api_for(route).is_error_event(error.content) else None
    return None
