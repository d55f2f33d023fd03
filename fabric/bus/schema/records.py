"""The JSON records of what exists now, such as jobs, workers, lanes and pools. Times are whole milliseconds
on Redis's clock, unless a field says otherwise.

A stamp is a time in microseconds, as 16 digits, that is unique in its shard. Lua writes all but `Spec`,
and leaves out a field that is None.
"""

from typing import Any

from msgspec import Struct

from fabric.fleet import Role, WorkerState
from fabric.jobs import FailedAttempt, ModelIdentity, Needs, Request, Resume, State

STORED_NAMES = {
    "body_size": "volume",
    "failed_attempts": "setbacks",
    "failure_streak": "streak",
    "idempotency_hash": "once",
    "last_assigned": "last",
    "preemption_rank": "stake",
    "prefix_hashes": "marks",
    "prompt_bytes": "volume",
    "suspects_shared_at": "crowded",
    "trailer": "closing",
    "unsubscribed_since": "deaf_since",
}
"""Fields that code calls by another name than the one that release 0.1.0 stored them under.

msgspec renames them in Python, and the linker in Lua, so neither costs anything at run time.
"""


class Spec(Struct, frozen=True, kw_only=True, omit_defaults=True, rename=STORED_NAMES):
    """All that is fixed about a job, except its body.

    Only a fallback changes `pool` and `model`. It edits the JSON, so the first three fields keep their order.
    """

    pool: str
    """The JSON array of its model, its route and what it requires."""
    model: str
    route: str
    requires: tuple[str, ...] = ()
    """The capabilities that its worker must have."""
    priority: int
    tenant: str
    streamed: bool = False
    content_type: str = "application/json"
    headers: dict[str, str] = {}
    """Passed on to the engine."""
    body_size: int
    """The body's size in bytes, which stands in for the length of the prompt."""
    detached: bool = False
    """Whether it runs on with no caller waiting for it."""
    timeout: int
    """From its submission to its end."""
    queue_timeout: int | None = None
    """From its submission to its first run."""
    keep: int
    """How long it stays readable after its end."""
    linger: int | None = None
    """How long a detached job runs on with nobody reading it."""
    max_attempts: int
    hold: bool = False
    """Whether output that could not be resumed is held back until it is complete."""
    streams_calls: bool = False
    """Whether the caller gave hold=False, and so takes tool calls in pieces."""
    preemptible: bool = False
    prefix_hashes: tuple[str, ...] = ()
    """Hashes of ever longer prefixes of the prompt. See lua/lib/affinity.lua."""
    session: bool = False
    """Whether the only such hash is that of a session's name."""
    idempotency_hash: str | None = None
    """A hash of the tenant and the idempotency key."""
    digest: str | None = None
    """A hash of the request, which shows an idempotency key being reused for another one."""
    quota: str | None = None
    """The name of the quota that it counts toward, which allows `quota_limit` unfinished jobs."""
    quota_limit: int | None = None
    quota_bytes: int | None = None
    """The bytes that the quota's jobs may hold, finished ones included."""
    label: str = ""
    """Opaque text from the submitter."""
    key: str | None = None
    """The name of the gateway key that it came with."""
    name: str | None = None
    """The model name that it asked for, if `model` is behind one."""
    fallback_pools: tuple[str, ...] = ()
    """If it has fallbacks: the pools of all the models that may answer, in order."""
    overflow_after: int | None = None
    weight: int | None = None
    """This and the next two are its tenant's weight, `max_jobs` and `max_bytes`."""
    tenant_jobs: int | None = None
    tenant_bytes: int | None = None
    tenant_budget: bool = False
    """Whether its tenant has a limit on tokens."""

    def request(self, body: bytes) -> Request:
        return Request(self.route, body, self.model, self.streamed, self.content_type, self.headers)


class JobProgress(Struct, frozen=True, kw_only=True, rename=STORED_NAMES):
    """The part of `JobState` that Python reads."""

    phase: State
    submitted: int
    attempts: int
    """Those that count toward `max_attempts`."""
    started: int | None = None
    """When it was first assigned. Cleared if that attempt never reached an engine."""
    began: int | None = None
    """When its latest attempt was assigned."""
    first_output: int | None = None
    """When a streamed job's engine sent its first token."""
    ended: int | None = None
    fell_back: str | None = None
    """Why it last left a model for a fallback."""
    worker_name: str | None = None
    """The worker that has it, or had it last."""
    code: str | None = None
    """With `reason`, the error of a job that failed or was cancelled."""
    reason: str | None = None
    failed_attempts: tuple[FailedAttempt, ...] = ()
    """The last 20 attempts that did not end the job. Their times are in seconds."""


class JobState(JobProgress, frozen=True, kw_only=True):
    """All that changes about a job, except what every flush needs, which has fields in the job's hash."""

    callers: dict[str, bool] | None = None
    """The ids of the submissions that wait for an attached job. None for a detached one."""

    # Its place in its lane
    entry: str
    """The id of its entry in the lane's stream."""
    age: str
    """The stamp of its submission, which orders jobs across lanes."""
    unread: bool = False
    """Whether that entry has yet to be read."""
    ahead: str | None = None
    """While it is ahead of its lane, the stamp that it is sorted by there."""

    # Its current attempt
    worker: str | None = None
    """The id of its worker, which in a pair is the decode worker."""
    provider: str | None = None
    """The kind of that worker's engine. It stays after the attempt."""
    server: str | None = None
    """The start of the replication id of the Redis server that assigned the attempt."""
    base: int | None = None
    """The size of the output when the attempt was assigned."""
    counted: bool = False
    """Whether the attempt has started, and so is included in `attempts`."""
    prefill: str | None = None
    """The id of a pair's prefill worker, until its part is done."""
    pair: dict[str, dict[str, Any]] | None = None
    """The `Profile.peer` of each worker of a pair, by role."""
    awaits_prefill: bool = False
    """Whether the decode worker may start only once the prefill is done."""

    compact: bool = False
    """Whether it is streamed, and its submitter can read compact output."""

    # How its output could be resumed
    resume: Resume
    needs: Needs = ()
    trailer: str | None = None
    """The events that a finished stream still lacks, which Redis appends if the worker dies."""
    model: ModelIdentity | None = None
    """The model that wrote the output."""

    # Retries
    failure_streak: int = 0
    """Failed attempts in a row, counted from the last one that added output. It sets the backoff."""
    retry_at: int | None = None
    """When the backoff ends."""
    failed_on: dict[str, bool] | None = None
    """The ids of the workers that failed it in this streak."""
    held_against: str | None = None
    """The id of the worker whose `FailureRun` counts this job, until another engine fails it too."""
    crashes: int = 0
    """How often an engine went away while running it."""
    suspect: bool = False
    """Whether that happened twice or more, so that the job may be the cause."""

    # Fallback
    fallback_group: str | None = None
    """While it is queued and could fall back, the id of its group. See lua/lib/fallback.lua."""
    attempts_by_pool: dict[str, int] | None = None
    """How many it had used in each pool when it last left that."""
    earlier_attempts: int = 0
    """How many of `attempts` were in other pools."""

    # Usage, for when the engine does not tell it
    earlier_tokens: int = 0
    """What the attempts before this one wrote."""
    input_estimate: int | None = None

    # Preemption
    yields: int = 0
    """How often it was preempted."""
    preemption_rank: str | None = None
    """While it can be preempted, its member of its worker's set: digits that sort the latest start
    first, then its id."""


class FailureRun(Struct, kw_only=True):
    """The jobs that one model of an engine has failed since it last served one. See lua/lib/outliers.lua."""

    count: int
    confirmed: int
    """How many of them are known to be the engine's fault."""
    reason: str
    """That of the ejection, or before it that of the latest failure."""
    ejected_at: int | None = None
    paused_until: int | None = None
    """When the engine's Retry-After ends. The model then returns with no trial."""
    trial_at: int | None = None
    """When the next trial job is due, which is `backoff` after the last one failed."""
    backoff: int | None = None
    trial: str | None = None
    """The id of the latest trial job."""


class ModelTurn(Struct, kw_only=True):
    """The model whose jobs go first on a host that swaps models. See lua/lib/swapping.lua."""

    model: str
    priority: float
    """That of its latest job."""
    began: int | None = None
    """Cleared once its first job is done."""
    ends: int


class WorkerRecord(Struct, kw_only=True, rename=STORED_NAMES):
    """What the dispatcher needs of a worker. It repeats a little of the profile, which is large."""

    id: str
    name: str
    provider: str
    role: Role
    capacity: int
    engine: str | None = None
    swaps: bool
    """Whether its host swaps models in and out, so that placement must read `Profile.loaded`."""
    state: WorkerState
    """As of its last heartbeat; `unhealthy` also while it is being removed."""
    drained: bool = False
    """Whether an operator has drained it."""
    unsubscribed_since: int | None = None
    """When the sweep first found no subscriber on its channel."""
    running: int
    """Its jobs, each of which takes a slot, except for those that are `tokenizing`."""
    tokenizing: int = 0
    prompt_bytes: int
    """The sum of its jobs' body sizes, by which prefill workers are ranked."""
    last_assigned: str | None = None
    """The stamp of its latest assignment, for the round-robin policy."""
    suspects: int
    """How many of its jobs are suspects."""
    first_suspect: int | None = None
    """When that number last rose to one."""
    suspects_shared_at: int | None = None
    """When it last rose to more than one."""
    requests: int
    """Attempts assigned to it, of which `succeeded` and `failed` took `seconds` in all."""
    succeeded: int
    failed: int
    seconds: float
    tokens: int
    """Output tokens since it started."""
    pace: float | None = None
    """Recent seconds per token."""
    problem: str | None = None
    """Why its engine fails health checks, if it does."""
    problem_since: int | None = None
    script_version: int | None = None
    """That of its heartbeats. Release 0.1.0 gives none."""
    max_failures: int | None = None
    """Its `--max-failures`."""
    failure_runs: dict[str, FailureRun] = {}
    """By model, without `:latest`."""
    trial_due: bool = False
    """Whether an ejected model waits for a trial job, for which the worker is ranked first."""
    model_turn: ModelTurn | None = None


class LaneRecord(Struct, kw_only=True):
    tenant: str
    priority: str
    """As text, since Lua's JSON would round a large number."""
    unread: int
    """How many of its stream's entries are unread."""
    read: str
    """The id of the last entry that was read."""
    newest: str | None = None
    """That of the last that was added, by which a list of jobs orders lanes. Release 0.1.0 sets none."""
    turn: str | None = None
    """While it has unread entries, the stamp that it is sorted by in its pool's order."""
    weight: int | None = None
    """Its tenant's, as of its latest job."""
    turn_used: int = 0
    """How many jobs it has had in this turn, which is `weight` jobs long."""


class Charge(Struct, kw_only=True):
    """What one job or lane adds to what its tenant holds."""

    tenant: str
    quota: str | None = None
    """The job's quota, if that limits bytes."""
    bytes: int = 0
    jobs: int = 0
    """1 until the job ends."""
    lanes: int = 0
    """More than 1 for a lane with a long id."""


class PoolRecord(Struct, kw_only=True):
    """A pool's counts of jobs. It can get no more fields, as release 0.1.0 fails on any other."""

    queued: int
    running: int


class ModelRecord(Struct):
    seen: int
    """When a worker last offered the model."""
    routes: dict[str, bool]
    """The routes that any worker has offered it on."""


class PreviousSecret(Struct):
    """A key's secret from before a rotation."""

    successor: str
    """The digest of the key's current secret."""
    until: float
    """In seconds, on the clock of whoever rotated it."""
