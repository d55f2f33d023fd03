"""What passes between Python and the scripts. Times in a stored record are whole milliseconds."""

from typing import Any, Literal, NamedTuple

from msgspec import Struct

from fabric.jobs import (
    Checkpoint,
    FailedAttempt,
    Head,
    JobResult,
    ModelIdentity,
    Needs,
    Request,
    Resume,
    State,
)

JSON_SETTINGS = (
    "policy",
    "warm_wait",
    "max_yields",
    "max_queued",
    "max_lanes",
    "caller_grace",
    "model_memory",
)
"""The settings that share the shard's `settings` field. Release 0.1.0 fails on any other name there,
so every later setting is a field of its own, which a release that does not know it never reads."""


class Spec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that is fixed about a job but its body."""

    pool: str
    model: str
    route: str
    requires: tuple[str, ...] = ()
    priority: int
    tenant: str
    streamed: bool = False
    content_type: str = "application/json"
    headers: dict[str, str] = {}
    volume: int
    """The body's size, which stands for the length of the prompt."""
    detached: bool = False
    timeout: int
    queue_timeout: int | None = None
    keep: int
    linger: int | None = None
    max_attempts: int
    hold: bool = False
    streams_calls: bool = False
    """Whether the caller gave hold=False, and so takes tool calls in pieces."""
    preemptible: bool = False
    marks: tuple[str, ...] = ()
    """See lua/lib/warmth.lua."""
    session: bool = False
    once: str | None = None
    """A hash of the tenant and the idempotency key; `digest` is one of the request."""
    digest: str | None = None
    quota: str | None = None
    quota_limit: int | None = None
    label: str = ""

    def request(self, body: bytes) -> Request:
        return Request(self.route, body, self.model, self.streamed, self.content_type, self.headers)


class Progress(Struct, frozen=True):
    """The part of a job's changing state that is of use outside the scripts."""

    phase: State
    submitted: int
    attempts: int
    started: int | None = None
    began: int | None = None
    ended: int | None = None
    worker_name: str | None = None
    code: str | None = None
    reason: str | None = None
    setbacks: tuple[FailedAttempt, ...] = ()


class Submission(NamedTuple):
    job: str
    spec: Spec
    body: bytes


Admission = Literal["accepted", "joined", "clash", "over_quota", "lane_full", "too_many_lanes"]


class Delivery(Struct, array_like=True, gc=False):
    """New output, or the end of a job, as published to an inbox."""

    job: str
    attempt: str
    offset: int
    data: bytes
    head: Head | None
    outcome: JobResult | None


class Position(NamedTuple):
    """Where a reader is in a job, and how many more bytes it would take."""

    job: str
    attempt: str
    offset: int
    budget: int
    describe: bool = False


class Reading(NamedTuple):
    """What a job has after a position: `pieces` of (attempt, data), and `size` bytes in all."""

    verdict: Literal["found", "missing", "changed"]
    size: int = 0
    head: Head | None = None
    outcome: JobResult | None = None
    pieces: tuple[tuple[str, bytes], ...] = ()
    spec: Spec | None = None
    seconds_left: float = 0


class InlineJob(Struct, array_like=True, gc=False):
    """All that a worker needs to start a job that was placed as it came."""

    submitted: int
    spec: bytes
    body: bytes


class Command(Struct, array_like=True, gc=False):
    """As published to a worker."""

    verb: Literal["run", "stop"]
    job: str
    attempt: str
    brief: InlineJob | None


class AttemptInfo(Struct, frozen=True):
    """What a worker is told about the attempt that it starts. These times are in seconds."""

    submitted: float
    waited: float
    began: float
    base: int
    """The size of the output from earlier attempts."""
    setbacks: tuple[FailedAttempt, ...] = ()
    model: ModelIdentity | None = None
    """The model that wrote that output."""
    pair: dict[str, dict[str, Any]] | None = None
    """The `peer` of each leg's worker, by role."""


class Assignment(NamedTuple):
    spec: Spec
    circumstances: AttemptInfo
    body: bytes | None
    """None if it is too large to come with the rest."""
    handoff: bytes


class FlushMetadata(Struct, omit_defaults=True):
    """What a flush says beside its output: how that can be resumed, and how the attempt ended."""

    resume: Resume | None = None
    needs: Needs = ()
    model: ModelIdentity | None = None
    """Sent with the job's first output."""
    checkpoints: tuple[Checkpoint, ...] = ()
    response: tuple[str, str] | None = None
    """The id under which the engine keeps a Responses reply, and the engine's own id."""
    closing: str = ""
    """What a finished stream still lacks, for Redis to add should the worker die now."""
    prefill: bool = False
    """It is that leg of a pair, and its data is the handoff."""
    kind: str | None = None
    reason: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0


Update = tuple[str, str, int, bytes, bytes, bytes, bytes, bytes]
"""One attempt's part of a flush: job, attempt, offset, data, token ids, metadata, head and upstream error."""
