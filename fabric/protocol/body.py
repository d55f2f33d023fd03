"""Reads and edits a few fields of a request's body, and leaves the rest of it as it came."""

from collections.abc import Callable, Container, Mapping
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct

from fabric.fleet import find_model
from fabric.jobs import Request
from fabric.protocol import routes
from fabric.protocol.json import dumps, loads_object
from fabric.protocol.multipart import MultipartForm, is_multipart

T = TypeVar("T")


class _ModelField(Struct, gc=False):
    model: str | None = None


_decode_model = msgspec.json.Decoder(_ModelField).decode
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


def peek(decode: Callable[[bytes], T], body: bytes) -> T:
    """Applies a msgspec decoder, also to JSON that holds a lone surrogate, such as half an emoji.

    msgspec refuses those even in fields that it skips, and a lenient parser would build every item of
    the body. So the second try reads a copy in which each `\\udXXX` escape is an ordinary `\\u0XXX`.
    """
    try:
        return decode(body)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        return decode(body.replace(rb"\ud", rb"\u0").replace(rb"\uD", rb"\u0"))


def edit(body: bytes, changes: Mapping[str, object], drop: Container[str] = ()) -> bytes:
    """Sets and drops top-level fields. What is not a JSON object is left for the engine to refuse."""
    encode: Callable[[object], bytes]
    try:
        fields, encode = _decode_fields(body), msgspec.json.encode
    except (ValueError, RecursionError):  # a lone surrogate or NaN, which engines in Python accept
        fields, encode = loads_object(body), dumps
        if not fields:
            return body
    return encode({name: value for name, value in {**fields, **changes}.items() if name not in drop})


def with_model(request: Request, model: str) -> bytes:
    """The request's body, naming the model as the engine knows it."""

    def needs_renaming(named: object) -> bool:
        if named == model:
            return False
        # To any other service, a "model" that is not the pool's name is a parameter of its own.
        return request.route in routes.LLM_APIS or (
            isinstance(named, str) and find_model(named, [request.model or model]) is not None
        )

    if is_multipart(request.content_type):
        try:
            form = MultipartForm(request.body, request.content_type)
            return form.with_field("model", model) if needs_renaming(form.get("model")) else request.body
        except ValueError:  # left for the engine to refuse
            return request.body
    try:
        named = peek(_decode_model, request.body).model
    except (ValueError, RecursionError):
        named = loads_object(request.body).get("model")
    return edit(request.body, {"model": model}) if needs_renaming(named) else request.body
