"""OpenAI's Chat Completions API: parsing its chunks, and accumulating them into a reply."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from fabric.protocol import sse
from fabric.protocol.base import ApiFormat, error_type
from fabric.protocol.json import Json, as_object, as_objects, as_string, loads, loads_object, without_nulls
from fabric.protocol.usage import ChatUsage


class ChatChoice(Struct, gc=False):
    """One choice of one chunk. Streamed chat has `delta`, unary chat `message`, and Completions `text`."""

    index: int | None = None
    delta: Json | None = None
    message: Json | None = None
    text: str | None = None
    finish_reason: str | None = None
    logprobs: Any = None

    @property
    def parts(self) -> Json:
        """The choice's output, in the shape of a chat message."""
        return self.delta or self.message or {"content": self.text}


class ChatChunk(Struct, gc=False):
    """The fields that the fabric reads, of one SSE event or of a unary reply."""

    choices: list[ChatChoice] | None = None
    usage: ChatUsage | None = None
    error: Any = None
    timings: Any = None


_decode = msgspec.json.Decoder(ChatChunk).decode


def parse_chunk(data: bytes) -> ChatChunk:
    """Raises msgspec.ValidationError for JSON of another shape, and ValueError if it is not JSON."""
    try:
        return _decode(data)
    except (ValueError, RecursionError):
        return msgspec.convert(loads(data), ChatChunk, strict=False)


def content_text(content: object) -> str:
    """The text of a message's content, which is a string or a list of parts."""
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        return "".join(content_text(part.get("text")) for part in content if isinstance(part, dict))
    return ""


def reasoning_text(message: Json) -> str:
    """The reasoning in a message or a delta. Engines use either name, and some send both."""
    return content_text(message.get("reasoning_content") or message.get("reasoning"))


@dataclass(eq=False)
class StreamedToolCall:
    """One tool call, as far as its deltas have arrived."""

    index: int
    fields: Json = field(default_factory=dict)
    function: Json = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)

    def to_json(self) -> Json:
        return self.fields | {"function": self.function | {"arguments": "".join(self.arguments)}}


class ToolCallAccumulator:
    """Joins the deltas in `tool_calls` into whole calls."""

    def __init__(self) -> None:
        self._calls: list[StreamedToolCall] = []
        self._by_index: dict[int, StreamedToolCall] = {}

    @property
    def calls(self) -> list[StreamedToolCall]:
        return sorted(self._calls, key=lambda call: call.index)

    def add(self, delta: Json, *, whole: bool = False) -> StreamedToolCall:
        """Returns the call that the delta began or extended. A unary reply's calls are `whole`."""
        index, function = delta.get("index"), as_object(delta.get("function"))
        indexed = isinstance(index, int) and not whole
        if whole or not isinstance(index, int):
            index = self._calls[-1].index if self._calls else 0
        call = self._by_index.get(index)
        if whole or call is None or _begins_another(delta, call, indexed):
            call = self._by_index[index] = StreamedToolCall(index)
            self._calls.append(call)
        call.fields |= {k: v for k, v in delta.items() if v and k not in ("index", "function")}
        call.function |= {k: v for k, v in function.items() if v}
        if more := function.get("arguments"):
            call.arguments.append(more if isinstance(more, str) else json.dumps(more))
        return call


def _begins_another(delta: Json, call: StreamedToolCall, indexed: bool) -> bool:
    """Some engines send every call under one index, or under none, so that only the ids tell them apart."""
    if not delta.get("id") or delta["id"] == call.fields.get("id"):
        return False
    return not indexed or bool(call.function.get("name") and as_object(delta.get("function")).get("name"))


class ChatDelta(Struct, gc=False):
    """What one chunk added to a reply. `tool_calls` holds the deltas as the engine sent them."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[Json] = []


class ChatAccumulator:
    """One choice of a Chat Completions or Completions reply, put together from its chunks."""

    def __init__(self, index: int = 0) -> None:
        self.index = index
        self.finish_reason: str | None = None
        self.usage: ChatUsage | None = None
        self.logprobs: dict[str, list[Any] | None] = {}
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._refusal: list[str] = []
        self._calls = ToolCallAccumulator()

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def refusal(self) -> str:
        return "".join(self._refusal)

    @property
    def tool_calls(self) -> list[Json]:
        """In the shape of a unary reply's, so they can be sent back in an assistant message."""
        return [call.to_json() for call in self._calls.calls]

    def add(self, data: bytes | None) -> ChatDelta | None:
        """Takes an event's payload or a unary reply. Returns None for anything else, such as `[DONE]`."""
        if not data or data == sse.DONE:
            return None
        try:
            chunk = parse_chunk(data)
        except ValueError:
            return None
        added = ChatDelta()
        self.usage = chunk.usage or self.usage
        for choice in chunk.choices or ():
            if (choice.index or 0) == self.index:
                self.add_choice(choice, added)
        return added

    def add_choice(self, choice: ChatChoice, added: ChatDelta) -> None:
        """Takes one parsed choice, and notes its output in `added`."""
        parts = choice.parts
        self.finish_reason = choice.finish_reason or self.finish_reason
        if choice.logprobs:
            self._add_logprobs(as_object(choice.logprobs))
        if text := content_text(parts.get("content")):
            self._text.append(text)
            added.text += text
            if len(parts) == 1:  # the fast path: nearly every chunk has text and nothing else
                return
        if reasoning := reasoning_text(parts):
            self._reasoning.append(reasoning)
            added.reasoning += reasoning
        if refusal := as_string(parts.get("refusal")):
            self._refusal.append(refusal)
        for delta in as_objects(parts.get("tool_calls")):
            self._calls.add(delta, whole=choice.delta is None)
            added.tool_calls.append(delta)

    def _add_logprobs(self, logprobs: Json) -> None:
        """In both APIs, each field of `logprobs` is null or a list with an entry per token."""
        for name, entries in logprobs.items():
            kept = self.logprobs.setdefault(name, None)
            if isinstance(entries, list):
                kept = self.logprobs[name] = kept or []
                kept += entries


def parse_error(status: int, body: bytes) -> Json:
    """OpenAI's error object, from an error body in any of the shapes that engines use."""
    document = loads_object(sse.payload(body) or body)
    error = document.get("error") or document
    fields = as_object(error)
    message = as_string(error) or as_string(fields.get("message")) or body.decode(errors="replace").strip()
    return {
        "message": message or f"The engine answered with status {status}",
        "type": error_type(status),
        "param": as_string(fields.get("param")) or None,
        "code": as_string(fields.get("code")) or None,
    }


class ChatApi(ApiFormat):
    _object = "chat.completion"

    def _fold(self, events: Iterator[Json]) -> Json:
        fields: Json = {}
        choices: dict[int, ChatAccumulator] = {}
        for chunk in events:
            fields |= without_nulls(chunk)
            for choice in msgspec.convert(chunk.get("choices") or [], list[ChatChoice], strict=False):
                if (index := choice.index or 0) not in choices:
                    choices[index] = ChatAccumulator(index)
                choices[index].add_choice(choice, ChatDelta())
        folded = [
            {"index": index, **self._output(choice), "finish_reason": choice.finish_reason}
            | ({"logprobs": choice.logprobs} if choice.logprobs else {})
            for index, choice in sorted(choices.items())
        ]
        return fields | {"object": self._object, "choices": folded}

    def _output(self, choice: ChatAccumulator) -> Json:
        """The fields of a unary reply's choice that hold what the model wrote."""
        more = {
            "reasoning_content": choice.reasoning,
            "refusal": choice.refusal,
            "tool_calls": choice.tool_calls,
        }
        message = {"role": "assistant", "content": choice.text}
        return {"message": message | {name: value for name, value in more.items() if value}}
