"""How far a streamed chat or completions answer has got, and so how it could be resumed."""

from collections.abc import Iterator

from fabric.jobs import Needs, Resume
from fabric.protocol import sse
from fabric.protocol.chat import ChatChoice, ChatChunk
from fabric.protocol.json import Json, dumps, loads
from fabric.protocol.params import RequestParams, has_media
from fabric.protocol.usage import usage_in_timings

REASONING_FIELDS = ("reasoning_content", "reasoning")
TEXT_FIELDS = (*REASONING_FIELDS, "refusal", "content")
"""The fields of a delta that are pieces of a text."""

_IDENTITY = ("id", "object", "created", "model", "system_fingerprint")


def needs_of(params: RequestParams, chat_body: bytes, *, reasoning: bool, text: bool) -> Needs:
    """What it takes to continue a chat answer that has reasoning, text or both. Empty if nothing will do."""
    if not (params.continuable and params.chat) or (text and params.grammar == "other"):
        return ()
    needs: Needs = ("reasoning",) if reasoning else ("text",)
    if reasoning and has_media(chat_body):
        needs += ("media",)
    return (*needs, "json") if text and params.grammar else needs


class GrowingText:
    """The reasoning or the text of an answer."""

    __slots__ = ("_checkpointed", "begun", "pieces")

    def __init__(self) -> None:
        self.pieces: list[str] = []
        """Those since the last checkpoint."""
        self.begun = False
        """Whether it has more than whitespace, such as the line breaks of an empty think block."""
        self._checkpointed: list[str] = []

    def __str__(self) -> str:
        return "".join([*self._checkpointed, *self.pieces])

    def add(self, piece: str) -> None:
        self.pieces.append(piece)
        self.begun = self.begun or not piece.isspace()

    def checkpoint(self) -> str:
        """What was added since the last checkpoint."""
        self._checkpointed.append("".join(self.pieces))
        self.pieces.clear()
        return self._checkpointed[-1]


class ChatProgress:
    """Follows the chunks of a job over all its attempts."""

    def __init__(self, params: RequestParams, body: bytes) -> None:
        self.params, self._body = params, body
        self.resume: Resume = "restart"
        self.needs: Needs = ()
        self.plain = params.continuable and not params.grammar
        """Whether all of it is unconstrained `content`, which `Resume` alone can describe."""
        self.reasoning, self.text = GrowingText(), GrowingText()
        self.reasoning_fields: tuple[str, ...] = ()
        """The names under which the reader gets reasoning. Engines differ, and some send both."""
        self.tokens = 0
        """The engine's running count where it gives one, and otherwise one for each event with output."""
        self.input_tokens = self.cached_tokens = 0
        self.calls_tools = False
        self.closed = False
        """Whether `[DONE]` has been seen."""
        self.open: set[int] = set()
        self.ended: set[int] = set()
        """This and `open` are the choices with and without a finish reason."""
        self.repeatable = params.repeatable
        self._reasoning_then_text = True
        self._phase: tuple[bool, bool] | None = None
        self._has_usage = False
        self._first = b"{}"
        self._first_checkpointed = False
        # The fast path: until this many tokens, one more piece under this field changes only the count.
        self._steady_until, self.steady_field, self._steady_pieces = 0, "content", self.text.pieces

    @property
    def continuable(self) -> bool:
        return self.plain or bool(self.needs)

    def piece_in(self, chunk: ChatChunk) -> str | None:
        """The chunk's text, if it has nothing else and goes on in `steady_field`."""
        if not (self._steady_until and chunk.choices and len(chunk.choices) == 1) or chunk.usage:
            return None
        choice = chunk.choices[0]
        alone = choice.delta and len(choice.delta) == 1 and not choice.finish_reason
        piece = choice.parts.get(self.steady_field) if alone else None
        return piece if isinstance(piece, str) else None

    def add_piece(self, piece: str) -> bool:
        """Takes a token that goes on in `steady_field`, unless it is the last and so needs `add`."""
        if self.tokens + 1 >= self._steady_until:
            return False
        self._steady_pieces.append(piece)
        self.tokens += 1
        return True

    def add(self, chunk: ChatChunk, payload: bytes) -> int:
        """Takes the next chunk, and returns how many of its choices have output."""
        choices = chunk.choices or ()
        if choices and not (self.open or self.ended):
            self._first = payload
        events = sum(map(self._add_choice, choices))
        self.tokens += events
        usage = chunk.usage or (usage_in_timings(chunk.timings) if chunk.timings and self.ended else None)
        if usage and usage.completion_tokens:  # Ollama puts zeros on every chunk
            self.tokens = usage.completion_tokens
            self.input_tokens, self.cached_tokens = usage.prompt_tokens or 0, usage.cached_tokens or 0
            self._has_usage = bool(chunk.usage) and not self.open
        if events or self.ended or self.resume != "restart":
            self.assess()
        return events

    def add_unreadable(self) -> None:
        """Takes output that nothing can be built on."""
        self.plain = self.repeatable = self._reasoning_then_text = False
        self.assess()

    def assess(self) -> None:
        params = self.params
        # A tool call's events outnumber its tokens, so they cannot show that the limit was reached.
        limit = params.limit * params.choices if params.limit and not self.calls_tools else 2**63
        # The first event of an echo may be the prompt alone.
        if len(self.ended) >= params.choices or self.tokens - params.echo >= limit or self.closed:
            self.resume = "finished"
        elif self.plain:
            self.resume = "either" if self.repeatable else "continue"
        else:
            self.resume = "replay" if self.repeatable else "never"

        phase = self.reasoning.begun, self.text.begun
        if self.plain or not self._reasoning_then_text:
            self.needs = ()
        elif phase != self._phase:
            self.needs = needs_of(params, self._body, reasoning=phase[0], text=phase[1])
            self._phase = phase
        if self.text.begun:
            self.steady_field, self._steady_pieces = "content", self.text.pieces
        elif self.reasoning.begun:
            self.steady_field, self._steady_pieces = self.reasoning_fields[0], self.reasoning.pieces
        self._steady_until = limit if params.choices == 1 and any(phase) else 0

    def close(self) -> bool:
        """Takes `[DONE]`, if the answer is whole. An engine that ignores `n` has fewer choices."""
        self.closed = bool(self.ended) and not self.open
        if self.closed:
            self.resume = "finished"
        return self.closed

    def first_chunk(self) -> Json:
        first: Json = loads(self._first)
        return first

    def identity(self) -> Json:
        """The fields that every chunk of the answer shares."""
        first = self.first_chunk()
        return {name: first[name] for name in _IDENTITY if name in first}

    def checkpoint(self) -> bytes:
        """Events that stand for all that was added since the last checkpoint. Needs `continuable`."""
        reasoning, text = self.reasoning.checkpoint(), self.text.checkpoint()
        choice: Json = {"text": text}
        if self.params.chat:
            choice = {"delta": dict.fromkeys(self.reasoning_fields, reasoning) | {"content": text}}
        if self._first_checkpointed:
            return sse.encode(dumps({"choices": [choice]}))
        self._first_checkpointed = True
        choice["logprobs"] = {"text_offset": text_offsets(self.first_chunk()["choices"][0])[:1]}
        return sse.encode(dumps(self.identity() | {"choices": [choice]}))

    def trailer(self) -> bytes:
        """The events that a finished answer still lacks."""
        if self.closed:
            return b""
        chunks = [self.identity() | fields for fields in self._missing()]
        return b"".join(map(sse.encode, [*map(dumps, chunks), sse.DONE]))

    def _missing(self) -> Iterator[Json]:
        nothing: Json = {"delta": {}} if self.params.chat else {"text": ""}
        for index in sorted(self.open):
            yield {"choices": [{"index": index, **nothing, "finish_reason": "length"}]}
        if self.params.wants_usage and not self._has_usage:
            counts = {"prompt_tokens": self.input_tokens, "completion_tokens": self.tokens}
            yield {"choices": [], "usage": counts | {"total_tokens": sum(counts.values())}}

    def _add_choice(self, choice: ChatChoice) -> bool:
        index, parts = choice.index or 0, choice.parts
        if choice.finish_reason:
            self.ended.add(index)
            self.open.discard(index)
        elif index not in self.ended:
            self.open.add(index)

        has_output = False
        for name, value in parts.items():
            if not value or name == "role":
                continue
            if name in TEXT_FIELDS and isinstance(value, str):
                self.plain &= name == "content"
                self._reasoning_then_text &= name != "refusal"
            elif name == "tool_calls":
                self.plain, self._reasoning_then_text, self.calls_tools = False, False, True
                self.repeatable &= isinstance(value, list) and all(map(_is_call_delta, value))
            elif name in (*TEXT_FIELDS, "audio", "function_call") or not _annotates(parts):
                self.plain = self.repeatable = self._reasoning_then_text = False
            else:
                continue
            has_output = True
        if has_output and not index:
            self._add_texts(parts)
        return has_output

    def _add_texts(self, parts: Json) -> None:
        if fields := tuple(name for name in REASONING_FIELDS if parts.get(name) and type(parts[name]) is str):
            self._reasoning_then_text &= not self.text.begun
            self.reasoning_fields = self.reasoning_fields or fields
            self.reasoning.add(parts[fields[0]])
        if (text := parts.get("content")) and type(text) is str:
            self.text.add(text)


def text_offsets(choice: Json) -> list[int]:
    """Where in the answer each token of a completions chunk starts, if logprobs were asked for."""
    logprobs = choice.get("logprobs")
    offsets = logprobs.get("text_offset") if isinstance(logprobs, dict) else None
    return offsets if isinstance(offsets, list) and all(isinstance(at, int) for at in offsets) else []


def _annotates(parts: Json) -> bool:
    """Whether an unknown field of this delta is only a note on a known one beside it."""
    return any(parts.get(name) for name in (*TEXT_FIELDS, "tool_calls", "role"))


def _is_call_delta(delta: object) -> bool:
    """Whether this entry of `tool_calls` has the usual shape, so that a replay can be checked against it."""
    if not isinstance(delta, dict) or not isinstance(delta.get("index"), int):
        return False
    function = delta.get("function") or {}
    return isinstance(function, dict) and all(isinstance(text or "", str) for text in function.values())
