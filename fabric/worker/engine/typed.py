"""Reads a Responses or an Anthropic-style stream. Their events are told apart by `type`."""

from time import monotonic
from typing import Any

import msgspec
from msgspec import Struct

from fabric.jobs import AttemptResult
from fabric.protocol import answer, sse
from fabric.worker.engine import faults
from fabric.worker.engine.readers import EventReader, Outlet

_ENDS = ("response.completed", "response.incomplete", "message_stop")
_DELTAS = (".delta", "content_block_delta")


class _Typed(Struct, gc=False):
    type: str = ""


_decode = msgspec.json.Decoder(_Typed).decode


class TypedReader(EventReader):
    """Neither dialect can be resumed, so with `hold` the whole reply is kept back."""

    def __init__(self, outlet: Outlet, *, hold: bool) -> None:
        super().__init__(outlet)
        self._hold = hold
        self._ended = False
        self._deltas = 0
        self._usage: dict[str, Any] = {}

    def take(self, event: bytes) -> bool:
        payload = sse.payload(event)
        kind = _kind(event, payload)
        tokens = int(kind.endswith(_DELTAS))
        if not tokens:
            faults.check_event(event, payload)
            self._note(payload, kind)
        self._deltas += tokens
        if tokens or self._ended or (self.heard and kind not in ("", "ping")):
            self.heard = monotonic()
        if self._hold or not self.heard:
            self._outlet.keep(event, tokens)
        else:
            self._outlet.write(event, "finished" if self._ended else "never", tokens)
        return False

    def conclude(self, fault: AttemptResult | None) -> AttemptResult:
        if not self._ended:
            return fault or AttemptResult("failed", "The engine's stream ended without its closing event")
        self._outlet.close()
        input_tokens, output_tokens = answer.token_counts(self._usage)
        return AttemptResult("done", input_tokens=input_tokens, output_tokens=output_tokens or self._deltas)

    def _note(self, payload: bytes | None, kind: str) -> None:
        if not self._ended and payload == sse.DONE:
            raise faults.failure("The engine's stream ended without its closing event")
        if payload and kind.startswith(("message_", *_ENDS)):
            document = answer.loads_object(payload)
            subject = document.get("response") or document.get("message") or document
            if faults.error_status(subject):
                raise faults.failure("The engine gave up on the answer")
            if isinstance(subject, dict) and isinstance(usage := subject.get("usage"), dict):
                self._usage |= {name: count for name, count in usage.items() if count}
        self._ended |= kind in _ENDS


def has_ended(delivered: bytes) -> bool:
    """Whether these events hold the one that closes the stream."""
    return any(_kind(event, sse.payload(event)) in _ENDS for _, event in sse.split(delivered))


def _kind(event: bytes, payload: bytes | None) -> str:
    if payload is None:
        return ""
    try:
        kind = _decode(payload).type
    except (ValueError, RecursionError):
        kind = str(answer.loads_object(payload).get("type", ""))
        if not kind:
            return ""
    return kind or b"".join(sse.field(event, b"event")).decode(errors="replace")
