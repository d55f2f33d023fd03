"""Every key and channel in Redis.

A shard's keys start with `NAMESPACE:1:{TAG}:`, and the gateway's with `NAMESPACE:1:{keys}:`. In a
pattern, a word in capitals stands for any text.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from msgspec import Struct

from fabric.bus.schema.records import (
    Charge,
    JobState,
    LaneRecord,
    ModelRecord,
    PoolRecord,
    PreviousSecret,
    Spec,
    WorkerRecord,
)
from fabric.config import ModelName, Price, Tenant
from fabric.fleet import Profile, ShardSettings
from fabric.jobs import Checkpoint

Lifetime = Literal["permanent", "expires", "while used"]
"""What a key's fate is once the shard has no workers and no unfinished jobs: it stays, it has an
expiry, or it is gone."""


class HashField(NamedTuple):
    meaning: str
    record: type[Struct] | None = None
    """What its value is, if that is a JSON record."""


class RedisKey(NamedTuple):
    pattern: str
    kind: Literal["string", "hash", "list", "set", "zset", "stream", "channel"]
    lifetime: Lifetime
    meaning: str
    fields: Mapping[str, HashField] = {}
    """Those of a hash, by pattern."""

    @property
    def stem(self) -> str:
        """The fixed start of the pattern, which an id is appended to."""
        return self.pattern.rstrip("ABCDEFGHIJKLMNOPQRSTUVWXYZ")


class AdvertisedProfile(Profile, frozen=True, kw_only=True):
    """A profile as it is stored. Release 0.1.0 sends no versions."""

    version: str = "0.1.0"
    script_version: int = 1


JSON_SETTINGS = (
    "policy",
    "warm_wait",
    "max_yields",
    "max_queued",
    "max_lanes",
    "caller_grace",
    "model_memory",
)
"""The settings that share the shard's `settings` field. Release 0.1.0 fails on any other name there."""

FIELD_SETTINGS = tuple(name for name in ShardSettings.__struct_fields__ if name not in JSON_SETTINGS)
"""Every later setting is a field of the shard's hash, which a release that does not know it never reads."""

_SHARD_FIELDS = {
    "settings": HashField("Those of JSON_SETTINGS that were ever set", ShardSettings),
    **{name: HashField("That setting, as JSON, if it was ever set") for name in FIELD_SETTINGS},
    "pace": HashField("A moving average of the workers' seconds per token"),
    "swept": HashField("When the sweep last ran"),
    "behind": HashField("Present if that sweep left work, so that the next need not wait"),
    "replication": HashField("The server's replication id at that sweep. A restart or failover changes it"),
    "grace": HashField("Until when no worker or reader counts as gone, because Redis itself was away"),
    "beaten": HashField("The lifetime of the latest heartbeat, if one came since that grace period began"),
    "capacity": HashField("The bytes that jobs may hold, going by Redis's memory"),
    "measured": HashField("When that was worked out"),
}

_JOB_FIELDS = {
    "spec": HashField("What is fixed", Spec),
    "state": HashField("What changes", JobState),
    "attempt": HashField(
        "The token of the one attempt that may write: a stamp and 4 characters of its worker's id"
    ),
    "size": HashField("Bytes of output in its stream. For a compact job it is 0 once the job has ended"),
    "compact_size": HashField("That number, for a compact job: one whose output is in `compact_output`"),
    "tokens": HashField("How many tokens of that output the current attempt wrote"),
    "readers": HashField("The inboxes that output is published to, with spaces between them"),
    "seen": HashField("When a reader was last heard from"),
    "head": HashField("The `Head` of the engine's reply, as MessagePack"),
    "handoff": HashField("What a pair's prefill worker passes to its decode worker"),
    "checkpoint:OFFSET": HashField("A compact copy of the output from that byte on", Checkpoint),
    "outcome": HashField("Once it has ended, its `JobResult`, as MessagePack"),
    "compact_outcome": HashField("That, for a compact job. `outcome` then tells release 0.1.0 to upgrade"),
}

_CACHED_ON = {"HASH": HashField("The worker's id, followed by `+` if the prefix was a whole prompt")}
_KEPT_BY = {"RESPONSE": HashField("The ids of the worker and of its engine, with a space between them")}

# fmt: off
SHARD_KEYS = {
    "shard": RedisKey("shard", "hash", "permanent", "The settings, and the sweep's state", _SHARD_FIELDS),
    "never": RedisKey("never", "string", "while used", "Never exists. See lua/lib/base.lua"),
    "shards": RedisKey("shards", "set", "permanent", "In shard 0 only: the numbers of the other shards"),
    "retired_shards": RedisKey("retired", "set", "permanent",
        "In shard 0 only: shards that were taken off that list. They may still hold usage and history"),
    "config": RedisKey("config", "hash", "permanent", "In shard 0 only: the `FleetConfig`", {
        "version": HashField("Random, and new with each change"),
        "models:NAME": HashField("A model name", ModelName),
        "tenants:NAME": HashField("A tenant's limits", Tenant),
        "prices:MODEL": HashField("A model's prices", Price),
    }),
    "audit_log": RedisKey("audit", "zset", "permanent",
        "In shard 0 only: the latest changes, each an `AuditEntry`, by stamp"),
    "models": RedisKey("models", "hash", "expires", "The models that workers have offered lately",
        {"NAME": HashField("One model", ModelRecord)}),

    # Jobs
    "job": RedisKey("job:JOB", "hash", "expires", "A job. It gets its expiry when it ends", _JOB_FIELDS),
    "body": RedisKey("body:JOB", "string", "expires", "The request's body"),
    "output": RedisKey("out:JOB", "stream", "expires",
        "The output. An entry's id is the offset of its end. It holds ATTEMPT: bytes, and any token_ids"),
    "compact_output": RedisKey("zout:JOB", "stream", "expires",
        "The same for a compact job. The bytes of an entry with a `zstd` field are compressed"),
    "due": RedisKey("due", "zset", "while used",
        "The unfinished jobs, by when the sweep must next check each"),
    "kept": RedisKey("kept", "zset", "permanent",
        "The finished jobs that are kept or charged, by when each expires. The sweep trims it"),
    "idempotency": RedisKey("once:HASH", "string", "expires", "The job that an idempotency key stands for"),
    "quotas": RedisKey("quotas", "hash", "while used", "The quotas in use",
        {"NAME": HashField("How many unfinished jobs count toward it")}),
    "charges": RedisKey("charges", "hash", "permanent", "The ledger. See lua/lib/ledger.lua",
        {"ID": HashField("What a job or lane holds", Charge)}),
    "held": RedisKey("held:RESOURCE", "zset", "permanent",
        "The ledger's sums. `bytes`, `jobs` and `lanes` are by tenant, and `quota` is bytes by quota. "
        "`total` has the shard's `bytes` and its number of `charges`"),
    "inbox_channel": RedisKey("inbox:INBOX", "channel", "while used",
        "To a reading client: MessagePack arrays of `Delivery`"),

    # Jobs that have ended. A day is a UTC day, counted from 1970-01-01.
    "history": RedisKey("history", "hash", "permanent", "The latest of them",
        {"JOB": HashField("An `EndedJob`")}),
    "history_order": RedisKey("history:order", "list", "permanent", "Their ids, the last to end first"),
    "usage": RedisKey("usage:DAY", "hash", "expires", "A day's usage",
        {"ROW": HashField("The field is [tenant, key, model] as MessagePack, and the value USAGE_COUNTS")}),
    "spending": RedisKey("spending:DAY", "hash", "expires",
        "What budgets count, in the month that starts on that day",
        {"tenant:NAME": HashField("A SPENDING"), "key:NAME": HashField("A SPENDING")}),

    # Queues. A pool's id is `Spec.pool`, and a lane's is POOL:PRIORITY:TENANT.
    "lanes": RedisKey("lanes", "hash", "while used",
        "The lanes", {"LANE": HashField("One lane", LaneRecord)}),
    "lane": RedisKey("lane:LANE", "stream", "while used",
        "An entry, job: ID, per unfinished job. The group `workers` has a consumer per worker, and `ahead`"),
    "lane_order": RedisKey("order:POOL", "zset", "while used",
        "The pool's lanes with unread entries, as turn + lane id, by negated priority"),
    "ahead": RedisKey("ahead:POOL", "zset", "while used",
        "The pool's jobs that were read but are not running, as stamp + job id, by negated priority"),
    "fallback_groups": RedisKey("fallbacks", "set", "while used", "The ids of the groups below"),
    "stranded_groups": RedisKey("stranded", "set", "while used", "Those of them whose pool no worker fits"),
    "fallback_group": RedisKey("fallback:GROUP", "zset", "while used",
        "Queued jobs with the same pool and fallbacks, by when each may overflow"),
    "turns": RedisKey("turns", "zset", "while used", "Tenants, by the stamp of their latest assignment"),
    "pools": RedisKey("pools", "hash", "while used",
        "The pools", {"POOL": HashField("One pool", PoolRecord)}),
    "backlog": RedisKey("backlog", "set", "while used", "The pools that have queued jobs"),
    "idle_pools": RedisKey("idle", "zset", "while used", "Pools, by when they fell empty"),
    "pool_workers": RedisKey("serves:POOL", "set", "while used", "The workers that fit the pool"),
    "worker_pools": RedisKey("fits:WORKER", "set", "while used", "The pools that the worker fits"),

    # Workers
    "workers": RedisKey("workers", "hash", "while used", "The workers",
        {"WORKER": HashField("Its slots and counters", WorkerRecord)}),
    "profiles": RedisKey("profiles", "hash", "while used", "What the workers offer",
        {"WORKER": HashField("Its models, routes and abilities", AdvertisedProfile)}),
    "heartbeat": RedisKey("alive:WORKER", "string", "while used",
        "The time of the worker's last heartbeat. Once this expires, the worker is dead"),
    "running": RedisKey("running:WORKER", "hash", "while used", "The worker's jobs",
        {"JOB": HashField("The attempt's token")}),
    "journal": RedisKey("journal:WORKER", "stream", "expires",
        "Its compact jobs' newest output. An entry is one flush, as READERS: records. See ../journal.py"),
    "epoch": RedisKey("epoch:WORKER", "string", "expires",
        "The fence of its journal. Deleted when it loses a compact job, or the readers of one change"),
    "free": RedisKey("free:ROLE", "zset", "while used",
        "The workers of a role with a free slot, the best first"),
    "preemptible_jobs": RedisKey("preemptible:WORKER", "zset", "while used",
        "The worker's jobs that can be preempted, as `JobState.preemption_rank`, by priority"),
    "preemptible_workers": RedisKey("preemptible", "zset", "while used",
        "The workers that have such jobs, by the lowest priority among them"),
    "worker_channel": RedisKey("worker:WORKER", "channel", "while used",
        "To a worker: MessagePack arrays of `Command`"),

    # Caches. See lua/lib/rotating_hash.lua.
    "affinity": RedisKey("warm", "hash", "expires", "Which worker last saw each prompt prefix", _CACHED_ON),
    "old_affinity": RedisKey("warm:old", "hash", "expires",
        "The same, from before it last filled", _CACHED_ON),
    "responses": RedisKey("responses", "hash", "expires",
        "Which engine keeps each Responses reply", _KEPT_BY),
    "old_responses": RedisKey("responses:old", "hash", "expires",
        "The same, from before it last filled", _KEPT_BY),
}

GATEWAY_KEYS = {
    "table": RedisKey("table", "hash", "permanent", "The API keys", {
        "salt": HashField("Written with the first key and never removed. It also means that keys are in use"),
        "key:DIGEST": HashField("The `ApiKey` whose secret has this SHA-256, as JSON"),
        "name:NAME": HashField("The digest of the key with this name"),
        "previous:DIGEST": HashField("A secret that a rotation replaced", PreviousSecret),
        "rotated:NAME": HashField("The digest of that secret"),
        "used:NAME": HashField("When a gateway last accepted the key, in seconds, to within a minute"),
    }),
    "recent": RedisKey("recent:NAME", "list", "expires",
        "The times of a key's latest requests, newest first"),
    "tenant_recent": RedisKey("tenant-recent:NAME", "list", "expires", "The same for a tenant"),
    "receipt": RedisKey("receipt:CALL", "string", "expires",
        "Says that a call was applied, so that repeating it after a lost reply changes nothing"),

    # Files and batches. Each index expires with the last record that it lists.
    "record": RedisKey("record:ID", "string", "expires", "One of the records in files.py, as JSON"),
    "files": RedisKey("files:TENANT", "zset", "expires", "The ids of its listed files, which sort by time"),
    "batches": RedisKey("batches:TENANT", "zset", "expires", "The same for its batches"),
    "expiries": RedisKey("expiries:TENANT", "zset", "expires", "Both, by when each stops counting"),
    "stored_bytes": RedisKey("bytes:TENANT", "hash", "expires", "What counts toward its quota",
        {"total": HashField("The sum of the others"), "ID": HashField("A file's or a batch's `charge`")}),
    "purges": RedisKey("purges:STORE", "zset", "expires", "A file store's files and batches, by `purge_at`"),
    "leases": RedisKey("leases:QUEUE", "zset", "expires",
        "Unfinished batches, by `lease_until`. QUEUE is STORE:TENANT"),
    "endings": RedisKey("endings:STORE", "zset", "expires",
        "The same batches, by when each is both without a lease and cancelled or expired"),
    "batch_tenants": RedisKey("batch-tenants:STORE", "zset", "expires",
        "The tenants that have such a queue, by its lowest score"),
}
# fmt: on
