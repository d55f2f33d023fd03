"""Whose fault an engine's error is."""

import email.utils
import re
import time
from typing import Any

from msgspec.structs import replace

from fabric.jobs import AttemptResult, UpstreamError
from fabric.protocol import sse
from fabric.protocol.json import loads

_STATUS_BY_TYPE = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "context_length_exceeded": 400,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "overloaded_error": 503,
}

# Anchored to the start of a JSON string, so that an error which quotes the caller's text does not match.
_UNKNOWN_MODEL = re.compile(
    rb'"model_not_found"|:\s*"(?:the )?model\b.{0,300}?(?:does not exist|not found)', re.IGNORECASE
)
_MAX_RETRY_AFTER = 86_400


class EndAttempt(Exception):
    """Ends an attempt before its reply does."""

    def __init__(self, result: AttemptResult) -> None:
        self.result = result


def failure(reason: str) -> EndAttempt:
    return EndAttempt(AttemptResult("failed", reason))


def upstream_error(error: UpstreamError, reason: str) -> AttemptResult:
    """A 4xx is the caller's fault, but see `blame_engine`. So is a 501: the engine lacks a feature."""
    status = error.status
    callers = (400 <= status < 500 and status not in (408, 429)) or status == 501
    return AttemptResult("rejected" if callers else "failed", reason, error)


def blame_engine(result: AttemptResult) -> AttemptResult:
    """A caller's credentials never reach an engine, and the worker names the model.

    So a 401, a 403 or an unknown model is the fault of the engine or of its worker's settings. The caller
    sees it as a 502. Any other 404 may be a route that this engine lacks and another has.
    """
    error, reason = result.upstream_error, result.reason
    match error:
        case UpstreamError(status=401):  # its body may quote the worker's key
            return AttemptResult("denied", f"{reason}. Check its worker's --header")
        case UpstreamError(status=403):
            return AttemptResult("denied", reason, replace(error, status=502))
        case UpstreamError(status=404) if _UNKNOWN_MODEL.search(error.body[:2000]):
            reason += ": it does not have the model"
            return AttemptResult("denied", reason, replace(error, status=502))
        case UpstreamError(status=404) if result.kind == "rejected":
            return replace(result, kind="not_found")
    return result


def retry_after(header: bytes) -> float:
    """The seconds that a Retry-After header asks for, as a number or a date. 0 if it is neither."""
    text = header.decode("latin-1").strip()
    try:
        seconds = float(text)
    except ValueError:
        try:
            seconds = email.utils.parsedate_to_datetime(text).timestamp() - time.time()
        except (ValueError, OverflowError):
            return 0
    return min(seconds, _MAX_RETRY_AFTER) if seconds > 0 else 0


def error_status(document: object) -> int | None:
    """The status that a JSON error stands for, or None if the document is not an error."""
    if not isinstance(document, dict):
        return None
    if "error" in (document.get("object"), document.get("type")):
        return _status(document.get("error") or document)
    if document.get("type") == "response.failed" or document.get("status") in ("failed", "cancelled"):
        response = document.get("response", document)
        return _status(response.get("error") if isinstance(response, dict) else None)
    return _status(document["error"]) if document.get("error") else None


def check_event(event: bytes, payload: bytes | None) -> None:
    """Raises EndAttempt if an event of no expected shape is an error, in any API, or is broken JSON."""
    own_field = sse.field(event, b"error")  # older llama.cpp
    marked = own_field or b"error" in sse.field(event, b"event")
    data = payload or b"".join(own_field)
    try:
        document = loads(data)
    except ValueError:
        if not marked and data.lstrip().startswith(b"{"):
            raise failure("The engine sent an event that is not valid JSON") from None
        document = None
    if status := error_status(document) or (_status(document) if marked else None):
        error = UpstreamError(status, sse.CONTENT_TYPE, event)
        raise EndAttempt(upstream_error(error, f"The engine sent an error event ({status})"))


def _status(error: Any) -> int:
    # TGI's `http_status_code` is not read: it is 422 whatever went wrong.
    if not isinstance(error, dict):
        return 502
    code = str(error.get("code"))
    if len(code) == 3 and code.isdecimal() and 400 <= int(code) < 600:
        return int(code)
    return _STATUS_BY_TYPE.get(code) or _STATUS_BY_TYPE.get(str(error.get("type")), 502)
