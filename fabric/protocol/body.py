"""Edits to a request's body that leave the rest of it as it came."""

import re
from collections.abc import Callable, Container, Mapping
from email.message import Message
from typing import Any

import msgspec
from msgspec import Raw, Struct

from fabric.fleet import find_model
from fabric.jobs import Request
from fabric.protocol import answer, routes

_MODEL_PART = re.compile(rb'^content-disposition:[^\r\n]*;\s*name="?model"?\s*(;|$)', re.I | re.M)


class _Named(Struct, gc=False):
    model: Any = None


_decode_named = msgspec.json.Decoder(_Named).decode
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


def edit(body: bytes, changes: Mapping[str, object], drop: Container[str] = ()) -> bytes:
    """Sets and drops top-level fields. What is not a JSON object is left for the engine to refuse."""
    encode: Callable[[object], bytes]
    try:
        fields, encode = _decode_fields(body), msgspec.json.encode
    except (ValueError, RecursionError):  # half a character, say, which Python's engines accept
        fields, encode = answer.loads_object(body), answer.dumps
        if not fields:
            return body
    return encode({name: value for name, value in {**fields, **changes}.items() if name not in drop})


def with_model(request: Request, model: str) -> bytes:
    """The request's body, naming the model as the engine knows it."""

    def misnames(named: object) -> bool:
        if named == model:
            return False
        # To any other service, a "model" that is not the pool's name is a parameter of its own.
        return request.route in routes.STANDARD or (
            isinstance(named, str) and find_model(named, [request.model or model]) is not None
        )

    if request.content_type[:19].lower() == "multipart/form-data":
        form = _Form(request.body, request.content_type)
        return form.naming(model) if misnames(form.model) else request.body
    try:
        named = _decode_named(request.body).model
    except (ValueError, RecursionError):
        named = answer.loads_object(request.body).get("model")
    return edit(request.body, {"model": model}) if misnames(named) else request.body


class _Form:
    """Finds the `model` field of a multipart body without copying the upload beside it."""

    def __init__(self, body: bytes, content_type: str) -> None:
        header = Message()
        header["Content-Type"] = content_type
        self._body = body
        self._boundary = b"--" + header.get_boundary("").encode(errors="replace")
        self._value = self._find()
        self.model = body[self._value].decode(errors="replace") if self._value else None

    def naming(self, model: str) -> bytes:
        body = self._body
        if self._value:
            return body[: self._value.start] + model.encode() + body[self._value.stop :]
        part = b'%b\r\nContent-Disposition: form-data; name="model"\r\n\r\n%b\r\n'
        return body.replace(self._boundary, part % (self._boundary, model.encode()) + self._boundary, 1)

    def _find(self) -> slice | None:
        body = self._body
        start = body.find(self._boundary)
        while start >= 0 and (end := body.find(b"\r\n" + self._boundary, start + 1)) >= 0:
            blank = body.find(b"\r\n\r\n", start, end)
            if blank >= 0 and _MODEL_PART.search(body[start:blank]):
                return slice(blank + 4, end)
            start = end
        return None
