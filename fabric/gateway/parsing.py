"""Reads what a request's headers and body ask of the fabric. The body itself is left as it is."""

import email.parser
import re
from codecs import BOM_UTF8
from collections.abc import Mapping
from email.message import Message
from email.utils import collapse_rfc2231_value

import msgspec
from msgspec import Struct

from fabric.errors import InvalidRequest
from fabric.jobs import JobOptions, Request
from fabric.protocol import routes

# Every header that the gateway acts on. No other reaches a job, so no credential can.
_OPTIONS = {f"x-fabric-{name.replace('_', '-')}": name for name in JobOptions.__struct_fields__}
_OPTIONS["idempotency-key"] = "idempotency_key"
_FORWARDED = frozenset({"traceparent", "tracestate", "anthropic-version", "anthropic-beta"})
_MEANINGFUL = ("x-fabric-", "idempotency-key", "prefer", *_FORWARDED)

_RESPOND_ASYNC = re.compile(r"(^|,)\s*respond-async\s*($|[,;])", re.IGNORECASE)
_MOST_PARTS = 256


class Wishes(Struct):
    """What the headers ask for."""

    options: dict[str, str] = {}
    forwarded: dict[str, str] = {}
    detach: bool = False
    respond_async: bool = False


def read_headers(headers: Mapping[str, str]) -> Wishes:
    found: dict[str, str] = {}
    for name, value in headers.items():
        if (name := name.lower()).startswith(_MEANINGFUL):
            found[name] = f"{found[name]}, {value}" if name in found else value

    wishes = Wishes()
    for name, value in found.items():
        if not value.replace("\t", " ").isprintable():
            raise InvalidRequest(f"The header {name} is not text")
        if name in _OPTIONS:
            wishes.options[_OPTIONS[name]] = value
        elif name in _FORWARDED:
            wishes.forwarded[name] = value
        elif name == "prefer":
            wishes.respond_async = bool(_RESPOND_ASYNC.search(value))
        elif name == "x-fabric-detach":
            wishes.detach = _flag(name, value)
        elif name.startswith("x-fabric-"):
            raise InvalidRequest(f"There is no header {name}")
    return wishes


class _Fields(Struct, gc=False):
    """All that the gateway needs from a body. The decoder checks the rest as it skips it."""

    model: str | None = None
    stream: bool | None = None
    stream_format: object = None  # how speech asks for events


_decode = msgspec.json.Decoder(_Fields).decode
_decode_names = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def read_request(route: str, content_type: str, body: bytes, headers: dict[str, str]) -> Request:
    if route == routes.TRANSCRIPTIONS and content_type.lower().startswith("multipart/form-data"):
        fields = _read_form(content_type, body)
    else:
        # Whatever the header says: `curl -d` calls JSON a form.
        content_type, body = "application/json", body.removeprefix(BOM_UTF8)
        try:
            fields = _decode(body if body.isascii() else body.decode())
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"Bad JSON in the request's body: {error}") from None
    streamed = bool(fields.stream) or fields.stream_format == "sse"
    return Request(route, body, fields.model or None, streamed, content_type, headers)


def names_model_plainly(request: Request) -> bool:
    """False if an engine might read another model than we did: Ollama takes `Model` for `model`."""
    if request.content_type != "application/json":
        return True
    try:
        return all(name == "model" or name.lower() != "model" for name in _decode_names(request.body))
    except (ValueError, RecursionError):
        return False


def _read_form(content_type: str, body: bytes) -> _Fields:
    form = Message()
    form["Content-Type"] = content_type
    boundary = content_type.isascii() and form.get_boundary()
    _, *parts = body.split(f"--{boundary}".encode(), _MOST_PARTS + 1) if boundary else [b""]
    if not (parts and parts.pop().rstrip() == b"--"):
        raise InvalidRequest(f"The body is not a whole multipart form of at most {_MOST_PARTS} parts")

    values: dict[str, str] = {}
    for part in parts:
        end = part.find(b"\r\n\r\n", 0, 4096)
        if end < 0:
            raise InvalidRequest("A part of the form has no end to its headers")
        head = email.parser.BytesHeaderParser().parsebytes(part[:end].lstrip())
        name = collapse_rfc2231_value(head.get_param("name", "", "Content-Disposition"))
        if name in values:
            raise InvalidRequest(f"The form has two fields named {name}")
        if name in ("model", "stream"):
            values[name] = part[end + 4 :].removesuffix(b"\r\n").decode(errors="replace")
    return _Fields(values.get("model"), _flag("stream", values.get("stream", "false")))


def _flag(name: str, value: str) -> bool:
    try:
        return msgspec.convert(value, bool, strict=False)
    except msgspec.ValidationError:
        raise InvalidRequest(f"{name} must be true or false") from None
