"""What a chat or completions reply says, whether it comes whole or as chunks."""

import json
from typing import Any

import msgspec
from msgspec import Struct

from fabric.protocol import sse


class TokenDetails(Struct, gc=False):
    cached_tokens: int | None = None


class Usage(Struct, gc=False):
    """Token counts, under OpenAI's names."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: TokenDetails | None = None

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


class Choice(Struct, gc=False):
    """One choice of one chunk. A stream of chat has `delta`, whole chat `message`, completions `text`."""

    index: int | None = None
    delta: dict[str, Any] | None = None
    message: dict[str, Any] | None = None
    text: str | None = None
    finish_reason: str | None = None

    @property
    def parts(self) -> dict[str, Any]:
        """What it says, in the shape of a chat message."""
        return self.delta or self.message or {"content": self.text}


class Chunk(Struct, gc=False):
    """The fields that the fabric reads, of one event or of a whole reply."""

    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(Chunk).decode


def loads(data: bytes) -> Any:
    """JSON as engines write it, which may hold -Infinity or half a character. Raises ValueError."""
    try:
        return json.loads(data.decode("utf-8-sig", "replace"), strict=False)
    except RecursionError:
        raise ValueError("JSON nested too deeply") from None


def loads_object(data: bytes) -> dict[str, Any]:
    """The JSON object, or an empty one if the data is anything else."""
    try:
        document = loads(data)
    except ValueError:
        return {}
    return document if isinstance(document, dict) else {}


def dumps(value: object) -> bytes:
    """The inverse of `loads`. Half a character goes back as its escape."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def parse(data: bytes) -> Chunk:
    """Raises msgspec.ValidationError for JSON of another shape, and ValueError if it is not JSON."""
    try:
        return _decode(data)
    except (ValueError, RecursionError):
        return msgspec.convert(loads(data), Chunk, strict=False)


class Step(Struct, gc=False):
    """What one chunk added to an answer. `tool_calls` are the pieces as they came."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = []


class Answer:
    """One choice of a reply, put together from its chunks."""

    def __init__(self, index: int = 0) -> None:
        self.index = index
        self.finish_reason: str | None = None
        self.usage: Usage | None = None
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: dict[int, tuple[dict[str, Any], list[str]]] = {}

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """In the shape of an unstreamed reply's, so they can go back in an assistant message."""
        return [
            call | {"function": call["function"] | {"arguments": "".join(arguments)}}
            for _, (call, arguments) in sorted(self._calls.items())
        ]

    def add(self, data: bytes | None) -> Step | None:
        """Takes an event's payload, or a whole reply. None if that is no chunk: a comment, `[DONE]`."""
        if not data or data == sse.DONE:
            return None
        try:
            chunk = parse(data)
        except ValueError:
            return None
        step = Step()
        self.usage = chunk.usage or self.usage
        for choice in chunk.choices or ():
            if (choice.index or 0) == self.index:
                self._add_choice(choice, step)
        return step

    def _add_choice(self, choice: Choice, step: Step) -> None:
        parts = choice.parts
        self.finish_reason = choice.finish_reason or self.finish_reason
        if text := words(parts.get("content")):
            self._text.append(text)
            step.text += text
            if len(parts) == 1:  # as for nearly every token
                return
        # vLLM sends the same words under both names.
        if reasoning := words(parts.get("reasoning_content") or parts.get("reasoning")):
            self._reasoning.append(reasoning)
            step.reasoning += reasoning
        if isinstance(pieces := parts.get("tool_calls"), list):
            for piece in pieces:
                if isinstance(piece, dict):
                    self._add_call(piece, whole=choice.delta is None)
                    step.tool_calls.append(piece)

    def _add_call(self, piece: dict[str, Any], *, whole: bool) -> None:
        index = piece.get("index")
        if whole or not isinstance(index, int):
            # With no index, an id starts a call and any other piece extends the last one.
            index = max(self._calls, default=-1) + (whole or bool(piece.get("id")))
        call, arguments = self._calls.setdefault(index, ({"function": {}}, []))
        call |= {key: value for key, value in piece.items() if value and key not in ("index", "function")}
        if isinstance(function := piece.get("function"), dict):
            call["function"] |= {key: value for key, value in function.items() if value}
            if more := function.get("arguments"):
                arguments.append(more if isinstance(more, str) else json.dumps(more))


def words(content: object) -> str:
    """The text of a message's content, which is a string or a list of parts."""
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        return "".join(words(part.get("text")) for part in content if isinstance(part, dict))
    return ""


def token_counts(usage: object) -> tuple[int, int]:
    """Input and output tokens, from the usage of any dialect."""
    if not isinstance(usage, dict):
        return 0, 0

    def count(*names: str) -> int:
        return sum(value for name in names if isinstance(value := usage.get(name), int))

    # Anthropic's input leaves out what came from the cache or went into it.
    inputs = count("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    return count("prompt_tokens") or inputs, count("completion_tokens") or count("output_tokens")
