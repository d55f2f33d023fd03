"""How far a streamed chat or completions answer has got, and so how it could go on."""

from collections.abc import Iterator
from typing import Any

from fabric.jobs import Resume
from fabric.protocol import answer, sse
from fabric.protocol.answer import Choice, Chunk
from fabric.protocol.params import RequestParams

TEXTS = ("reasoning_content", "reasoning", "refusal", "content")
"""The fields of a delta that are pieces of a text."""

_IDENTITY = ("id", "object", "created", "model", "system_fingerprint")


class Progress:
    """Follows the chunks of a job over all its attempts. It keeps no text."""

    def __init__(self, ask: RequestParams) -> None:
        self.ask = ask
        self.resume: Resume = "restart"
        self.plain = ask.continuable
        """Whether all of it can be continued."""
        self.tokens = 0
        """The engine's running count where it gives one, and otherwise one for each content event."""
        self.input_tokens = 0
        self.closed = False
        """Whether `[DONE]` has been seen."""
        self.open: set[int] = set()
        self.ended: set[int] = set()
        """This and `open` are the choices with and without a finish reason."""
        self._repeatable = ask.repeatable
        self._calls_tools = False
        self._has_usage = False
        self._first = b"{}"
        self._steady_until = 0

    def add(self, chunk: Chunk, payload: bytes) -> int:
        """Takes the next chunk, and returns how many content events it holds."""
        choices = chunk.choices or ()
        if self.tokens + 1 < self._steady_until and len(choices) == 1 and not chunk.usage:
            # One more piece of the only text changes nothing but the count.
            choice = choices[0]
            delta = choice.delta
            if delta and len(delta) == 1 and not choice.finish_reason:
                content = delta.get("content")
                if content and type(content) is str:
                    self.tokens += 1
                    return 1

        if choices and not (self.open or self.ended):
            self._first = payload
        events = sum(map(self._add_choice, choices))
        self.tokens += events
        if (usage := chunk.usage) and usage.completion_tokens:  # Ollama puts zeros on every chunk
            self.tokens = usage.completion_tokens
            self.input_tokens = usage.prompt_tokens or 0
            self._has_usage = not self.open
        if events or self.ended or self.resume != "restart":
            self.assess()
        return events

    def add_unreadable(self) -> None:
        """Takes output that nothing can be built on."""
        self.plain = self._repeatable = False
        self.assess()

    def assess(self) -> None:
        ask = self.ask
        # A tool call's events outnumber its tokens, so they cannot show that the limit was reached.
        limit = ask.limit * ask.choices if ask.limit and not self._calls_tools else 2**63
        # The first event of an echo may be the prompt alone.
        if len(self.ended) >= ask.choices or self.tokens - ask.echo >= limit or self.closed:
            self.resume = "finished"
        elif self.plain:
            self.resume = "either" if self._repeatable else "continue"
        else:
            self.resume = "replay" if self._repeatable else "never"
        self._steady_until = limit if ask.choices == 1 else 0

    def close(self) -> bool:
        """Takes `[DONE]`, if the answer is whole. An engine that ignores `n` has fewer choices."""
        self.closed = bool(self.ended) and not self.open
        if self.closed:
            self.resume = "finished"
        return self.closed

    def identity(self) -> dict[str, Any]:
        """The fields that every chunk of the answer shares."""
        first = answer.loads(self._first)
        return {name: first[name] for name in _IDENTITY if name in first}

    def closing(self) -> bytes:
        """The events that a finished answer still lacks."""
        if self.closed:
            return b""
        chunks = [self.identity() | fields for fields in self._missing()]
        return b"".join(map(sse.encode, [*map(answer.dumps, chunks), sse.DONE]))

    def _missing(self) -> Iterator[dict[str, Any]]:
        nothing: dict[str, Any] = {"delta": {}} if self.ask.chat else {"text": ""}
        for index in sorted(self.open):
            yield {"choices": [{"index": index, **nothing, "finish_reason": "length"}]}
        if self.ask.wants_usage and not self._has_usage:
            counts = {"prompt_tokens": self.input_tokens, "completion_tokens": self.tokens}
            yield {"choices": [], "usage": counts | {"total_tokens": sum(counts.values())}}

    def _add_choice(self, choice: Choice) -> bool:
        index, parts = choice.index or 0, choice.parts
        if choice.finish_reason:
            self.ended.add(index)
            self.open.discard(index)
        elif index not in self.ended:
            self.open.add(index)

        spoke = False
        for name, value in parts.items():
            if not value or name == "role":
                continue
            if name in TEXTS and isinstance(value, str):
                self.plain &= name == "content"
            elif name == "tool_calls":
                self.plain, self._calls_tools = False, True
                self._repeatable &= isinstance(value, list) and all(map(_is_call_piece, value))
            elif name in (*TEXTS, "audio", "function_call") or not _annotates(parts):
                self.plain = self._repeatable = False
            else:
                continue
            spoke = True
        return spoke


def _annotates(parts: dict[str, Any]) -> bool:
    """Whether a field that nobody has heard of is only a note on something known beside it."""
    return any(parts.get(name) for name in (*TEXTS, "tool_calls", "role"))


def _is_call_piece(piece: object) -> bool:
    """Whether a replay could be checked against it."""
    if not isinstance(piece, dict) or not isinstance(piece.get("index"), int):
        return False
    function = piece.get("function") or {}
    return isinstance(function, dict) and all(isinstance(text or "", str) for text in function.values())
