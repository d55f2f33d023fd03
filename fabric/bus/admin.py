"""What an operator does in a shard: look at its fleet, drain workers, move jobs, and change its settings."""

from collections.abc import Mapping

import msgspec

from fabric.bus.diagnostics import parse_info
from fabric.bus.producer import Record, job_record
from fabric.bus.schema.layout import JSON_SETTINGS, AdvertisedProfile
from fabric.bus.schema.records import PoolRecord, WorkerRecord
from fabric.bus.scripts import Script
from fabric.bus.shard import Shard, encode
from fabric.bus.versions import OLDEST_COMPATIBLE, SCRIPT_VERSION
from fabric.errors import InvalidRequest
from fabric.fleet import Outage, PoolStatus, ShardSettings, ShardStatus, WorkerStatus, find_model

_SNAPSHOT, _DRAIN, _MOVE, _CONFIGURE = map(Script, ("snapshot", "drain", "move", "configure"))
_NOT_MOVED = {
    b"not_running": "it is not running",
    b"no_slot": "no other worker that could take it has a free slot",
    b"not_continued": "no other engine could surely continue its answer from where it is now",
}


async def snapshot(shard: Shard) -> tuple[ShardStatus, list[WorkerStatus]]:
    """A snapshot of the shard and its live workers."""
    stored_workers, stored_pools, shard_hash, info = await shard.run(_SNAPSHOT, {})
    server = parse_info(info)
    pools = (shard.decode(_pool, *fields) for fields in sorted(stored_pools))
    status = ShardStatus(
        number=shard.number,
        settings=shard.decode(_settings, shard_hash) or ShardSettings(),
        pools=tuple(pool for pool in pools if pool and (pool.queued or pool.running)),
        eviction_policy=server.get("maxmemory_policy"),
        append_only=server["aof_enabled"] == "1" if "aof_enabled" in server else None,
        used_memory=int(server["used_memory"]) if "used_memory" in server else None,
        max_memory=int(server["maxmemory"]) if "maxmemory" in server else None,
    )
    workers = (shard.decode(_worker, shard.number, *fields) for fields in stored_workers)
    return status, [worker for worker in workers if worker]


def _pool(pool_id: bytes, record: bytes, workers: int) -> PoolStatus:
    model, route, *requires = msgspec.json.decode(pool_id)
    counts = msgspec.structs.asdict(msgspec.json.decode(record, type=PoolRecord))
    return PoolStatus(model=model, route=route, requires=tuple(requires), workers=workers, **counts)


def _worker(shard: int, record: bytes, profile: bytes) -> WorkerStatus:
    worker = msgspec.json.decode(record, type=WorkerRecord)
    offered = msgspec.json.decode(profile, type=AdvertisedProfile)
    outages = _outages(worker, offered.models)
    serves_nothing = worker.state == "ready" and outages and len(outages) == len(offered.models)
    return WorkerStatus(
        **msgspec.structs.asdict(offered),
        id=worker.id,
        shard=shard,
        state="draining" if worker.drained else "unhealthy" if serves_nothing else worker.state,
        out_of_service=outages,
        running=worker.running,
        requests=worker.requests,
        succeeded=worker.succeeded,
        failed=worker.failed,
        mean_seconds=worker.seconds / max(1, worker.succeeded + worker.failed),
        tokens=worker.tokens,
        pace=worker.pace,
    )


def _outages(worker: WorkerRecord, models: tuple[str, ...]) -> dict[str, Outage]:
    if worker.problem and worker.problem_since:
        return dict.fromkeys(models, Outage(worker.problem, worker.problem_since / 1000))
    return {
        model: Outage(run.reason, run.ejected_at / 1000)
        for name, run in worker.failure_runs.items()
        if run.ejected_at and (model := find_model(name, models))
    }


async def drain(shard: Shard, worker: str, drained: bool) -> int:
    return int(await shard.run(_DRAIN, {"worker": worker, "drained": drained}))


async def move(shard: Shard, job: str, began: int | None) -> Record:
    """`began` is when the attempt that is to be moved did."""
    verdict, *found = await shard.run(_MOVE, {"job": job, "began": began or 0})
    if verdict != b"moved":
        raise InvalidRequest(f"Job {job} was not moved: {_NOT_MOVED[verdict]}.", job_id=job)
    return job_record(*found[0])


async def configure(shard: Shard, changes: Mapping[str, object]) -> ShardSettings:
    min_version = changes.get("min_version")
    if isinstance(min_version, int) and not OLDEST_COMPATIBLE <= min_version <= SCRIPT_VERSION:
        raise InvalidRequest(
            f"Bad setting: `min_version` must be from {OLDEST_COMPATIBLE} to {SCRIPT_VERSION}, "
            "which is the script version of this process."
        )
    shared = {name: value for name, value in changes.items() if name in JSON_SETTINGS}
    separate = {name: encode(value).decode() for name, value in changes.items() if name not in shared}
    return _settings(await shard.run(_CONFIGURE, {"shared": shared, "separate": separate}))


def _settings(shard_hash: list[bytes]) -> ShardSettings:
    """The settings that this release knows. A later one may have stored more."""
    fields = dict(zip(map(bytes.decode, shard_hash[::2]), shard_hash[1::2], strict=True))
    known = ShardSettings.__struct_fields__
    stored = msgspec.json.decode(fields.get("settings", b"{}"))
    stored |= {name: msgspec.json.decode(fields[name]) for name in known if name in fields}
    return msgspec.convert({name: stored[name] for name in known if name in stored}, ShardSettings)
