"""Replies as the scheduler sees them: bytes that come a token at a time."""

import base64
import hashlib
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from fabric.testing import _dialects, _tokenizer
from fabric.testing._completion import Completion
from fabric.testing._http import JSON, SSE
from fabric.testing._model import Field
from fabric.testing._types import Settings

DONE = b"data: [DONE]\n\n"
CREATED = 1_700_000_000

encode = msgspec.json.encode


def event(value: object) -> bytes:
    return b"data: %s\n\n" % encode(value)


def named_event(name: str, /, **fields: object) -> bytes:
    return b"event: %s\n%s" % (name.encode(), event({"type": name, **fields}))


class PacedReply:
    """A reply that takes `steps` decode steps. Each gives one of `pieces`, which may be empty."""

    status = 200
    content_type = JSON
    model = ""
    prompt = ""
    prompt_tokens = 0
    steps: int
    pieces: Iterator[bytes]

    def ending(self, cached: int) -> bytes:
        return b""

    def ping(self) -> bytes:
        return b":\n\n"

    def progress(self, cached: int, share_done: float) -> bytes:
        """An event that tells how far the prefill has got, if this API has one."""
        return b""

    def error_event(self, engine: Settings, message: str, status: int) -> bytes:
        """What ends the stream if it fails halfway."""
        return event(_dialects.error_body(message, status)) + DONE * _dialects.ends_errors_with_done(engine)


class FixedReply(PacedReply):
    def __init__(self, pieces: Iterable[bytes], content_type: str = JSON, status: int = 200) -> None:
        ready = list(pieces)
        self.steps, self.pieces = len(ready), iter(ready)
        self.content_type, self.status = content_type, status


class GeneratedReply(PacedReply):
    """The model's answer. Each API has a subclass, which gives it that API's shape."""

    def __init__(self, body: dict[str, Any], completion: Completion) -> None:
        self._body, self._completion = body, completion
        self._streamed = bool(body.get("stream"))
        self._opened = False
        self.content_type = SSE if self._streamed else JSON
        self.prompt, self.prompt_tokens = completion.prompt, completion.prompt_tokens
        self.model = str(body.get("model"))
        self.steps = max(choice.length for choice in completion.choices)
        self.extra: dict[str, object] = {}
        """More fields for a unary reply."""

    def opening(self) -> bytes:
        """The events that come before the first token, if they have not been sent yet."""
        opened, self._opened = self._opened, True
        return b"" if opened or not self._streamed else self._first_events()

    def _first_events(self) -> bytes:
        raise NotImplementedError


class BlockReply(GeneratedReply):
    """Responses and Messages: each field's tokens make a block, with events that start and end it."""

    def __init__(self, body: dict[str, Any], completion: Completion) -> None:
        super().__init__(body, completion)
        self._choice = completion.choices[0]
        self._field: Field = None
        self._texts: list[str] = []
        self.pieces = self._events()

    def _events(self) -> Iterator[bytes]:
        for field, text, _ in self._choice.tokens:
            data = self.opening()
            if field and field != self._field:
                data += self._close_block()
                self._field = field
                data += self._start(field)
            if field and text:
                self._texts.append(text)
                data += self._delta(field, text)
            yield data if self._streamed else b""

    def _close_block(self, *, cut_short: bool = False) -> bytes:
        field, text = self._field, "".join(self._texts)
        self._field, self._texts = None, []
        return self._end(field, text, cut_short) if field else b""

    def _start(self, field: Field) -> bytes:
        raise NotImplementedError

    def _delta(self, field: Field, text: str) -> bytes:
        raise NotImplementedError

    def _end(self, field: Field, text: str, cut_short: bool) -> bytes:
        raise NotImplementedError


def embeddings(body: dict[str, Any]) -> PacedReply:
    """Eight dimensions, which depend on the text alone."""
    texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
    data = []
    for index, text in enumerate(texts):
        vector = [byte / 256 for byte in hashlib.sha256(str(text).encode()).digest()[:8]]
        packed = base64.b64encode(struct.pack("<8f", *vector)).decode()
        embedding = packed if body.get("encoding_format") == "base64" else vector
        data.append({"object": "embedding", "index": index, "embedding": embedding})
    tokens = sum(_tokenizer.estimate(str(text)) for text in texts)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return FixedReply([encode({"object": "list", "model": body.get("model"), "data": data, "usage": usage})])
