"""How an error looks over HTTP: a true status before the first output, an error event after it."""

import math
import re
from typing import TYPE_CHECKING, ClassVar

import msgspec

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
from fabric.protocol import routes, sse
from fabric.protocol.answer import loads_object

if TYPE_CHECKING:
    from fabric.gateway.exchange import Exchange


class Refused(FabricError):
    """A request that the gateway itself turns away."""

    status: ClassVar[int]


class Unauthorized(Refused):
    status, code = 401, "invalid_api_key"


class Forbidden(Refused):
    status, code = 403, "forbidden"


class NoSuchRoute(Refused):
    status, code = 404, "unknown_route"


class WrongMethod(Refused):
    status, code = 405, "method_not_allowed"


class TooSlow(Refused):
    status, code = 408, "request_timeout"


class TooLarge(Refused):
    status, code = 413, "request_too_large"


class RateLimited(Refused):
    status, code = 429, "rate_limit_exceeded"

    def __init__(self, message: str, wait: float) -> None:
        super().__init__(message)
        self.wait = wait


class ShuttingDown(Refused):
    status, code = 503, "shutting_down"


_STATUSES: dict[type[FabricError], int] = {
    InvalidRequest: 400,
    UnknownModel: 404,
    JobNotFound: 404,
    JobCancelled: 410,  # not 409, which OpenAI's clients retry
    QueueFull: 429,
    StreamInterrupted: 502,
    BusUnavailable: 503,
    JobTimeout: 504,
}
# The names that OpenAI's and Anthropic's clients know.
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,18})')


def status_of(error: FabricError) -> int:
    if isinstance(error, Refused | EngineError):
        return error.status if error.status >= 400 else 502
    if type(error) in _STATUSES:
        return _STATUSES[type(error)]
    return status_of(error.__cause__) if isinstance(error.__cause__, FabricError) else 500


def describe(error: FabricError) -> dict[str, object]:
    """OpenAI's error object."""
    status = status_of(error)
    return {
        # Where Redis is, and as whom we log in, is not a client's business.
        "message": "Redis is unavailable. Try again" if isinstance(error, BusUnavailable) else str(error),
        "type": _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error"),
        "param": None,
        "code": error.code,
    }


def report(exchange: "Exchange", error: FabricError, event_id: str | None = None) -> None:
    """Ends the reply with the error, in the best way that is still open."""
    if not exchange.begun:
        _reply(exchange, error)
    elif exchange.sends_events:
        label = f"id: {event_id}\n".encode() if event_id else b""
        exchange.write(label + _event(error, exchange.route, exchange.last))
        exchange.end()
    else:
        exchange.cut()


def _reply(exchange: "Exchange", error: FabricError) -> None:
    status = status_of(error)
    if status == 401:
        exchange.add_header("WWW-Authenticate", "Bearer")
    elif status in (429, 503):
        exchange.add_header(
            "Retry-After", str(math.ceil(error.wait if isinstance(error, RateLimited) else 1))
        )

    if isinstance(error, EngineError) and error.content and not sse.is_stream(error.content_type):
        exchange.send(status, error.content_type, error.content)
    elif isinstance(error, EngineError) and _understood(error, exchange.route):
        exchange.send(status, "application/json", sse.payload(error.content) or b"")
    else:
        exchange.send_json(status, _body(error, exchange.route))


def _body(error: FabricError, route: str) -> dict[str, object]:
    anthropic = route in (routes.MESSAGES, routes.COUNT_TOKENS)
    return {"type": "error", "error": describe(error)} if anthropic else {"error": describe(error)}


def _understood(error: EngineError, route: str) -> bool:
    """Whether this is an engine's error event in the form that the route's clients take for one."""
    payload = sse.payload(error.content) if sse.is_stream(error.content_type) else None
    event = loads_object(payload) if payload else {}
    return bool(event.get("type" if route in (routes.RESPONSES, routes.MESSAGES) else "error"))


def _event(error: FabricError, route: str, last: bytes) -> bytes:
    if isinstance(error, EngineError) and _understood(error, route):
        return error.content
    body = _body(error, route)
    if route == routes.RESPONSES:
        # This dialect has the fields at the top. OpenAI's client raises only if `error` is there too.
        number = max(map(int, _SEQUENCE_NUMBER.findall(last)), default=-1) + 1
        body |= describe(error) | {"type": "error", "sequence_number": number}
    name = b"event: error\n" if "type" in body else b""
    return name + sse.encode(msgspec.json.encode(body))
