"""A job as callers, Redis and workers all see it: what is asked, how it ended, where it stands."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

import msgspec
from msgspec import Meta, Struct

from fabric.errors import (
    EngineError,
    FabricError,
    InvalidRequest,
    JobCancelled,
    JobTimeout,
    StreamInterrupted,
    validation_message,
)

Name = Annotated[str, Meta(min_length=1, max_length=256)]
Seconds = Annotated[float, Meta(gt=0, le=365 * 86_400)]
State = Literal["queued", "running", "done", "failed", "cancelled"]

Resume = Literal["restart", "continue", "either", "replay", "finished", "never"]
"""How another attempt could resume from the output so far.

restart   nothing was delivered, or the job is not streamed
continue  plain sampled chat or completions text: only an engine that continues a partial answer will do
either    the same, but greedy or seeded: continue it, or else replay it
replay    other output, greedy or seeded: generate it again and check that it repeats
finished  every choice has its finish reason; only usage and the closing event may be missing
never     none of these

Output that is `replay` or `never` can still be continued if it has `Needs`. That is stored apart,
so that release 0.1.0, which cannot continue such output, does not try.
"""

Need = Literal["text", "reasoning", "json", "media"]
Needs = tuple[Need, ...]
"""The kinds of partial answer that an engine must be able to continue, to resume from some output.

`media` comes with `reasoning` when the prompt has images, audio or video.
"""


class JobOptions(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How a job is queued and kept. None takes the default for an attached or a detached job."""

    priority: Annotated[int, Meta(ge=-(2**53), le=2**53)] = 0  # what a sorted set orders exactly
    requires: Annotated[tuple[Name, ...], Meta(max_length=32)] = ()
    timeout: Seconds | None = None
    queue_timeout: Seconds | None = None
    max_attempts: Annotated[int, Meta(ge=1, le=100)] = 3
    tenant: Name = "default"
    session: Name | None = None
    preemptible: bool = False
    hold: bool | None = None
    """None holds back only tool calls, True all that could not be resumed, and False nothing."""
    keep: Annotated[float, Meta(ge=0, le=365 * 86_400)] | None = None
    linger: Seconds | None = None
    idempotency_key: Name | None = None
    replicas: Annotated[int, Meta(ge=0, le=16)] = 0

    @classmethod
    def parse(cls, values: Mapping[str, object], *, strict: bool = True) -> Self:
        """Checks options given by a user. Without `strict`, numbers and booleans may be text."""
        try:
            return msgspec.convert(values, cls, strict=strict)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"Bad job option: {validation_message(error)}") from None

    @classmethod
    def from_text(cls, texts: Mapping[str, str]) -> Self:
        """As headers and a key's defaults spell them, with commas between capabilities."""
        requires = [name.strip() for name in texts.get("requires", "").split(",") if name.strip()]
        return cls.parse({**texts, "requires": requires}, strict=False)


class Quota(Struct, frozen=True):
    """The gateway key that a job comes with, and what its jobs may hold in a shard."""

    name: str
    jobs: int | None = None
    """Unfinished ones."""
    bytes: int | None = None
    """Of bodies and output, finished jobs included."""
    requires: tuple[str, ...] = ()
    """Added to what each of them requires."""


class Request(Struct, frozen=True):
    """One HTTP call for an engine to answer."""

    route: str
    body: bytes
    model: str | None = None
    streamed: bool = False
    """Whether the reply is delivered as it comes, or only once it is whole."""
    content_type: str = "application/json"
    headers: dict[str, str] = {}
    """Sent on to the engine, such as `traceparent`. Never credentials."""


class Head(Struct, frozen=True, array_like=True, omit_defaults=True):
    """What precedes the body of an engine's reply."""

    status: int
    content_type: str
    model: str = ""
    """The model that answers, if the job asked for it by a model name."""


class UpstreamError(Struct, frozen=True, array_like=True, omit_defaults=True):
    """An engine's error reply, or error event, as it came."""

    status: int
    content_type: str
    body: bytes
    retry_after: float = 0
    """The seconds that its Retry-After header asked for."""


class ModelIdentity(Struct, frozen=True):
    """Which model wrote an answer. A served name does not say: it may stand for any weights."""

    weights: str
    """An answer is resumed only on an engine for which this is the same."""
    tokenizer: str
    """Its token ids are used only on an engine for which this is the same."""


class Checkpoint(Struct, frozen=True):
    """A compact copy of the output from byte `start` to `end`, so that a failover need not read it all."""

    start: int
    end: int
    events: str
    """The same server-sent events, with each run of text deltas merged into one."""
    tokens: int
    """Output tokens up to `end`."""
    token_ids: bytes | None
    """See worker/resume/token_ids.py. None if the engine does not tell them."""


class Delivered(Struct, frozen=True):
    """A job's output from earlier attempts: its checkpoints, and then the `tail` as it was written."""

    tail: bytes = b""
    checkpoints: tuple[Checkpoint, ...] = ()
    token_ids: bytes | None = None
    """Those of the tail, if they reach its end."""
    model: ModelIdentity | None = None
    """None for output that release 0.1.0 wrote."""

    @property
    def checkpointed(self) -> int:
        return self.checkpoints[-1].end if self.checkpoints else 0

    @property
    def size(self) -> int:
        return self.checkpointed + len(self.tail)


class AttemptResult(Struct, frozen=True):
    """How one attempt ended.

    done         the reply is whole
    rejected     the caller's error, or output over the limit: not retried, not held against the engine
    denied       a 401, a 403 or an unknown model: the engine's fault, and it did not run the request
    not_found    any other 404, which is the engine's fault only if another engine serves the request
    failed       worth another attempt: 5xx, 408, 429, an error event, a stall, no finish reason
    crashed      as failed, and the engine went away during the call
    unreachable  the engine never saw the request, so the attempt does not count
    interrupted  what was delivered cannot be continued or replayed here
    """

    kind: Literal[
        "done", "rejected", "denied", "not_found", "failed", "crashed", "unreachable", "interrupted"
    ]
    reason: str = ""
    """For people, and for logs: it never quotes a prompt or an engine's reply."""
    upstream_error: UpstreamError | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0

    def __post_init__(self) -> None:
        # The counts are an engine's word. Lua would hand a larger one on as a float, which no reader decodes.
        for name in ("input_tokens", "output_tokens", "cached_tokens"):
            if not 0 <= getattr(self, name) <= 2**53:
                msgspec.structs.force_setattr(self, name, 0)


class JobResult(Struct, frozen=True, array_like=True):
    """How a job ended."""

    state: State
    code: str
    """The code of the error that a reader gets, or empty when the job is done."""
    reason: str
    model: str
    worker: str
    provider: str
    attempts: int
    waited: float
    """Seconds from submit to the first assignment."""
    input_tokens: int
    output_tokens: int
    upstream_error: UpstreamError | None

    def error(self, job_id: str) -> FabricError | None:
        """The error that a reader of this job gets, if any."""
        if self.state == "done":
            return None
        if self.code == EngineError.code and (upstream_error := self.upstream_error):
            said = upstream_error.body[:500].decode(errors="replace").strip()
            return EngineError(
                f"{self.reason}: {said}" if said else self.reason,
                job_id=job_id,
                status=upstream_error.status,
                body=upstream_error.body,
                content_type=upstream_error.content_type,
                retry_after=upstream_error.retry_after or None,
            )
        return _ERRORS[self.code](self.reason, job_id=job_id)


_ERRORS: dict[str, type[FabricError]] = {
    kind.code: kind for kind in (EngineError, JobCancelled, JobTimeout, StreamInterrupted)
}


class FailedAttempt(Struct, frozen=True):
    """An attempt that did not end its job."""

    worker: str
    began: float
    ended: float
    reason: str
    delivered: int
    """Bytes of output by then, from which the next attempt went on."""
    lost: bool = False
    """Whether it ended because its worker was taken for dead."""
    model: str | None = None
    """The model that it ran, if the job asked for a model name."""


class JobStatus(Struct, frozen=True, kw_only=True):
    """Where a job stands. Times are Unix seconds on Redis's clock."""

    id: str
    state: State
    model: str
    route: str
    tenant: str
    priority: int
    requires: tuple[str, ...] = ()
    detached: bool
    streamed: bool
    submitted: float
    started: float | None = None
    began: float | None = None
    """When its latest attempt did."""
    ended: float | None = None
    attempts: int = 0
    worker: str | None = None
    """The name of the worker that has it, or had it last."""
    waiting_for: str | None = None
    """While it is queued: a free slot, or what no worker offers."""
    code: str | None = None
    reason: str | None = None
    setbacks: tuple[FailedAttempt, ...] = ()
    label: str = ""
    """Opaque text that the submitter stored with the job."""
    key: str | None = None
    """The name of the gateway key that it came with."""
    name: str | None = None
    """The model name that it asked for, if `model` is behind one."""
    fell_back: str | None = None
    """Why it last left a model for a fallback."""
    first_output: float | None = None
    """When a streamed job's engine sent its first token, which ends the prefill."""
    input_tokens: int | None = None
    """The counts are known only from the history."""
    cached_tokens: int | None = None
    output_tokens: int | None = None
    estimated: bool = False
    """Whether the counts are the fabric's, since the engine gave none."""
