"""Reads a stream of typed events, as the Responses and Messages APIs send them."""

import functools
from time import monotonic

import msgspec

from fabric.jobs import AttemptResult, Needs
from fabric.protocol import routes, sse
from fabric.protocol.json import Json, as_object, dumps, loads_object
from fabric.protocol.params import MAX_RESPONSE_ID, RequestParams
from fabric.protocol.translation import EventKind, Translation, Untranslatable, encode_event
from fabric.worker.engine import faults
from fabric.worker.engine.output import OutputBuffer
from fabric.worker.engine.readers import EventReader
from fabric.worker.resume.progress import needs_of

_DELTAS = ("reasoning", "text")
_NO_END = "The engine's stream ended without its closing event"
_decode = msgspec.json.Decoder(Json).decode


def parse_event(event: bytes, payload: bytes) -> Json:
    """The event's JSON, with its `type` from the `event:` line if it has none. Empty if it is not JSON."""
    try:
        document = _decode(payload)
    except (ValueError, RecursionError):
        return loads_object(payload)
    if "type" not in document and (name := sse.field(event, b"event")):
        document["type"] = name[0].decode(errors="replace")
    return document


class TypedWriter:
    """Decides when each event is written, whether it is the engine's own or a translation.

    Output is written only up to a delta of reasoning or text. So a resumed stream always goes on inside
    an open block, and a tool call, which no engine can continue, arrives whole with the stream's end.
    """

    def __init__(
        self, output: OutputBuffer, translation: Translation, request: Json, hold: bool | None
    ) -> None:
        self.stream = translation.stream(request)
        self.tokens = 0
        """Output tokens so far, counted as one for each delta."""
        self._output, self._translation, self._request = output, translation, request
        self._holds_calls, self._holding = hold is not False, hold is True
        self._begun: set[EventKind] = set()
        self._needs: Needs | None = None
        # For the next checkpoint: each event, and for a run of deltas the last one with all their texts.
        self._events: list[tuple[Json, list[str]]] = []
        self._run: EventKind | None = None

    def restore(self, document: Json, *, checkpointed: bool) -> None:
        """Takes an event that an earlier attempt delivered."""
        kind = self.stream.follow(document)
        self._record(document, kind)
        if checkpointed:
            self._events, self._run, self.tokens = [], None, 0

    def add(self, event: bytes, document: Json, kind: EventKind) -> None:
        """Takes an event that `stream` has followed or written."""
        tokens = self._record(document, kind)
        self._holding |= kind == "call" and self._holds_calls
        if self._holding or (kind not in (*_DELTAS, "end") and self._waits(kind)):
            self._output.hold(event, tokens)
        elif self.stream.ended and kind == "end":
            self._output.write(event, "finished")
        elif self._output.write(event, "never", tokens, self.needs()) and self.needs():
            self._checkpoint()

    def add_translated(self, events: list[tuple[Json, EventKind]]) -> None:
        """Takes the events for one chat chunk. Those that lead up to a tool call are held with it."""
        self._holding |= self._holds_calls and any(kind == "call" for _, kind in events)
        for document, kind in events:
            self.add(encode_event(document), document, kind)

    def needs(self) -> Needs:
        if not self.stream.resumable:
            return ()
        if self._needs is None:
            self._needs = ()
            if chat := self._chat_request:
                self._needs = needs_of(
                    *chat, reasoning="reasoning" in self._begun, text="text" in self._begun
                )
        return self._needs

    def finish(self) -> AttemptResult:
        self._output.close()
        input_tokens, output_tokens = self.stream.usage
        return AttemptResult(
            "done",
            input_tokens=input_tokens,
            cached_tokens=self.stream.cached_tokens,
            output_tokens=output_tokens or self.tokens,
        )

    def finish_translation(self) -> AttemptResult:
        """Ends a stream whose chat chunks have all been translated."""
        self._holding = True
        self.add_translated(self.stream.finish())
        return self.finish()

    def _waits(self, kind: EventKind) -> bool:
        """Whether an event that is no delta is held until the next one, which only helps a later resume."""
        return kind in ("structure", "ping") and (self.stream.resumable or not self._output.written)

    @functools.cached_property
    def _chat_request(self) -> tuple[RequestParams, bytes] | None:
        try:
            body = dumps(self._translation.chat_request(self._request))
        except Untranslatable:
            return None
        return RequestParams.read(routes.CHAT, body), body

    def _record(self, document: Json, kind: EventKind) -> int:
        """Returns how many tokens the event stands for."""
        if kind not in _DELTAS:
            if kind != "ping" and self.stream.resumable:
                self._events.append((document, []))
                self._run = None
            tokens = int(kind != "structure" and str(document.get("type")).endswith("delta"))
        else:
            text, tokens = self.stream.delta_text(document), 1
            if kind not in self._begun and not text.isspace():
                self._begun.add(kind)
                self._needs = None
            if self.stream.resumable:
                texts = self._events.pop()[1] if kind == self._run else []
                texts.append(text)
                self._events.append((document, texts))
                self._run = kind
        self.tokens += tokens
        return tokens

    def _checkpoint(self) -> None:
        events = (self.stream.with_delta_text(e, "".join(texts)) if texts else e for e, texts in self._events)
        self._output.checkpoint(b"".join(sse.encode(dumps(event)) for event in events), self.tokens)
        self._events, self._run = [], None


class TypedStreamReader(EventReader):
    """Reads an engine's own stream, and passes its events on unchanged."""

    def __init__(self, output: OutputBuffer, writer: TypedWriter, *, stored: bool) -> None:
        """`stored` says whether the engine keeps the reply, for a later turn to name by its id."""
        super().__init__()
        self._output, self._writer, self._stored = output, writer, stored

    def take(self, event: bytes) -> bool:
        stream, payload = self._writer.stream, sse.payload(event)
        if stream.ended:  # such as the `[DONE]` that some engines add
            faults.check_event(event, payload)
            self._output.hold(event)
            return False
        document = parse_event(event, payload) if payload else {}
        if not str(document.get("type")).endswith("delta"):
            _check(event, payload, document)
        kind = stream.follow(document) if document else "ping"
        if kind not in ("ping", "structure") or (self.last_output and kind != "ping"):
            self.last_output = monotonic()
        if self._stored and not self._output.written:
            self._output.sink.response_id = stream.id[:MAX_RESPONSE_ID]
        self._writer.add(event, document, kind)
        return False

    def conclude(self, fault: AttemptResult | None) -> AttemptResult:
        if not self._writer.stream.ended:
            return fault or AttemptResult("failed", _NO_END)
        return self._writer.finish()


def _check(event: bytes, payload: bytes | None, document: Json) -> None:
    """Raises EndAttempt if the event says that the answer failed."""
    faults.check_event(event, payload)
    if payload == sse.DONE:
        raise faults.failure(_NO_END)
    if faults.error_status(as_object(document.get("response") or document.get("message"))):
        raise faults.failure("The engine gave up on the answer")
