"""Fills a Redis as a large fleet would. Its workers are played by hand, and never finish their jobs."""

import random

from fabric.bus import producer, usage
from fabric.bus.api_keys import ApiKey, ApiKeys
from fabric.bus.batcher import MAX_ITEMS
from fabric.bus.usage import Owners, UsageCounts
from fabric.config import Tenant
from fabric.core.operator import Operator
from tests.support.stage import submission

MODELS = ("small", "medium", "large", "embedder")
SLOTS = 8


async def fill(stage, *, workers, queued, keys, ended, days):
    """Each key has a tenant of its own, and so its own lanes. Returns the secrets of an admin and a team."""
    session, choose = stage.session, random.Random(0).choice
    tenants, table = [f"team-{n}" for n in range(keys)], ApiKeys(session.bus)
    secrets = [await table.create(ApiKey(name=t, tenant=t, tokens_per_day=10**9)) for t in tenants]
    limits = dict.fromkeys(tenants, Tenant(tokens_per_month=10**10))
    await Operator(session, "benchmark").edit(lambda config: config.tenants.update(limits))
    today = await usage.today(stage.shard)
    rows = {Owners(t, t, choose(MODELS)): UsageCounts(100, 90_000, 20_000, 30_000, 0) for t in tenants}
    await usage.restore(stage.shard, dict.fromkeys(range(today - days + 1, today + 1), rows))

    async def submit(count, **options):
        for first in range(0, count, MAX_ITEMS):
            numbers = range(first, min(first + MAX_ITEMS, count))
            jobs = [
                submission(tenant=tenants[n % keys], model=MODELS[n % keys % len(MODELS)], **options)
                for n in numbers
            ]
            assert {word for word, _ in await producer.submit(stage.shard, "", jobs)} == {"accepted"}

    await submit(ended, keep=0, timeout=0.001)
    while await stage.shard.pool.call("ZCARD", stage.shard.key("due")):
        await stage.shard.pool.call("HDEL", stage.shard.key("shard"), "swept", "grace")
        await producer.sweep(stage.shard)
    for n in range(workers):
        await stage.worker(f"gpu-{n}", capacity=SLOTS, models=(MODELS[n % len(MODELS)],), pace=0.02)
    await submit(queued + workers * SLOTS)
    return await table.create(ApiKey(name="root", tenant="root", admin=True)), secrets[0]
