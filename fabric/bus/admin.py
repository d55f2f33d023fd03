"""The scripts that look into a shard's fleet and steer it."""

from collections.abc import Mapping
from typing import Any

import msgspec

from fabric.bus.schema import JSON_SETTINGS
from fabric.bus.scripts import Script
from fabric.bus.shard import Shard, encode
from fabric.bus.versions import OLDEST_COMPATIBLE, SCRIPT_VERSION
from fabric.errors import InvalidRequest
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
        settings=_settings(settings),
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
