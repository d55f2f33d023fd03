"""Reads unary replies, which are judged only once they are all there."""

from time import monotonic
from typing import Any

import msgspec
from msgspec import Raw, Struct

from fabric.jobs import AttemptResult, Head, UpstreamError
from fabric.protocol import routes, sse
from fabric.protocol.json import dumps, loads, loads_object
from fabric.protocol.params import MAX_RESPONSE_ID
from fabric.protocol.usage import cached_tokens, token_counts
from fabric.worker.engine import faults
from fabric.worker.engine.output import OutputBuffer
from fabric.worker.engine.providers import ABORT_REASONS
from fabric.worker.engine.readers import BodyReader

MAX_ERROR_BODY = 1 << 20
"""An error's body is stored with its job, so it is cut off here."""


class _Choice(Struct, gc=False):
    finish_reason: Any = None


class _Embedding(Struct, gc=False):
    embedding: Raw = Raw(b"null")


class _ReplySummary(Struct, gc=False):
    """The fields that say whether a reply is whole. Its bulk, text and vectors, is skipped."""

    id: Any = None
    choices: list[_Choice] | None = None
    data: Raw = Raw(b"null")
    usage: Any = None
    error: Any = None
    object: Any = None
    type: Any = None
    status: Any = None


_decode = msgspec.json.Decoder(_ReplySummary).decode
_decode_embeddings = msgspec.json.Decoder(list[_Embedding]).decode


class _CollectingReader(BodyReader):
    def __init__(self) -> None:
        super().__init__()
        self._body = bytearray()

    def feed(self, data: bytes) -> bool:
        self._body += data
        return False


class ErrorReader(_CollectingReader):
    """The body of a reply whose status is an error."""

    def __init__(self, head: Head, retry_after: float) -> None:
        super().__init__()
        self._head, self._retry_after = head, retry_after

    def feed(self, data: bytes) -> bool:
        super().feed(data)
        return len(self._body) > MAX_ERROR_BODY

    def finish(self, fault: AttemptResult | None) -> AttemptResult:
        status, body = self._head.status, bytes(self._body[:MAX_ERROR_BODY])
        if status < 400:  # passed on, a redirect would lack its Location
            return AttemptResult(
                "failed", f"The engine answered {status}. Give the worker the URL it redirects to"
            )
        error = UpstreamError(status, self._head.content_type, body, self._retry_after)
        return faults.upstream_error(error, f"The engine answered {status}")


class UnaryReader(_CollectingReader):
    """A body that is written once, when it has been checked."""

    def __init__(self, output: OutputBuffer, route: str) -> None:
        super().__init__()
        self._output, self._route = output, route

    def feed(self, data: bytes) -> bool:
        self.last_output = monotonic()
        return super().feed(data)

    def finish(self, fault: AttemptResult | None) -> AttemptResult:
        if fault:
            return fault
        body = bytes(self._body)
        usage = self._check(body)
        inputs, outputs = token_counts(usage)
        self._output.close(body, tokens=outputs)
        return AttemptResult(
            "done", input_tokens=inputs, cached_tokens=cached_tokens(usage), output_tokens=outputs
        )

    def _check(self, body: bytes) -> object:
        """Returns the reply's `usage`."""
        route, content_type = self._route, self._output.head.content_type
        binary_vectors = route == routes.EMBEDDINGS and body and "octet-stream" in content_type
        if route not in routes.JSON_REPLIES or binary_vectors:
            return None
        reply = _summary(body, content_type)
        if route in routes.WITH_CHOICES:
            if not reply.choices or not all(choice.finish_reason for choice in reply.choices):
                raise faults.failure("The engine's reply has no finish reason")
        elif route == routes.EMBEDDINGS and not _has_vectors(reply.data):
            raise faults.failure("The engine's reply has an empty embedding")
        elif route == routes.RESPONSES and isinstance(reply.id, str):
            self._output.sink.response_id = reply.id[:MAX_RESPONSE_ID]
        return reply.usage


class PrefillReader(_CollectingReader):
    """A prefill leg's reply. Its token is of no use, and may come with no finish reason."""

    def __init__(self, output: OutputBuffer) -> None:
        super().__init__()
        self._output = output

    def finish(self, fault: AttemptResult | None) -> AttemptResult:
        if fault:
            return fault
        body, content_type, handoff = bytes(self._body), self._output.head.content_type, None
        if sse.is_stream(content_type):
            for _, event in sse.split(body):
                faults.check_event(event, payload := sse.payload(event))
                if payload and payload.startswith(b"{"):
                    _summary(payload, content_type)
        else:
            _summary(body, content_type)
            handoff = loads_object(body).get("kv_transfer_params")
        self._output.close(dumps(handoff) if handoff else b"")
        return AttemptResult("done")


def _summary(body: bytes, content_type: str) -> _ReplySummary:
    """Raises EndAttempt for what is not JSON, or is an error or an abort under a 200."""
    try:
        reply = _decode(body)
    except (ValueError, RecursionError):
        reply = _lenient_summary(body)
    frame = {"error": reply.error, "object": reply.object, "type": reply.type, "status": reply.status}
    if faults.error_status(frame):
        status = faults.error_status(loads(body)) or 502
        error = UpstreamError(status, content_type, body[:MAX_ERROR_BODY])
        raise faults.EndAttempt(faults.upstream_error(error, f"The engine answered with an error ({status})"))
    for choice in reply.choices or ():
        if isinstance(choice.finish_reason, str) and choice.finish_reason in ABORT_REASONS:
            raise faults.failure(f"The engine gave up on the answer ({choice.finish_reason})")
    return reply


def _lenient_summary(body: bytes) -> _ReplySummary:
    """For JSON that holds NaN, or is not an object, as some rerankers' is not."""
    try:
        document = loads(body)
    except ValueError:
        raise faults.failure("The engine's reply is not valid JSON") from None
    try:
        vectors = Raw(msgspec.json.encode(document.get("data")))
        return msgspec.convert(document | {"data": vectors}, _ReplySummary)
    except (AttributeError, ValueError):
        return _ReplySummary()


def _has_vectors(data: Raw) -> bool:
    try:
        vectors = [memoryview(item.embedding) for item in _decode_embeddings(data)]
    except ValueError:
        return False
    return bool(vectors) and all(bytes(v[:64]).strip(b'[]" \t\r\n') not in (b"", b"null") for v in vectors)
