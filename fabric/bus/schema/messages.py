"""What is published on the channels, and what passes between Python and the scripts."""

import struct
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from fabric.bus.schema.records import STORED_NAMES, Spec
from fabric.jobs import Checkpoint, FailedAttempt, Head, JobResult, ModelIdentity, Needs, Resume

OUTDATED = b"!outdated"
"""Any script may reply [OUTDATED, the shard's min_version], having changed nothing."""

WITH_ERRORS = b"!errors"
"""Any script may reply [WITH_ERRORS, [[job id or "", message], ...], its usual reply]."""

READER_POLL = 2.0
"""Seconds between a waiting reader's reads of its job, which show that the reader is still there."""

FETCH_OFFSET = -1
"""The offset of a delivery that was too large to publish. No reader is there, so each reads the stream."""

INLINE = 64 << 10
"""The most bytes of a body or a delivery that pass through a script. Lua would copy and hash larger ones."""

REFUSED = -1
"""In place of a size, in the reply to a flush: the attempt may no longer write."""

JOURNAL_RECORD = struct.Struct("<20sQIHII")
"""What starts a record of a journal: its attempt, its offset, the attempt's tokens up to its end, and the
sizes of its base, its deltas and its token ids. The deltas and the ids follow. See ../journal.py."""

JOURNAL_DELTA = struct.Struct("<HHH")
"""What starts a delta: the sizes of the shared prefix, of the shared suffix, and of the bytes between."""


class Submission(NamedTuple):
    job: str
    spec: Spec
    body: bytes


Admission = Literal[
    "accepted", "joined", "clash", "error", "needs_body",
    "over_quota", "quota_bytes", "too_large_for_quota",
    "lane_full", "too_many_lanes", "tenant_lanes",
    "tenant_max_jobs", "tenant_max_bytes", "too_large_for_tenant",
    "shard_jobs", "tenant_jobs",
    "shard_bytes", "tenant_bytes", "too_large_for_shard",
]  # fmt: skip
"""Redis's answer to a submission. ../admission.py has what each means."""


class Delivery(Struct, array_like=True, gc=False):
    """New output, or the end of a job, as published to an inbox.

    With an empty `job`, `data` holds journal records, for any number of jobs.
    """

    job: str
    attempt: str
    offset: int
    """Where `data` starts in the output, or FETCH_OFFSET."""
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
    behind: bool = False
    """Whether it may have missed output, and so also needs what is only in the worker's journal."""


class Leave(NamedTuple):
    """A reader leaves a job."""

    job: str
    caller: str
    """The id that it submitted the job under, or empty if it only read it."""
    last: bool
    """Whether its inbox has no other reader of the job."""
    disposable: bool
    """Whether it saw the job end, and the job is neither kept nor shared."""


class ReadResult(NamedTuple):
    """What a job has after a position: `pieces` of (attempt, data), and `size` bytes in all."""

    verdict: Literal["found", "missing", "changed"]
    size: int = 0
    head: Head | None = None
    outcome: JobResult | None = None
    pieces: tuple[tuple[str, bytes], ...] = ()
    spec: Spec | None = None
    seconds_left: float = 0


class InlineJob(Struct, array_like=True, gc=False):
    """All that a worker needs to start a job that was assigned as it arrived."""

    submitted: int
    spec: bytes
    body: bytes
    """Empty if it is over INLINE, and must be fetched."""


class Command(Struct, array_like=True, gc=False):
    """Tells a worker to run or stop an attempt."""

    verb: Literal["run", "stop"]
    job: str
    attempt: str
    inline: InlineJob | None


class AttemptInfo(Struct, frozen=True, rename=STORED_NAMES):
    """What a worker is told about the attempt that it starts. These times are in seconds."""

    submitted: float
    waited: float
    began: float
    base: int
    """The size of the output from earlier attempts."""
    failed_attempts: tuple[FailedAttempt, ...] = ()
    model: ModelIdentity | None = None
    """The model that wrote that output."""
    resume: Resume = "restart"
    """How that output can be resumed."""
    pair: dict[str, dict[str, Any]] | None = None
    """The `peer` of each leg's worker, by role."""


class Assignment(NamedTuple):
    spec: Spec
    info: AttemptInfo
    body: bytes | None
    """None if it is too large to come with the rest."""
    handoff: bytes


class FlushMetadata(Struct, omit_defaults=True, rename=STORED_NAMES):
    """What a flush says beside its output: how that can be resumed, and how the attempt ended."""

    resume: Resume | None = None
    needs: Needs = ()
    model: ModelIdentity | None = None
    """Sent with the job's first output."""
    first_output: int | None = None
    """With an attempt's first token: the milliseconds that it took."""
    input_estimate: int = 0
    """With that token, and with an end that has no count: a guess at the prompt's tokens."""
    checkpoints: tuple[Checkpoint, ...] = ()
    response: tuple[str, str] | None = None
    """The id under which the engine keeps a Responses reply, and the engine's own id."""
    compact: bool = False
    """Sent with the job's first output, if that is SSE and so gains from being compact."""
    trailer: str = ""
    """What a finished stream still lacks, for Redis to add should the worker die now."""
    prefill: bool = False
    """Whether it comes from a pair's prefill worker, whose data is the handoff."""
    kind: str | None = None
    """With the rest, the `AttemptResult`, if the attempt has ended."""
    reason: str | None = None
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    retry_after: float = 0
    """The seconds that the engine asked to be left alone."""


class Update(NamedTuple):
    """One attempt's part of a flush, for the job's own stream."""

    job: str
    attempt: str
    offset: int
    data: bytes
    token_ids: bytes = b""
    metadata: bytes = b""
    """A `FlushMetadata`, as JSON."""
    head: bytes = b""
    """This and `upstream_error` are MessagePack."""
    upstream_error: bytes = b""
    folds_to: int = 0
    """For output that readers have had from the journal: where it ends. `data` is then compressed."""
    tokens: int = 0
    """How many the attempt has written, up to the end of this update."""


class FlushParams(Struct, omit_defaults=True):
    worker: str
    epoch: str = ""
    """With `entry`, the fence and the id of the journal entry that this flush adds."""
    entry: int = 0
    groups: int = 0
    """How many sets of readers that entry has records for."""
    trim: bool = False
    """Whether its updates fold all that the journal has."""


class FlushReply(NamedTuple):
    unapplied: dict[str, int]
    """By attempt: the size of the output that Redis has, if the update left a gap, or else REFUSED."""
    readers: dict[str, bytes]
    """The inboxes of each updated attempt that may use the journal. With an `epoch`, of all that may."""
    epoch: str | None
    """The worker's new epoch, if the journal entry was refused."""
