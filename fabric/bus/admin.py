"""The scripts that look into a shard's fleet and steer it."""

from collections.abc import Mapping
from typing import Any

import msgspec

from fabric.bus.scripts import Script
from fabric.bus.shard import Shard
from fabric.fleet import PoolStatus, ShardSettings, ShardStatus, WorkerStatus

_CATALOG, _SURVEY, _DRAIN, _CONFIGURE = map(Script, ("catalog", "survey", "drain", "configure"))


class Known(msgspec.Struct):
    """When a worker last offered a model, and the routes that any has offered it on."""

    seen: int
    routes: dict[str, bool]


async def catalog(shard: Shard) -> tuple[dict[str, Known], list[int]]:
    """The models that the shard knows and, from shard 0, the other shards."""
    models, shards = await shard.run(_CATALOG, {})
    records = zip(models[::2], models[1::2], strict=True)
    return {name.decode(): msgspec.json.decode(r, type=Known) for name, r in records}, sorted(
        map(int, shards)
    )


async def survey(shard: Shard) -> tuple[ShardStatus, list[WorkerStatus]]:
    workers, pools, settings, info = await shard.run(_SURVEY, {})
    server = dict(line.split(":", 1) for line in info.decode().splitlines() if ":" in line)
    status = ShardStatus(
        number=shard.number,
        settings=msgspec.json.decode(settings, type=ShardSettings),
        pools=tuple(pool for fields in sorted(pools) if (pool := _pool(*fields)).queued or pool.running),
        eviction_policy=server.get("maxmemory_policy"),
        append_only=server["aof_enabled"] == "1" if "aof_enabled" in server else None,
        used_memory=int(server["used_memory"]) if "used_memory" in server else None,
        max_memory=int(server["maxmemory"]) if "maxmemory" in server else None,
    )
    return status, [_worker(shard.number, *map(msgspec.json.decode, records)) for records in workers]


def _pool(needs: bytes, counts: bytes, workers: int) -> PoolStatus:
    model, route, *requires = msgspec.json.decode(needs)
    return PoolStatus(
        model=model, route=route, requires=tuple(requires), workers=workers, **msgspec.json.decode(counts)
    )


def _worker(shard: int, card: dict[str, Any], profile: dict[str, Any]) -> WorkerStatus:
    derived = {
        "shard": shard,
        "state": "draining" if card.get("drained") else card["state"],
        "mean_seconds": card["seconds"] / max(1, card["succeeded"] + card["failed"]),
        "pace": card.get("pace"),
    }
    return msgspec.convert(card | profile | derived, WorkerStatus)


async def drain(shard: Shard, worker: str, drained: bool) -> int:
    return int(await shard.run(_DRAIN, {"worker": worker, "drained": drained}))


async def configure(shard: Shard, changes: Mapping[str, object]) -> ShardSettings:
    return msgspec.json.decode(await shard.run(_CONFIGURE, changes), type=ShardSettings)
