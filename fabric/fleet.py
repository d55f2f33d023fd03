"""Workers, queues and shards, as workers advertise them and as `fabric status` shows them."""

from collections.abc import Container, Iterable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Role = Literal["mixed", "prefill", "decode"]
Policy = Literal["fastest", "least-loaded", "round-robin"]
Continuation = Literal["yes", "no", "unknown"]
ResumeSupport = Literal["yes", "no", "unknown", "best-effort"]
"""`best-effort` is tried after a fault but may fail, so a drain or a preemption does not rely on it."""
WorkerState = Literal["ready", "unhealthy", "draining"]


class Profile(Struct, frozen=True, kw_only=True):
    """What a worker offers. It changes rarely, so it is sent only when it does."""

    name: str
    provider: str
    models: tuple[str, ...]
    routes: tuple[str, ...]
    capacity: int
    capabilities: tuple[str, ...] = ()
    continuation: dict[str, dict[str, Continuation]] = {}
    """By model and then route: whether the engine goes on from a partial answer."""
    resumes: dict[str, dict[str, ResumeSupport]] = {}
    """By model: whether it can continue partial `text`, `reasoning` and `json`, and do so by `token_ids`."""
    weights: dict[str, str] = {}
    """By model: what identifies its weights."""
    context_lengths: dict[str, int] = {}
    """By model, where the engine tells."""
    engine: str = ""
    """Identifies the engine. A job that requires `engine=` and this runs only there."""
    loaded: tuple[str, ...] | None = None
    """The models in memory, on a host that swaps them."""
    role: Role = "mixed"
    pairs_with: tuple[str, ...] = ()
    """A prefill and a decode worker are compatible when they share one of these tags."""
    prefill_first: bool = False
    """Whether the decode leg needs the prefill leg's reply."""
    peer: dict[str, Any] = {}
    """What the other half of a pair must know about this engine."""


class Outage(Struct, frozen=True):
    """Why a model of an engine is out of service, and since when, in Unix seconds."""

    reason: str
    since: float


class WorkerStatus(Profile, frozen=True, kw_only=True):
    """A worker with a live heartbeat."""

    id: str
    shard: int
    state: WorkerState
    running: int
    requests: int
    succeeded: int
    failed: int
    mean_seconds: float
    tokens: int
    """Output tokens since the worker started."""
    pace: float | None
    """Recent seconds per token, if measured."""
    version: str = "0.1.0"
    """Its release of this package. Release 0.1.0 advertises neither this nor the next."""
    script_version: int = 1
    """The version of its Redis scripts, which a shard's `min_version` is compared with."""
    out_of_service: dict[str, Outage] = {}
    """By model. If that is all of its models, its state is `unhealthy`."""

    def serves(self, model: str, requires: Iterable[str] = ()) -> bool:
        """Whether it is ready, has the model in service, and has every one of the capabilities."""
        return (
            self.state == "ready"
            and find_model(model, self.models) not in (None, *self.out_of_service)
            and set(requires) <= set(self.capabilities)
        )


class ModelStatus(Struct, frozen=True, kw_only=True):
    """A model that a worker has served in the last day, or that has jobs."""

    name: str
    queued: int
    running: int
    workers: int
    capacity: int
    """Slots of the ready workers that serve it, which their other models share."""


class PoolStatus(Struct, frozen=True, kw_only=True):
    """The jobs of one shard that need the same model, route and capabilities."""

    model: str
    route: str
    requires: tuple[str, ...]
    queued: int
    running: int
    workers: int
    """Workers that fit them."""


class ShardSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Placement policy and limits. They are stored in the shard, so every caller gets the same."""

    policy: Policy = "fastest"
    warm_wait: Annotated[float, Meta(ge=0, le=60)] = 0.25
    """Seconds that a job may wait for the worker whose cache holds its conversation."""
    max_yields: Annotated[int, Meta(ge=0, le=10**9)] = 3
    max_queued: Annotated[int, Meta(ge=1, le=10**9)] = 100_000
    """Waiting jobs in one lane."""
    max_lanes: Annotated[int, Meta(ge=1, le=10**9)] = 10_000
    max_jobs: Annotated[int, Meta(ge=1, le=10**9)] = 1_000_000
    """Unfinished jobs in the shard."""
    max_bytes: Annotated[int, Meta(ge=0, le=10**13)] = 0
    """Bytes that the shard's jobs may hold. 0 follows Redis's `maxmemory`."""
    caller_grace: Annotated[float, Meta(gt=0, le=86_400)] = 30
    """Seconds that the vanished caller of an attached job has to come back."""
    model_memory: Annotated[float, Meta(ge=3600, le=3650 * 86_400)] = 86_400
    """Seconds that a model stays known after a worker last offered it. Calls for a known one wait."""
    history: Annotated[int, Meta(ge=0, le=10**7)] = 50_000
    """How many ended jobs are remembered."""
    min_version: Annotated[int, Meta(ge=1)] = 1
    """The oldest script version that may use the shard. An older process is told to upgrade."""


class ShardStatus(Struct, frozen=True, kw_only=True):
    """One shard. The Redis figures are None where the server does not tell them."""

    number: int
    settings: ShardSettings
    pools: tuple[PoolStatus, ...]
    eviction_policy: str | None = None
    append_only: bool | None = None
    used_memory: int | None = None
    max_memory: int | None = None


class Queue(Struct, frozen=True, kw_only=True):
    """The jobs that wait in one pool, and for what."""

    shard: int
    model: str
    route: str
    requires: tuple[str, ...]
    queued: int
    waiting_for: str


class Fleet(Struct, frozen=True, kw_only=True):
    """All shards at one moment."""

    workers: tuple[WorkerStatus, ...]
    models: tuple[ModelStatus, ...]
    shards: tuple[ShardStatus, ...]
    warnings: tuple[str, ...] = ()
    """What will bite: eviction, no persistence, little memory, jobs that no worker fits."""
    names: dict[str, tuple[str, ...]] = {}
    """By model name: the served models that may answer it."""

    def models_behind(self, name: str) -> tuple[str, ...]:
        """The served models that may answer a model name. A served model stands for itself."""
        return self.names.get(name, (name,))

    def workers_for(self, model: str, requires: Iterable[str] = ()) -> list[WorkerStatus]:
        """Those that could take a job for this model or model name now."""
        models = self.models_behind(model)
        return [worker for worker in self.workers if any(worker.serves(each, requires) for each in models)]

    def queues(self) -> list[Queue]:
        return [
            Queue(
                shard=shard.number,
                model=pool.model,
                route=pool.route,
                requires=pool.requires,
                queued=pool.queued,
                waiting_for=self._waiting_for(shard.number, pool),
            )
            for shard in self.shards
            for pool in shard.pools
            if pool.queued
        ]

    def _waiting_for(self, shard: int, pool: PoolStatus) -> str:
        if not pool.workers:
            return "a worker that fits"
        roles = {
            worker.role
            for worker in self.workers
            if worker.shard == shard
            and worker.serves(pool.model, pool.requires)
            and pool.route in worker.routes
        }
        if not roles:
            return "a worker that is ready"
        if roles in ({"prefill"}, {"decode"}):
            return f"a {'decode' if 'prefill' in roles else 'prefill'} worker"
        return "a free slot"


def find_model(name: str, models: Container[str]) -> str | None:
    """The model that `name` means: itself, or Ollama's `name:latest`."""
    if name in models:
        return name
    return latest if (latest := f"{name}:latest") in models else None
