"""What the model says: from a request's body to the bytes of its reply, a token at a time."""

import base64
import hashlib
import random
import struct
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import msgspec

from fabric.protocol import routes
from fabric.testing import _dialects, _text
from fabric.testing._http import JSON, SSE
from fabric.testing._types import Refused, Settings

DONE = b"data: [DONE]\n\n"
CHARS_PER_TOKEN = 4
PROBE = "The quick brown fox jumps over the hippopot"

_encode = msgspec.json.encode
_random = random.Random()  # its own: a test that seeds `random` must not make sampling repeat


def event(value: object) -> bytes:
    return b"data: %s\n\n" % _encode(value)


class Answer:
    """A reply that takes `steps` decode steps. Each gives one of `pieces`, which may be empty."""

    status = 200
    content_type = JSON
    prompt = ""
    steps: int
    pieces: Iterator[bytes]

    def ending(self, cached: int) -> bytes:
        return b""


class Canned(Answer):
    def __init__(self, pieces: Iterable[bytes], content_type: str = JSON, status: int = 200) -> None:
        ready = list(pieces)
        self.steps, self.pieces = len(ready), iter(ready)
        self.content_type, self.status = content_type, status


def embeddings(body: dict[str, Any]) -> Answer:
    """Eight dimensions, which depend on the text alone."""
    texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
    data = []
    for index, text in enumerate(texts):
        vector = [byte / 256 for byte in hashlib.sha256(str(text).encode()).digest()[:8]]
        packed = base64.b64encode(struct.pack("<8f", *vector)).decode()
        embedding = packed if body.get("encoding_format") == "base64" else vector
        data.append({"object": "embedding", "index": index, "embedding": embedding})
    tokens = sum(tokens_in(str(text)) for text in texts)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return Canned([_encode({"object": "list", "model": body.get("model"), "data": data, "usage": usage})])


class Part(NamedTuple):
    """A run of tokens in one field. JSON and tool calls wrap theirs in an object."""

    field: Literal["reasoning_content", "content", "arguments"]
    numbers: range
    wrapped: bool = False


class Choice(NamedTuple):
    number: int
    stem: str


class Completion(Answer):
    """A chat or text completion."""

    def __init__(self, engine: Settings, route: str, body: dict[str, Any]) -> None:
        self._body = body
        self._chat = route == routes.CHAT
        self._streamed = bool(body.get("stream"))
        self.content_type = SSE if self._streamed else JSON
        self.extra: dict[str, object] = {}
        self.question, self._partial = self._read_prompt(engine)
        self._echoes = self._chat and engine.kind == "llama.cpp" and not self._streamed
        self._envelope: dict[str, Any] = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{_random.getrandbits(128):032x}",
            "object": "chat.completion" + ".chunk" * self._streamed if self._chat else "text_completion",
            "created": 1_700_000_000,
            "model": body.get("model"),
        }
        try:
            begun = _text.unfinished(self._partial)
        except ValueError as error:
            raise Refused(f"the partial answer is broken: {error}") from None
        self._choices = [Choice(i, self._stem(engine, begun, i)) for i in range(body.get("n") or 1)]
        self._plan(engine, begun.tokens if begun else 0)
        self.pieces = self._events() if self._streamed else (b"" for _ in range(self.steps))

    def _read_prompt(self, engine: Settings) -> tuple[str, str]:
        """Sets the whole prompt. Returns the question, and the text that the answer goes on from."""
        if not self._chat:
            self.prompt = str(self._body["prompt"])
            return self.prompt, self.prompt if engine.continues else ""
        turns = [(message["role"], _words(message.get("content"))) for message in self._body["messages"]]
        self.prompt = "".join(words for _, words in turns)
        question = next((words for role, words in reversed(turns) if role == "user"), "")
        role, words = turns[-1]
        return question, words if _dialects.continues_chat(engine, self._body) and role == "assistant" else ""

    def _stem(self, engine: Settings, begun: _text.Reading | None, choice: int) -> str:
        greedy, seed = self._body.get("temperature") == 0, self._body.get("seed")
        if greedy or seed is not None:
            writer, sample = _text.ANY_ENGINE, _text.digest(f"{engine.weights} {greedy or (seed, choice)}")
        else:
            writer, sample = engine.name, f"{_random.getrandbits(16):04x}"
        return _text.stem(writer, begun.mark if begun else _text.digest(self.question) + sample)

    def _plan(self, engine: Settings, first: int) -> None:
        body, limit = self._body, _dialects.token_limit(engine, self._body)
        self.steps = limit or max(engine.length - first, 0)
        thoughts = min(engine.reasoning, self.steps) if self._chat and not first else 0
        calls = self._chat and body.get("tools") and body.get("tool_choice") != "none"
        self._tool = body["tools"][0]["function"]["name"] if calls and not _after_tool(body) else None
        as_json = (body.get("response_format") or {}).get("type", "text") != "text"
        numbers = range(first, first + self.steps - thoughts)
        said = Part("arguments", numbers, True) if self._tool else Part("content", numbers, as_json)
        self._parts = [part for part in (Part("reasoning_content", range(thoughts)), said) if part.numbers]
        self._finish = "tool_calls" if self._tool else "length" if limit else "stop"

    def _events(self) -> Iterator[bytes]:
        opening = b""
        if self._chat:
            opening = b"".join(self._event(c, {"role": "assistant", "content": ""}) for c in self._choices)
        for part in self._parts:
            for events in zip(*(self._part_events(choice, part) for choice in self._choices), strict=True):
                yield opening + b"".join(events)
                opening = b""

    def _part_events(self, choice: Choice, part: Part) -> Iterator[bytes]:
        # Encoding one event per token would cost more than everything else that the engine does.
        before, _, after = self._delta(choice, part, choice.stem + "\0").rpartition(rb"\u0000")
        edges = (part.numbers[0], part.numbers[-1])
        for number in part.numbers:
            if part.wrapped and number in edges:
                yield self._delta(choice, part, _token(choice, part, number), opens=number == edges[0])
            else:
                yield b"%s%d%s" % (before, number, after)

    def _delta(self, choice: Choice, part: Part, text: str, *, opens: bool = False) -> bytes:
        if part.field != "arguments":
            return self._event(choice, {part.field: text})
        call = self._call(choice, text) if opens else {"function": {"arguments": text}}
        return self._event(choice, {"tool_calls": [{"index": 0, **call}]})

    def _call(self, choice: Choice, arguments: str) -> dict[str, Any]:
        function = {"name": self._tool, "arguments": arguments}
        return {
            "id": f"call_{self._envelope['id'][-16:]}{choice.number}",
            "type": "function",
            "function": function,
        }

    def _event(self, choice: Choice, delta: dict[str, Any], finish: str | None = None) -> bytes:
        return event({**self._envelope, "choices": [self._choice(choice, delta, finish)]})

    def _choice(self, choice: Choice, said: dict[str, Any], finish: str | None) -> dict[str, object]:
        key = "delta" if self._streamed else "message"
        fields = {key: said} if self._chat else {"text": said.get("content") or ""}
        return {"index": choice.number, **fields, "logprobs": None, "finish_reason": finish}

    def _message(self, choice: Choice) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": None}
        for part in self._parts:
            message[part.field] = "".join(_token(choice, part, number) for number in part.numbers)
        if arguments := message.pop("arguments", None):
            message["tool_calls"] = [self._call(choice, arguments)]
        if self._echoes and self._partial:
            message["content"] = self._partial + (message["content"] or "")
        return message

    def ending(self, cached: int) -> bytes:
        asked, written = tokens_in(self.prompt), self.steps * len(self._choices)
        usage = {
            "prompt_tokens": asked,
            "completion_tokens": written,
            "total_tokens": asked + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        if not self._streamed:
            choices = [self._choice(choice, self._message(choice), self._finish) for choice in self._choices]
            return _encode({**self._envelope, "choices": choices, "usage": usage, **self.extra})
        events = [self._event(choice, {}, self._finish) for choice in self._choices]
        if (self._body.get("stream_options") or {}).get("include_usage"):
            events.append(event({**self._envelope, "choices": [], "usage": usage}))
        return b"".join(events) + DONE

    def as_probe(self) -> bytes:
        """The whole reply to the question that tells whether an engine continues."""
        said = {"content": "amus." if self._partial.endswith(PROBE) else "The quick brown"}
        reply = {**self._envelope, "choices": [self._choice(self._choices[0], said, "length")]}
        return event(reply) + DONE if self._streamed else _encode(reply)


def _token(choice: Choice, part: Part, number: int) -> str:
    before = '{"text":"' if part.wrapped and number == part.numbers[0] else ""
    after = '"}' if part.wrapped and number == part.numbers[-1] else ""
    return f"{before}{choice.stem}{number}{after}"


def _words(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content)
    return "" if content is None else str(content)


def _after_tool(body: dict[str, Any]) -> bool:
    return bool(body["messages"][-1]["role"] == "tool")


def tokens_in(text: str) -> int:
    return -(-len(text) // CHARS_PER_TOKEN)
