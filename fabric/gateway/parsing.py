"""Reads what a request's headers and body ask of the fabric. The body itself is left as it is."""

import itertools
import re
from codecs import BOM_UTF8
from collections.abc import Mapping
from typing import Any, TypeVar, get_origin
from urllib.parse import parse_qsl

import msgspec
from aiohttp import web
from msgspec import Raw, Struct

from fabric.errors import InvalidRequest, validation_message
from fabric.jobs import JobOptions, Request
from fabric.protocol import routes
from fabric.protocol.body import peek
from fabric.protocol.multipart import MultipartForm, is_multipart
from fabric.sdk.wire import TOKEN

S = TypeVar("S", bound=Struct)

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
    caller: str | None = None
    """The token of a client that can resume: see sdk/wire.py."""
    repeat: bool = False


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
        elif name == "x-fabric-caller":
            if not re.fullmatch(TOKEN, value):
                raise InvalidRequest("X-Fabric-Caller must be 16 to 128 letters and digits, chosen at random")
            options.caller = value
        elif name == "x-fabric-repeat":
            options.repeat = _flag(name, value)
        elif name.startswith("x-fabric-"):
            raise InvalidRequest(f"There is no header {name}")
    return options


def parse_query(request: web.Request, kind: type[S]) -> S:
    """A field that is a tuple takes every value of its name."""
    repeated = {f.name for f in msgspec.structs.fields(kind) if get_origin(f.type) is tuple}
    values = {n: request.query.getall(n) if n in repeated else value for n, value in request.query.items()}
    try:
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"Bad query: {validation_message(error)}") from None


def parse_json(content: bytes | str, kind: Any, where: str = "the request's body") -> Any:
    """For the gateway's own routes. Nothing at all stands for an empty object."""
    try:
        return msgspec.json.decode(content or b"{}", type=kind)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"Bad JSON in {where}: {error}") from None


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

# In UTF-8, 16 or 32, with or without a BOM. Python's parser reads them all.
_JSON_OBJECT = re.compile(rb'[\s\0\xef\xbb\xbf\xfe\xff]*+\{[\s\0]*+"')
_MAX_FORM_FIELDS = 1000


def parse_body(route: str, content_type: str, body: bytes, headers: dict[str, str]) -> Request:
    if route in routes.UPLOADS and is_multipart(content_type):
        fields = _parse_form(content_type, body)
    else:
        # Whatever the header says: `curl -d` calls JSON a form.
        content_type, body = "application/json", body.removeprefix(BOM_UTF8)
        fields = _routing_fields(body)
    # Speech has no `stream` field in OpenAI's API: its audio is simply sent as it is made.
    by_default = route == routes.SPEECH and fields.stream is None
    streamed = by_default or bool(fields.stream) or fields.stream_format == _SSE_FORMAT
    return Request(route, body, fields.model or None, streamed, content_type, headers)


def has_miscased_model(request: Request) -> bool:
    """Whether an engine might read another model than we did: Ollama takes `Model` for `model`."""
    return any(msgspec.structs.astuple(peek(_decode_miscased, request.body.removeprefix(BOM_UTF8))))


def models_named(request: Request) -> list[str]:
    """Each model that an engine might read in a body. Some take it for JSON, whatever its type."""
    body, content_type, models = request.body, request.content_type, []
    if _JSON_OBJECT.match(body):
        models.append(_routing_fields(body.removeprefix(BOM_UTF8)).model)
        if has_miscased_model(request):
            raise InvalidRequest("The body must name its model only as `model`, in lower case")
    if is_multipart(content_type):
        models.append(_parse_form(content_type, body).model)
    elif "x-www-form-urlencoded" in content_type.lower():
        try:
            fields = parse_qsl(body.decode(errors="replace"), max_num_fields=_MAX_FORM_FIELDS)
        except ValueError:
            raise InvalidRequest(f"The form has over {_MAX_FORM_FIELDS} fields") from None
        models += [value for name, value in fields if name.lower() == "model"]
    return [model for model in models if model]


def _routing_fields(body: bytes) -> _RoutingFields:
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
