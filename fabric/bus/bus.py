"""A fabric's Redis, as a set of shards."""

from redis.asyncio import Redis, RedisCluster

from fabric.bus import address
from fabric.bus.keys import FORMAT, MAX_SHARDS, shard_tag
from fabric.bus.pool import RedisPool
from fabric.bus.shard import Shard
from fabric.errors import InvalidRequest


class Bus:
    """Connects on first use."""

    def __init__(self, redis: str | Redis | RedisCluster | None = None, name: str | None = None) -> None:
        self.address = address.parse(redis, name)
        self.prefix = f"{self.address.namespace}:{FORMAT}:"
        self._pools: dict[str, RedisPool] = {}
        self._shards: dict[int, Shard] = {}

    def pool(self, tag: str) -> RedisPool:
        """The connection pool for the keys with this hash tag. Outside a Cluster, all tags share one."""
        tag = tag if self.address.kind == "cluster" else shard_tag(0)
        if tag not in self._pools:
            self._pools[tag] = RedisPool(self.address, tag)
        return self._pools[tag]

    def shard(self, number: int) -> Shard:
        if number not in self._shards:
            if not 0 <= number < MAX_SHARDS:
                raise InvalidRequest(f"A shard's number is from 0 to {MAX_SHARDS - 1}.")
            tag = shard_tag(number)
            self._shards[number] = Shard(number, f"{self.prefix}{tag}:", self.pool(tag))
        return self._shards[number]

    async def announce(self, number: int) -> None:
        """Lists a shard in shard 0, where clients look for the others."""
        first = self.shard(0)
        await first.pool.call("SADD", first.key("shards"), number)

    async def aclose(self) -> None:
        for pool in self._pools.values():
            await pool.reset()
