"""What the SDK hands back."""

import base64
import struct
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from fabric.core.feed import Piece
from fabric.errors import EngineError
from fabric.protocol import sse
from fabric.protocol.chat import ChatDelta
from fabric.protocol.json import loads


def decode(data: bytes, content_type: str = "application/json") -> Any:
    """The value of a JSON body. Any other stays bytes."""
    if content_type.partition(";")[0].strip().lower().endswith(("/json", "+json")):
        try:
            return loads(data)
        except ValueError:
            pass
    return data


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts for the whole job. One that the engine did not report is 0."""

    input_tokens: int
    output_tokens: int
    cached_tokens: int
    """How many of the input tokens came from the engine's prefix cache."""


class Chunk:
    """One event of a stream.

    `text`, `reasoning` and `tool_calls` are what it adds to the first choice, and may all be empty.
    The tool calls are pieces, as the engine sent them: the stream's `result()` has them whole.
    """

    __slots__ = ("_content_type", "_data", "_end", "_piece", "reasoning", "text", "tool_calls")

    def __init__(self, step: ChatDelta, data: bytes, content_type: str, piece: Piece, end: int) -> None:
        self.text: str = step.text
        self.reasoning: str = step.reasoning
        self.tool_calls: list[dict[str, Any]] = step.tool_calls
        self._data = data
        self._content_type = content_type
        self._piece = piece
        self._end = end

    @property
    def raw(self) -> Any:
        """The engine's event with every field, parsed on each use. Bytes if it is not JSON."""
        return decode(self._data, self._content_type)

    @property
    def cursor(self) -> str:
        """Give it to `job.stream(after=...)`, in any process, to go on after this chunk."""
        return self._piece.cursor(self._end)

    def __repr__(self) -> str:
        return f"Chunk(text={self.text!r}, reasoning={self.reasoning!r}, tool_calls={self.tool_calls!r})"


@dataclass(frozen=True, kw_only=True)
class BaseResult:
    """A finished job: what the engine sent, and who made it."""

    job_id: str
    model: str
    provider: str
    """The kind of engine: vllm, llama.cpp, ollama and so on."""
    worker: str
    """The name of the worker that finished the job."""
    attempts: int
    usage: Usage
    content_type: str = field(repr=False)
    content: bytes = field(repr=False)
    """The engine's reply, byte for byte."""

    @cached_property
    def raw(self) -> Any:
        """The reply with every field: its JSON, a list of its events if it was a stream, or else bytes."""
        if not sse.is_stream(self.content_type):
            return decode(self.content, self.content_type)
        return [decode(data) for data in sse.payloads(self.content) if data and data != sse.DONE]


@dataclass(frozen=True, kw_only=True)
class Result(BaseResult):
    """A whole answer. Its fields describe the first choice, and `raw` has any others."""

    text: str
    reasoning: str
    tool_calls: list[dict[str, Any]]
    """In OpenAI's shape, ready to go back in an assistant message."""
    finish_reason: str | None


@dataclass(frozen=True, kw_only=True)
class Embeddings(BaseResult):
    """One vector for each input, in the order of the inputs."""

    vectors: list[list[float]] = field(repr=False)

    @classmethod
    def of(cls, reply: BaseResult) -> Self:
        try:
            rows = sorted(loads(reply.content)["data"], key=lambda row: row.get("index", 0))
            vectors = [_vector(row["embedding"]) for row in rows]
        except (AttributeError, LookupError, TypeError, ValueError, struct.error):
            vectors = []
        if not vectors or not all(vectors):
            raise EngineError(
                f"The reply holds no embeddings. Is {reply.model} an embedding model?",
                job_id=reply.job_id,
                body=reply.content,
                content_type=reply.content_type,
            )
        return cls(
            vectors=vectors, **{name: getattr(reply, name) for name in BaseResult.__dataclass_fields__}
        )


def _vector(embedding: Any) -> list[float]:
    if isinstance(embedding, str):
        return [number for (number,) in struct.iter_unpack("<f", base64.b64decode(embedding))]
    return list(embedding)
