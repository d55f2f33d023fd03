"""Translation between Chat Completions and an API with typed events (Responses, Messages).

It has two uses. One is to serve such an API on an engine that has only chat. The other is failover:
when an engine's native stream breaks off, the chunks of a chat continuation are translated into the
stream that the client already has open.
"""

from abc import ABC, abstractmethod
from typing import Literal

from fabric.protocol import sse
from fabric.protocol.json import Json, dumps

EventKind = Literal["reasoning", "text", "call", "other_output", "structure", "ping", "end"]
"""What an event is to the worker.

- reasoning, text: a delta that is not empty.
- call: any event of a function call, from the one that opens it.
- other_output: output that a chat prefix cannot stand for, such as a refusal or a hosted tool's item.
- structure: starts, stops, `done` events, empty deltas and signatures.
- ping: a keep-alive.
- end: the last event of a stream that finished.
"""


class Untranslatable(Exception):
    """A request that Chat Completions cannot express. The message names the field and quotes no value."""


class EventStream(ABC):
    """The state of one reply's stream, as its client sees it.

    Its implementation is apart, in stream.py, because that needs chat.py, which depends on this module.
    """

    id: str
    """The id of the response or message. Empty until the stream has opened."""
    ended: bool
    resumable: bool
    """Whether a chat prefix of `reasoning` and then `text` stands for all the output so far."""
    completes_at_limit = False
    """Set it to end a Responses stream with `response.completed` even at the token limit.

    llama.cpp and Ollama do that, so their users may not handle `response.incomplete`.
    """

    @property
    @abstractmethod
    def reasoning(self) -> str:
        """All the reasoning so far."""

    @property
    @abstractmethod
    def text(self) -> str:
        """All the text so far."""

    @property
    @abstractmethod
    def usage(self) -> tuple[int, int]:
        """Input and output tokens, each 0 if unknown."""

    @property
    @abstractmethod
    def cached_tokens(self) -> int:
        """The input tokens that came from the prefix cache."""

    @abstractmethod
    def follow(self, event: Json) -> EventKind:
        """Records one event of the engine's native stream. Never raises, whatever the event's shape."""

    @abstractmethod
    def translate(self, chunk: Json) -> list[tuple[Json, EventKind]]:
        """The events for one chat chunk, already recorded. They never end the stream: `finish` does."""

    @abstractmethod
    def finish(self) -> list[tuple[Json, EventKind]]:
        """The events that close whatever is open and end the stream."""

    @abstractmethod
    def delta_text(self, event: Json) -> str:
        """The text of a "reasoning" or "text" event."""

    @abstractmethod
    def with_delta_text(self, event: Json, text: str) -> Json:
        """A copy of a "reasoning" or "text" event that carries other text."""


class Translation(ABC):
    @abstractmethod
    def chat_request(self, request: Json) -> Json:
        """The chat request that renders to the same prompt. Raises Untranslatable."""

    @abstractmethod
    def reply(self, request: Json, chat_reply: Json) -> Json:
        """A unary chat reply in this API's shape."""

    @abstractmethod
    def error(self, status: int, chat_error: bytes) -> Json:
        """The body of an engine's chat error in this API's shape."""

    @abstractmethod
    def stream(self, request: Json) -> EventStream:
        """The state of a new stream that answers this request."""


def encode_event(event: Json) -> bytes:
    """A typed event as SSE. Anthropic's client ignores an event that has no `event:` line."""
    name = "".join(str(event.get("type", "")).splitlines())
    return b"event: %s\n%s" % (name.encode(errors="replace"), sse.encode(dumps(event)))
