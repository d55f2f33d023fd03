"""Which models a shard knows, and which shards there are."""

import functools
from typing import NamedTuple

import msgspec

from fabric.bus.bus import Bus
from fabric.bus.schema.records import ModelRecord
from fabric.bus.scripts import Script
from fabric.bus.shard import Shard

_CATALOG = Script("catalog")


class Catalog(NamedTuple):
    """All but `models` come only from shard 0."""

    models: dict[str, ModelRecord]
    shards: list[int]
    retired_shards: list[int]
    config_version: bytes


async def read(shard: Shard) -> Catalog:
    stored, shards, retired, version = await shard.run(_CATALOG, {})
    models = {
        name.decode(): model
        for name, record in zip(stored[::2], stored[1::2], strict=True)
        if (model := shard.decode(_model, record))
    }
    return Catalog(models, sorted(map(int, shards)), sorted(map(int, retired)), version)


async def forget_model(shard: Shard, model: str) -> None:
    await shard.pool.call("HDEL", shard.key("models"), model)


async def list_as_retired(bus: Bus, number: int) -> None:
    """Makes the shard's usage and history count, whether or not it has workers."""
    first = bus.shard(0)
    await first.pool.call("SADD", first.key("retired_shards"), number)


async def unlist_if_retired(bus: Bus, number: int) -> None:
    """Takes a shard off shard 0's list if it has no workers, no known models, and no jobs, even kept ones.

    A worker that joins it later lists it again.
    """
    shard, first = bus.shard(number), bus.shard(0)
    in_use = functools.partial(
        shard.pool.call, "EXISTS", *map(shard.key, ("workers", "models", "due", "kept"))
    )
    if not await in_use():
        await first.pool.call("SMOVE", first.key("shards"), first.key("retired_shards"), number)
        if await in_use():  # a worker has joined meanwhile
            await bus.announce(number)


def _model(record: bytes) -> ModelRecord:
    return msgspec.json.decode(record, type=ModelRecord)
