"""Reads what a request's headers and body ask of the fabric. The body itself is left as it is."""

import itertools
import re
from codecs import BOM_UTF8
from collections.abc import Mapping

import msgspec
from msgspec import Raw, Struct

from fabric.errors import InvalidRequest
from fabric.jobs import JobOptions, Request
from fabric.protocol import routes
from fabric.protocol.body import peek
from fabric.protocol.multipart import MultipartForm, is_multipart

# Every header that the gateway acts on. No other reaches a job, so no credential can.
_JOB_OPTIONS = {f"x-fabric-{name.replace('_', '-')}": name for name in JobOptions.__struct_fields__}
_JOB_OPTIONS["idempotency-key"] = "idempotency_key"
_FORWARDED = frozenset({"traceparent", "tracestate", "anthropic-version", "anthropic-beta"})
_PREFIXES = ("x-fabric-", "idempotency-key", "prefer", *_FORWARDED)

_RESPOND_ASYNC = re.compile(r"(^|,)\s*respond-async\s*($|[,;])", re.IGNORECASE)


class RequestOptions(Struct):
    """What the headers ask for."""

    job_options: dict[str, str] = {}
    forwarded: dict[str, str] = {}
    """The headers that go on to the engine."""
    detach: bool = False
    respond_async: bool = False


def parse_headers(headers: Mapping[str, str]) -> RequestOptions:
    found: dict[str, str] = {}
    for name, value in headers.items():
        if (name := name.lower()).startswith(_PREFIXES):
            found[name] = f"{found[name]}, {value}" if name in found else value

    options = RequestOptions()
    for name, value in found.items():
        if not value.replace("\t", " ").isprintable():
            raise InvalidRequest(f"The header {name} is not text")
        if name in _JOB_OPTIONS:
            options.job_options[_JOB_OPTIONS[name]] = value
        elif name in _FORWARDED:
            options.forwarded[name] = value
        elif name == "prefer":
            options.respond_async = bool(_RESPOND_ASYNC.search(value))
        elif name == "x-fabric-detach":
            options.detach = _flag(name, value)
        elif name.startswith("x-fabric-"):
            raise InvalidRequest(f"There is no header {name}")
    return options


class _RoutingFields(Struct, gc=False):
    """All that the gateway needs from a body. The decoder checks the rest, and builds nothing for it."""

    model: str | None = None
    stream: bool | None = None
    stream_format: Raw = Raw()  # how speech asks for events


_SSE_FORMAT = Raw(b'"sse"')
_decode = msgspec.json.Decoder(_RoutingFields).decode

# `Model`, `MODEL` and the rest. A struct finds them without building a dict of all the body's keys.
_MODEL_SPELLINGS = {"".join(letters) for letters in itertools.product(*zip("model", "MODEL", strict=True))}
_Miscased = msgspec.defstruct("_Miscased", [(name, Raw, Raw()) for name in _MODEL_SPELLINGS - {"model"}])
_decode_miscased = msgspec.json.Decoder(_Miscased).decode


def parse_body(route: str, content_type: str, body: bytes, headers: dict[str, str]) -> Request:
    if route in routes.UPLOADS and is_multipart(content_type):
        fields = _parse_form(content_type, body)
    else:
        # Whatever the header says: `curl -d` calls JSON a form.
        content_type, body = "application/json", body.removeprefix(BOM_UTF8)
        fields = _parse_json(body)
    # Speech has no `stream` field in OpenAI's API: its audio is simply sent as it is made.
    by_default = route == routes.SPEECH and fields.stream is None
    streamed = by_default or bool(fields.stream) or fields.stream_format == _SSE_FORMAT
    return Request(route, body, fields.model or None, streamed, content_type, headers)


def has_miscased_model(request: Request) -> bool:
    """Whether an engine might read another model than we did: Ollama takes `Model` for `model`."""
    if is_multipart(request.content_type):
        return False
    return any(msgspec.structs.astuple(peek(_decode_miscased, request.body)))


def _parse_json(body: bytes) -> _RoutingFields:
    try:
        if not body.isascii():
            body.decode(errors="surrogatepass")  # the decoder does not check the strings that it skips
        return peek(_decode, body)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"Bad JSON in the request's body: {error}") from None


def _parse_form(content_type: str, body: bytes) -> _RoutingFields:
    try:
        form = MultipartForm(body, content_type)
        model, stream = form.get("model"), form.get("stream")
    except ValueError as error:
        raise InvalidRequest(str(error)) from None
    return _RoutingFields(model, None if stream is None else _flag("stream", stream))


def _flag(name: str, value: str) -> bool:
    try:
        return msgspec.convert(value, bool, strict=False)
    except msgspec.ValidationError:
        raise InvalidRequest(f"{name} must be true or false") from None
