"""What the gateway and the worker need to know about any API."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from fabric.protocol import sse
from fabric.protocol.json import Json, dumps, loads, loads_object
from fabric.protocol.translation import Translation


class ApiFormat(ABC):
    """The wire format of one API. Errors have OpenAI's shape unless a subclass says otherwise."""

    translation: Translation | None = None
    """How to serve this API with Chat Completions, if that can be done."""

    def fold(self, output: bytes) -> Json:
        """A whole SSE stream as the API's unary reply. Raises ValueError if the events are not this API's."""
        try:
            return self._fold(loads(payload) for payload in sse.payloads(output) if payload != sse.DONE)
        except (LookupError, TypeError, AttributeError):
            raise ValueError("The stream's events do not have this API's shape") from None

    @abstractmethod
    def _fold(self, events: Iterator[Json]) -> Json: ...

    def error_body(self, error: Json) -> Json:
        """The body of an error reply. `error` has OpenAI's fields: message, type, param and code."""
        return {"error": error}

    def error_event(self, error: Json, last: bytes = b"") -> bytes:
        """The SSE event that ends a stream with `error`. `last` holds the events sent most recently."""
        return sse.encode(dumps(self.error_body(error)))

    def is_error_event(self, event: bytes) -> bool:
        """Whether this API's clients recognise an engine's SSE error event, so it can be passed on as is."""
        return bool(loads_object(sse.payload(event) or b"").get("error"))


class TypedApiFormat(ApiFormat):
    """An API whose clients tell events apart by their `type`."""

    def is_error_event(self, event: bytes) -> bool:
        return bool(loads_object(sse.payload(event) or b"").get("type"))


def error_type(status: int) -> str:
    """The `type` that OpenAI's and Anthropic's clients expect of an error with this HTTP status."""
    return _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")


_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
