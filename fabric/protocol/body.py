"""Reads and edits a few fields of a request's body, and leaves the rest of it as it came."""

import itertools
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct

from fabric.fleet import find_model
from fabric.jobs import Request
from fabric.protocol import routes
from fabric.protocol.json import dumps, loads_object
from fabric.protocol.multipart import MultipartForm, is_multipart

T = TypeVar("T")

MAX_ITEMS = 500_000
"""A body with more is never parsed whole, since each item would cost about 100 bytes and a microsecond."""
_MAX_FIELDS = 10_000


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


def has_many_items(body: bytes) -> bool:
    """Goes by commas and brackets, also those in strings, which costs far less than parsing."""
    smallest = 2 * MAX_ITEMS  # no item takes less than two bytes
    return len(body) > smallest and sum(map(body.count, (b",", b"[", b"{"))) > MAX_ITEMS


def edit(body: bytes, changes: Mapping[str, object], drop: Collection[str] = ()) -> bytes:
    """Sets and drops top-level fields. What is not a JSON object is left for the engine to refuse."""
    encode: Callable[[object], bytes]
    try:
        fields, encode = _top_level_fields(body), msgspec.json.encode
    except (ValueError, RecursionError):  # a lone surrogate or NaN, which engines in Python accept
        if has_many_items(body):
            return append(body, {**changes, **dict.fromkeys(drop)})
        fields, encode = loads_object(body), dumps
        if not fields:
            return body
    return encode({name: value for name, value in {**fields, **changes}.items() if name not in drop})


class _Key:
    """A type that msgspec does not know, so that it calls a hook for each key."""

    def __init__(self, name: str) -> None:
        self.name = name


def _top_level_fields(body: bytes) -> dict[str, Raw]:
    """Raises ValueError if there are too many, before it has built them all."""
    if len(body) <= MAX_ITEMS:
        return _decode_fields(body)
    count = itertools.count()

    def make_key(_: type, name: str) -> _Key:
        if next(count) > _MAX_FIELDS:
            raise ValueError("too many fields")
        return _Key(name)

    fields = msgspec.json.decode(body, type=dict[_Key, Raw], dec_hook=make_key)
    return {key.name: value for key, value in fields.items()}


def append(body: bytes, fields: Mapping[str, object]) -> bytes:
    """Sets fields of an object that has some, without parsing it.

    Where a name is repeated, engines take its last value.
    """
    if not (fields and (body := body.rstrip()).endswith(b"}")):
        return body
    return b"".join([memoryview(body)[:-1], b",", dumps(dict(fields))[1:]])


def with_model(request: Request, model: str, name: str | None = None) -> bytes:
    """The request's body, naming the model as the engine knows it. `name` is what else it may call it."""

    def needs_renaming(named: object) -> bool:
        if named == model:
            return False
        # To any other service, a "model" that is not the pool's name is a parameter of its own.
        return request.route in routes.LLM_APIS or (
            isinstance(named, str) and find_model(named, [name or request.model or model]) is not None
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
        named = None if has_many_items(request.body) else loads_object(request.body).get("model")
    return edit(request.body, {"model": model}) if needs_renaming(named) else request.body
