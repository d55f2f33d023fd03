"""OpenAI's batch format: one request on each line of the input, and one reply on each line of the output."""

import base64
import json
import re
from typing import Any, Protocol

import msgspec
from msgspec import Struct

from fabric.errors import EngineError, FabricError, InvalidRequest
from fabric.protocol import routes
from fabric.protocol.json import Json, loads

HAS_NUL = "has NUL bytes, as UTF-16 and binary files do. Save it as UTF-8 text"

# What Python's splitlines() and some editors take for the end of a line, and lone surrogates.
_UNSAFE = re.compile(r"[\x85\u2028\u2029\ud800-\udfff]")
_LONE_SURROGATE = re.compile(r"\\u(?:d[89ab]\w\w(?!\\ud[c-f])|(?<!\\ud[89ab]\w\w\\u)d[c-f]\w\w)", re.I)


class RequestLine(Struct, frozen=True):
    """A line of the input. Its body asks for a unary reply."""

    custom_id: str | int
    route: str
    body: Json

    @property
    def model(self) -> str | None:
        return self.body.get("model") or None


class Reply(Protocol):
    """An engine's whole reply, as the SDK's results hold it."""

    @property
    def job_id(self) -> str | None: ...
    @property
    def content(self) -> bytes: ...
    @property
    def content_type(self) -> str: ...


def parse_line(line: bytes) -> RequestLine | None:
    """None for a blank line. Raises InvalidRequest, which says what is wrong but not on which line."""
    fields = parse_object(line.decode(errors="surrogateescape"))
    return None if fields is None else parse_request(fields)


def parse_object(line: str) -> Json | None:
    """The JSON object on a line, or None if it is blank. Bytes that are not UTF-8 come as surrogates."""
    if "\0" in line:
        raise InvalidRequest(f"the file {HAS_NUL}")
    if not (line := line.lstrip("\ufeff").strip()):  # files that were joined have a BOM each
        return None
    try:
        value = msgspec.json.decode(line)
    except UnicodeError:
        raise InvalidRequest("not UTF-8 text: save the file as UTF-8") from None
    except (msgspec.DecodeError, RecursionError) as error:
        # An escaped backslash begins no escape.
        if lone := _LONE_SURROGATE.search(line.replace("\\\\", "__")):
            raise InvalidRequest(f"{lone[0]} is a lone surrogate, such as half an emoji") from None
        raise InvalidRequest(f"not one JSON object on one line ({error})") from None
    if not isinstance(value, dict):
        raise InvalidRequest("not a JSON object: write one {...} on each line, with no [ ] around them")
    return value


def parse_request(fields: Json) -> RequestLine:
    if missing := [f'"{name}"' for name in ("custom_id", "url", "body") if name not in fields]:
        raise InvalidRequest(f"no {', '.join(missing)}: a line has custom_id, url and body")
    custom_id, route, body = fields["custom_id"], fields["url"], fields["body"]
    if type(custom_id) not in (str, int) or not 0 < len(str(custom_id)) <= 512:
        raise InvalidRequest('"custom_id" must be a string of 1 to 512 characters')
    if isinstance(custom_id, int) and custom_id.bit_length() > 63:
        raise InvalidRequest('"custom_id" is too large a number: put it in quotes')
    if str(fields.get("method", "POST")).upper() != "POST":
        raise InvalidRequest('"method" must be POST')
    if not (isinstance(route, str) and route.startswith("/") and route.isprintable()):
        raise InvalidRequest(f'"url" must be a path such as {routes.CHAT}, not {route!r:.60}')
    if not isinstance(body, dict):
        raise InvalidRequest('"body" must be a JSON object')
    if not isinstance(body.get("model"), str | None):
        raise InvalidRequest(f"model must be a model's name, not {body['model']!r:.60}")
    if route == routes.CHAT and not isinstance(body.get("messages"), list):
        raise InvalidRequest('"body" needs a list of "messages"')
    if body.get("stream"):
        body = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
    return RequestLine(custom_id, route, body)


def output_line(id: str, custom_id: str | int, result: Reply | FabricError) -> bytes:
    """How a request ended, with its line end. An engine's refusal has both a `response` and an `error`."""
    return format_line({"id": id, "custom_id": custom_id, **outcome(result)})


def outcome(result: Reply | FabricError) -> Json:
    """The `response` and `error` of an output line."""
    if not isinstance(result, FabricError):
        return {"response": _response(200, result), "error": None}
    return {
        "response": _response(result.status, result) if isinstance(result, EngineError) else None,
        "error": {"code": result.code, "message": str(result)},
    }


def format_line(record: Json) -> bytes:
    """JSON that every reader takes for one line."""
    text = json.dumps(record, ensure_ascii=False, separators=(",", ":"))
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode() + b"\n"


def _response(status: int, reply: Reply) -> Json:
    return {"status_code": status, "request_id": reply.job_id, "body": _body(reply)}


def _body(reply: Reply) -> Any:
    if not reply.content:
        return None
    try:
        return loads(reply.content)
    except ValueError:
        return {"content_type": reply.content_type, "base64": base64.b64encode(reply.content).decode()}
