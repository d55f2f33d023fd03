"""The check that a fabric whose processes are gone, and whose jobs have ended, leaves nothing behind."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from fabric.bus import producer
from fabric.core.session import Session
from tests.support.stored import listed_key, unlisted
from tests.support.waiting import PATIENCE


def assert_no_leaks(url, patience=PATIENCE / 2):
    with ThreadPoolExecutor() as thread:
        leaked = thread.submit(asyncio.run, leaked_keys(url, patience)).result()
    assert not leaked, f"keys left in Redis: {leaked[:20]}"


async def leaked_keys(url, patience):
    """Cancels what is unfinished and sweeps, with the sweep's waits cut short. Returns what survives."""
    async with Session(url) as caller:
        shards = [caller.bus.shard(shard.number) for shard in (await caller.fleet()).shards]
        for shard in shards:
            undocumented = await unlisted(shard.pool, shard.prefix)
            assert not undocumented, f"keys left in Redis that the schema does not list: {undocumented[:20]}"
        deadline = time.monotonic() + patience
        while True:
            for state in ("queued", "running"):
                jobs = await caller.jobs(state=state, limit=1000)
                await asyncio.gather(*(caller.cancel(job.id) for job in jobs), return_exceptions=True)
            leaked = []
            for shard in shards:
                await hurry(shard)
                leaked += await strays(shard)
            if not leaked or time.monotonic() > deadline:
                return leaked
            await asyncio.sleep(0.02)


async def hurry(shard):
    call, prefix = shard.pool.call, shard.prefix
    for worker in await call("HKEYS", f"{prefix}workers"):
        await call("DEL", f"{prefix}alive:{worker.decode()}")
    for pool in await call("ZRANGE", f"{prefix}idle", 0, -1):
        await call("ZADD", f"{prefix}idle", "XX", 0, pool)
    await call("HDEL", f"{prefix}shard", "swept", "grace", "beaten")
    await producer.sweep(shard)


async def strays(shard):
    found = []
    for key in await shard.pool.call("KEYS", f"{shard.prefix}*"):
        listed = listed_key(key.decode(errors="replace").removeprefix(shard.prefix))
        lifetime = listed.lifetime if listed else "while used"
        if lifetime == "while used" or (lifetime == "expires" and await shard.pool.call("PTTL", key) == -1):
            found.append(key)
    return found
