"""What a test tells a simulated engine, and what it hears back."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec
from msgspec import Meta, Struct

from fabric.errors import InvalidRequest, validation_message
from fabric.fleet import Role

TOKENIZER_ROUTES = ("/tokenize", "/detokenize")
"""Faults and scripted replies apply to these only if they name them."""

T = TypeVar("T")
Kind = Literal["vllm", "sglang", "llama.cpp", "ollama", "fastdeploy", "openai"]
FaultKind = Literal["status", "error", "cut", "end", "hold", "crash", "term"]
Tokenizer = Literal["word", "subword"]
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(ge=0)]
Status = Annotated[int, Meta(ge=200, le=599)]
Port = Annotated[int, Meta(ge=0, le=65_535)]


def checked(values: Mapping[str, object], kind: type[T]) -> T:
    try:
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"Simulated engine: {validation_message(error)}") from None


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    port: Annotated[Port, Meta(description="on 127.0.0.1; 0 takes a free one")] = 0
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]+\Z", description="signs sampled tokens")] = "a"
    kind: Annotated[Kind, Meta(description="vllm, sglang, llama.cpp, ollama, fastdeploy or openai")] = "vllm"
    models: Annotated[tuple[str, ...], Meta(description="the names it serves")] = ("m",)
    slots: Annotated[Positive, Meta(description="requests that run at once; more wait")] = 64
    pace: Annotated[Seconds, Meta(description="seconds between tokens; 0 writes all at once")] = 0.002
    prefill: Annotated[Seconds, Meta(description="seconds per prompt token that is not cached")] = 0
    cache: Annotated[Count, Meta(description="prompt tokens that the prefix cache holds")] = 0
    length: Annotated[Positive, Meta(description="tokens in an answer with no limit")] = 16
    reasoning: Annotated[Count, Meta(description="how many of an answer's tokens are reasoning")] = 0
    tool_calls: Annotated[Positive, Meta(description="calls in one answer to a request with tools")] = 1
    tool_rounds: Annotated[Positive, Meta(description="answers with calls before one with text")] = 1
    preamble: Annotated[Count, Meta(description="tokens of text before the first tool call")] = 0
    tokenizer: Annotated[Tokenizer, Meta(description="word, or subword: tags and pieces are tokens")] = "word"
    takes_token_ids: Annotated[bool, Meta(description="false ignores a chat's prompt_token_ids")] = True
    chat_only: Annotated[bool, Meta(description="true has no /v1/responses or /v1/messages")] = False
    continues: Annotated[bool, Meta(description="whether it goes on from a partial answer")] = True
    weights: Annotated[str, Meta(description="the weights' name; it decides greedy answers")] = ""
    healthy: Annotated[bool, Meta(description="whether health and discovery routes succeed")] = True
    health_delay: Annotated[Seconds, Meta(description="seconds that those routes take")] = 0
    api_key: Annotated[str, Meta(description="the bearer token that /v1 routes require")] = ""
    loaded: Annotated[tuple[str, ...], Meta(description="the models in memory")] = ()
    load_time: Annotated[Seconds, Meta(description="seconds to swap a model in; 0 never swaps")] = 0
    sleeping: Annotated[bool, Meta(description="true passes health checks but starts no request")] = False
    ping: Annotated[Seconds, Meta(description="seconds between pings on open streams; 0 sends none")] = 0
    progress: Annotated[Seconds, Meta(description="seconds between a chat's prefill progress events")] = 0
    role: Annotated[Role, Meta(description="mixed, prefill or decode")] = "mixed"
    link_port: Annotated[Port, Meta(description="where the other half of a pair connects")] = 0
    tp_size: Annotated[Positive, Meta(description="tensor-parallel size")] = 1

    def __post_init__(self) -> None:
        if self.role != "mixed" and self.kind not in ("vllm", "sglang", "fastdeploy"):
            raise ValueError(f"{self.kind} has no {self.role} role")

    def changed(self, changes: Mapping[str, object]) -> Self:
        return checked({**msgspec.structs.asdict(self), **changes}, type(self))


class Received(Struct, frozen=True):
    """One request, as it came. Header names are in lower case."""

    method: str
    route: str
    headers: dict[str, str]
    body: bytes

    @property
    def json(self) -> Any:
        return msgspec.json.decode(self.body)


class Rule(Struct, kw_only=True):
    """Something that happens to the next `times` requests that match."""

    route: str | None = None
    when: str = ""
    times: Positive | None = 1

    def matches(self, request: Received) -> bool:
        by_default = request.method == "POST" and request.route not in TOKENIZER_ROUTES
        on_route = request.route == self.route if self.route else by_default
        return on_route and self.when.encode() in request.body


class Fault(Rule, kw_only=True):
    kind: FaultKind
    after: Count = 0
    status: Status = 500
    delay: Seconds = 0
    retry_after: Count | None = None

    def __post_init__(self) -> None:
        if self.kind != "status" and (self.delay or self.retry_after is not None):
            raise ValueError("only a `status` fault takes `delay` and `retry_after`")


class ReplyRule(Rule, kw_only=True):
    pieces: tuple[bytes, ...]
    status: Status = 200
    content_type: str


class Stats(Struct, kw_only=True):
    """Counts since the engine started. Probes count only as `probes`."""

    requests: int = 0
    probes: int = 0
    checks: int = 0
    """GET requests: health checks and discovery."""
    tokenizations: int = 0
    """Requests to /tokenize and /detokenize, which count as nothing else."""
    waiting: int = 0
    running: int = 0
    held: int = 0
    """Of those running, how many stand at a `hold`."""
    peak: int = 0
    """The most requests that were open at once, waiting ones included."""
    finished: int = 0
    aborted: int = 0
    """Requests whose client hung up."""
    transfers: int = 0
    """Prefill/decode handshakes that succeeded."""
    loads: int = 0
    """Models swapped in, also for probes."""
    tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    busy: float = 0
    """Seconds of slot time used."""
    clock: float = 0
    """Monotonic seconds when these counts were taken, for working out rates."""


class ErrorStatus(Exception):
    """The engine answers this request with an error status."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
