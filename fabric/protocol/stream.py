"""What the event streams of Responses and Messages share: reading chat chunks and tracking the output."""

from abc import abstractmethod
from typing import Literal
from uuid import uuid4

from fabric.protocol.chat import StreamedToolCall, ToolCallAccumulator, content_text, reasoning_text
from fabric.protocol.json import Json, as_object, as_objects, as_string, loads_object
from fabric.protocol.translation import EventKind, EventStream
from fabric.protocol.usage import cached_tokens, token_counts

Channel = Literal["reasoning", "text", "refusal"]
"""The fields of a chat delta that carry text."""


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid4().hex}"


def parse_arguments(arguments: str) -> Json:
    """A tool call's arguments, or an empty object if they are not a whole JSON object."""
    return loads_object(arguments.encode(errors="backslashreplace"))


class BaseEventStream(EventStream):
    """A subclass writes events with `_emit`, which passes each through `follow`.

    So only `follow` changes what the client is known to have seen, and a stream can be continued in the
    same way whether its events came from an engine or from an earlier translation.
    """

    def __init__(self, request: Json) -> None:
        self.id = ""
        self.ended = False
        self.resumable = True
        self._request = request
        self._opened = False
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self._usage: Json = {}
        self._last_choice: Json = {}
        """The chat choice that carried the finish reason."""
        self._emitted: list[tuple[Json, EventKind]] = []
        self._calls = ToolCallAccumulator()
        self._begun_calls: set[StreamedToolCall] = set()
        self._open_call: StreamedToolCall | None = None
        # Chat may interleave calls with each other and with text, but these APIs send one item at a time.
        # What cannot be sent yet waits here until `finish`.
        self._deferred_calls: dict[StreamedToolCall, None] = {}
        self._deferred_text: dict[Channel, list[str]] = {}

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def usage(self) -> tuple[int, int]:
        return token_counts(self._usage)

    @property
    def cached_tokens(self) -> int:
        return cached_tokens(self._usage)

    def translate(self, chunk: Json) -> list[tuple[Json, EventKind]]:
        if self.ended:
            return []
        self._record_usage(chunk.get("usage"))
        self._ensure_open(chunk)
        for choice in as_objects(chunk.get("choices")):
            if not choice.get("index"):
                self._translate_choice(choice)
        return self._take_emitted()

    def finish(self) -> list[tuple[Json, EventKind]]:
        if self.ended:
            return []
        self._ensure_open({})
        for call in self._deferred_calls:
            self._begin_call(call)
        for channel, texts in self._deferred_text.items():
            if (text := "".join(texts)).strip():  # the line breaks between calls are not worth an item
                self._write_text(channel, text)
        self._write_end(as_string(self._last_choice.get("finish_reason")))
        return self._take_emitted()

    def _ensure_open(self, chunk: Json) -> None:
        if not self._opened:
            self._write_start(as_string(self._request.get("model")) or as_string(chunk.get("model")))

    def _translate_choice(self, choice: Json) -> None:
        delta = as_object(choice.get("delta") or choice.get("message"))
        self._translate_text("reasoning", reasoning_text(delta))
        self._translate_text("text", content_text(delta.get("content")))
        self._translate_text("refusal", as_string(delta.get("refusal")))
        for call in as_objects(delta.get("tool_calls")):
            self._translate_call(call, whole=not choice.get("delta"))
        if choice.get("finish_reason"):
            self._last_choice = choice

    def _translate_text(self, channel: Channel, text: str) -> None:
        if text and (self._open_call or self._deferred_calls):
            self._deferred_text.setdefault(channel, []).append(text)
        elif text:
            self._write_text(channel, text)

    def _translate_call(self, delta: Json, *, whole: bool) -> None:
        call = self._calls.add(delta, whole=whole)
        if call is self._open_call:
            if as_object(delta.get("function")).get("arguments"):
                self._write_arguments(call.arguments[-1])
        elif call not in self._begun_calls:
            if call.function.get("name") and not self._deferred_calls and self._open_call_is_whole():
                self._begin_call(call)
            else:
                self._deferred_calls[call] = None

    def _open_call_is_whole(self) -> bool:
        return self._open_call is None or bool(parse_arguments("".join(self._open_call.arguments)))

    def _begin_call(self, call: StreamedToolCall) -> None:
        self._open_call = call
        self._begun_calls.add(call)
        self._write_call(
            as_string(call.fields.get("id")) or new_id("call"), as_string(call.function.get("name"))
        )
        if call.arguments:
            self._write_arguments("".join(call.arguments))

    def _emit(self, event: Json) -> None:
        self._emitted.append((event, self.follow(event)))

    def _take_emitted(self) -> list[tuple[Json, EventKind]]:
        events, self._emitted = self._emitted, []
        return events

    def _record_output(self, kind: EventKind, text: str = "") -> EventKind:
        """Notes one event's output, and returns what kind of event that makes it."""
        if kind not in ("reasoning", "text"):
            self.resumable = False
        elif not text:
            return "structure"
        elif kind == "text":
            self._text.append(text)
        else:
            self._reasoning.append(text)
            self.resumable &= not self._text
        return kind

    def _record_usage(self, usage: object) -> None:
        """Counts arrive in several events, and a zero only means that the event does not know."""
        if usage:
            self._usage |= {name: count for name, count in as_object(usage).items() if count}

    @abstractmethod
    def _write_start(self, model: str) -> None:
        """Emits the events that open the stream."""

    @abstractmethod
    def _write_text(self, channel: Channel, text: str) -> None:
        """Emits a delta, in the item that is open if it is of that kind, else in a new one."""

    @abstractmethod
    def _write_call(self, call_id: str, name: str) -> None:
        """Closes what is open, and opens a function call."""

    @abstractmethod
    def _write_arguments(self, arguments: str) -> None:
        """Emits a delta of the open function call."""

    @abstractmethod
    def _write_end(self, finish_reason: str) -> None:
        """Closes what is open, and ends the stream."""
