"""Many jobs and many workers, played by hand against the scripts."""

import asyncio

import pytest

from fabric.bus import consumer, producer
from fabric.bus.batcher import MAX_ITEMS
from fabric.bus.keys import new_job_id
from fabric.bus.schema import FlushMetadata, Update
from fabric.bus.shard import encode
from tests.support import eventually
from tests.support.stage import submission

pytestmark = [pytest.mark.standalone, pytest.mark.timeout(600)]

STEPS = 200
DONE = encode(FlushMetadata(kind="done"))


def sizes(quick, long):
    return pytest.mark.parametrize("count", [quick, pytest.param(long, marks=pytest.mark.slow)])


async def submit_many(stage, count, **options):
    one = submission(**options)
    for first in range(0, count, MAX_ITEMS):
        jobs = [one._replace(job=new_job_id(0)) for _ in range(min(MAX_ITEMS, count - first))]
        await producer.submit(stage.shard, "", jobs)


async def sweep_in_steps(stage, left):
    """Sweeps until `left()` is 0, and returns the most that one call took off it."""
    most, before = 0, left()
    while before:
        if not await producer.sweep(stage.shard):
            await asyncio.sleep(0.02)
        most, before = max(most, before - left()), left()
    return most


@sizes(1_000, 20_000)
async def test_many_jobs_time_out_in_bounded_steps(rig, stage, count):
    await submit_many(stage, count, timeout=3600, keep=0)
    redis, prefix = rig.redis.client, stage.shard.prefix
    # The hour passes.
    age = """for _, id in ipairs(redis.call('ZRANGE', KEYS[1] .. 'due', 0, -1)) do
        local key = KEYS[1] .. 'job:' .. id
        local spec = string.gsub(redis.call('HGET', key, 'spec'), '"timeout":3600000', '"timeout":1')
        redis.call('HSET', key, 'spec', spec)
        redis.call('ZADD', KEYS[1] .. 'due', 0, id)
    end"""
    redis.eval(age, 1, prefix)
    assert await sweep_in_steps(stage, lambda: redis.zcard(f"{prefix}due")) == STEPS
    assert not redis.keys(f"{prefix}job:*")


@sizes(1_000, 20_000)
async def test_many_orphans_go_back_in_bounded_steps(rig, stage, count):
    worker = await stage.worker(capacity=count)
    await submit_many(stage, count, keep=0)
    redis, prefix = rig.redis.client, stage.shard.prefix
    assert redis.hlen(f"{prefix}running:{worker.id}") == count
    redis.delete(f"{prefix}alive:{worker.id}")
    redis.hdel(f"{prefix}shard", "grace", "beaten")
    assert await sweep_in_steps(stage, lambda: redis.hlen(f"{prefix}running:{worker.id}")) == STEPS
    [model] = (await stage.session.fleet()).models
    assert (model.queued, model.running) == (count, 0)
    redis.flushall()  # quicker than the rig's cancelling them


@sizes(20, 1_000)
async def test_many_restarts_with_100_jobs_each_leave_nothing_behind(rig, stage, count):
    redis, prefix = rig.redis.client, stage.shard.prefix

    async def one_life(number):
        worker = await stage.worker(capacity=100)
        await submit_many(stage, 100, keep=0, tenant=f"tenant-{number}" if number % 2 else "default")
        ends = [
            Update(job, attempt, 0, b"text", metadata=DONE) for job, attempt in (await worker.jobs()).items()
        ]
        assert len(ends) == 100
        assert not await worker.flush_all(ends)
        if number % 3:
            await consumer.depart(stage.shard, worker.id)
        else:
            redis.delete(f"{prefix}alive:{worker.id}")

    async def at_rest():
        async def swept():
            redis.hdel(f"{prefix}shard", "grace", "beaten")
            await producer.sweep(stage.shard)
            return not redis.exists(f"{prefix}workers", f"{prefix}pools", f"{prefix}turns")

        await eventually(swept)
        return {key: redis.memory_usage(key, samples=0) for key in redis.keys("*")}

    await stage.session.configure(history=0)
    for number in range(count + 1):  # usage has a row for each tenant
        await stage.session.cancel(await stage.submit(keep=0, tenant=f"tenant-{number}"))
    await one_life(0)
    before = await at_rest()
    for number in range(1, count + 1):
        await one_life(number)
    after = await at_rest()
    assert after.keys() == before.keys()
    assert sum(after.values()) < sum(before.values()) + 1024


async def test_a_lane_that_never_empties_keeps_no_consumer_of_a_worker_that_is_gone(rig, stage):
    await submit_many(stage, 21)
    for _ in range(20):
        worker = await stage.worker()
        await worker.end(*await worker.jobs())
        await consumer.depart(stage.shard, worker.id)
    [lane] = rig.redis.client.keys("*:lane:*")

    async def tidied():
        await producer.sweep(stage.shard)
        return [each["name"] for each in rig.redis.client.xinfo_consumers(lane, "workers")] == [b"ahead"]

    await eventually(tidied)
