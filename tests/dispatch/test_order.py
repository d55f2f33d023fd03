"""Which job goes next: priority, then the tenant's turn, then age."""

import collections
import json
import random

import pytest

from fabric.bus import catalog, producer
from fabric.errors import InvalidRequest
from fabric.jobs import JobOptions
from tests.support.stage import submission


@pytest.mark.parametrize("seed", range(3))
async def test_higher_priority_goes_first_and_then_the_oldest_across_models(stage, seed):
    rng, models = random.Random(seed), ("a", "b", "c")
    priorities = [rng.choice([-(2**53), -7, 0, 1, 10**15, 10**15 + 1, 2**53]) for _ in range(40)]
    jobs = [await stage.submit(model=rng.choice(models), priority=priority) for priority in priorities]
    worker = await stage.worker(models=models)
    assert await worker.work_through() == sorted(jobs, key=lambda job: -priorities[jobs.index(job)])


def test_a_priority_that_redis_cannot_order_is_refused():
    with pytest.raises(InvalidRequest, match="priority"):
        JobOptions.parse({"priority": 2**53 + 1})


async def test_tenants_take_turns(stage):
    jobs = {await stage.submit(tenant=tenant): tenant for tenant in "aaaaaaabbbcc"}
    order = await (await stage.worker()).work_through()
    assert "".join(jobs[job] for job in order) == "abcabcabaaaa"
    assert [job for job in order if jobs[job] == "a"] == [job for job in jobs if jobs[job] == "a"]


async def test_a_flood_over_many_models_is_still_one_tenant(stage):
    models = tuple(f"m{i}" for i in range(8))
    for model in models * 3:
        await stage.submit(model=model, tenant="flood")
    quiet = [await stage.submit(model=models[-1], tenant="quiet") for _ in range(3)]
    order = await (await stage.worker(models=models)).work_through()
    assert [order.index(job) for job in quiet] == [1, 3, 5]


async def test_a_stream_of_newcomers_does_not_starve_a_tenant_that_waits(stage):
    worker = await stage.worker()
    running, waiting = await stage.submit(tenant="old"), await stage.submit(tenant="old")
    await stage.submit(tenant="new")
    await worker.end(running)
    assert list(await worker.jobs()) == [waiting]


async def test_a_tenant_that_asks_now_and_then_gets_the_next_slot_during_a_flood(stage):
    worker = await stage.worker()
    first = await stage.submit(tenant="quiet")
    flood = [await stage.submit(tenant="flood") for _ in range(3)]
    await worker.end(first)
    second = await stage.submit(tenant="quiet")
    assert await worker.work_through() == [flood[0], second, *flood[1:]]


async def test_slots_that_come_free_go_to_the_tenant_that_holds_fewer(stage):
    worker = await stage.worker(capacity=6)
    flood = [await stage.submit(tenant="flood") for _ in range(12)]
    quiet = [await stage.submit(tenant="quiet") for _ in range(6)]
    for job in flood[:3]:
        await worker.end(job)
    assert set(await worker.jobs()) == {*flood[3:6], *quiet[:3]}
    await worker.end(flood[3])
    assert flood[6] in await worker.jobs()


async def test_priority_outranks_a_tenants_turn(stage):
    low = await stage.submit(tenant="a")
    high = [await stage.submit(tenant="b", priority=1) for _ in range(3)]
    assert await (await stage.worker()).work_through() == [*high, low]


async def test_a_job_that_fits_nobody_blocks_nobody_and_says_why(stage):
    plain = await stage.worker("plain", capabilities=("gpu",))
    picky = await stage.submit(requires=("gpu", "region=eu"), priority=9)
    easy = await stage.submit(requires=("gpu",))
    assert await plain.work_through() == [easy]
    assert "region=eu" in (await stage.session.status(picky)).waiting_for
    assert any("region=eu" in warning for warning in (await stage.session.fleet()).warnings)

    await stage.worker("european", capabilities=("region=eu", "gpu", "big"))
    assert await stage.where(picky) == "european"


async def test_a_queued_job_that_is_cancelled_leaves_its_lane_in_order(stage):
    jobs = [await stage.submit() for _ in range(5)]
    for job in (jobs[0], jobs[2], jobs[4]):
        await stage.session.cancel(job)
    assert await (await stage.worker()).work_through() == [jobs[1], jobs[3]]


async def test_a_retry_goes_first_in_its_lane(stage):
    failing, other = await stage.worker("failing"), await stage.worker("other")
    first, second, third = [await stage.submit() for _ in range(3)]
    retried = first if first in await failing.jobs() else second
    failing.heartbeat.state = "unhealthy"
    await failing.end(retried, "failed")
    assert (await other.work_through())[1:] == [retried, third]


async def test_a_large_backlog_fills_a_large_worker_in_bounded_steps(stage):
    for _ in range(5):
        await producer.submit(stage.shard, "", [submission() for _ in range(100)])
    worker = await stage.worker(capacity=450)
    counts = [len(await worker.jobs()) for _ in range(3)]
    assert counts == [400, 450, 450]


async def test_limits_are_the_shards_own(stage):
    await stage.session.configure(max_queued=2, max_lanes=2)
    jobs = [submission(), submission(), submission(), submission(tenant="b"), submission(tenant="c")]
    words = [word for word, _ in await producer.submit(stage.shard, "", jobs)]
    assert words == ["accepted", "accepted", "lane_full", "accepted", "too_many_lanes"]
    [model] = (await stage.session.fleet()).models
    assert (model.queued, model.running) == (3, 0)


async def test_names_that_look_like_each_others_keys_stay_apart(stage):
    names = ["a:0:b", 'a"', "a", "{1}", "模型 x/y", "a,b", "a\nb"]
    jobs = {await stage.submit(model=name, tenant=name): name for name in names}
    served = collections.Counter()
    for name in names:
        for job in await (await stage.worker(models=(name,))).work_through():
            served[name] += 1
            assert jobs[job] == name
    assert served == dict.fromkeys(names, 1)


async def test_a_model_is_known_for_as_long_as_the_shard_is_told(stage):
    await stage.worker()
    models, call = f"{stage.shard.prefix}models", stage.shard.pool.call
    record = json.loads(await call("HGET", models, "m"))
    record["seen"] -= 2 * 86_400_000
    await stage.session.configure(model_memory=3 * 86_400)
    await call("HSET", models, "m", json.dumps(record))
    assert await stage.session.models() == ["m"]
    assert await call("TTL", models) > 2 * 86_400
    await stage.session.configure(model_memory=86_400)
    assert (await catalog.read(stage.shard)).models == {}


async def test_a_newcomer_does_not_take_the_slot_that_its_own_sweep_frees(stage):
    await stage.worker(models=("a", "b"))
    overdue = await stage.submit(model="a")
    urgent = await stage.submit(model="a", priority=9)
    prefix, call = stage.shard.prefix, stage.shard.pool.call
    await stage.rewrite(overdue, submitted=0)
    await call("ZADD", f"{prefix}due", 0, overdue)
    await call("HDEL", f"{prefix}shard", "swept")
    newcomer = await stage.submit(model="b")
    assert [await stage.where(job) for job in (overdue, urgent, newcomer)] == ["failed", "w", "queued"]


async def test_a_backlog_over_many_models_is_bounded_too_and_the_sweep_asks_to_go_on(stage):
    models = tuple(f"m{i}" for i in range(500))
    await producer.submit(stage.shard, "", [submission(model=model) for model in models])
    worker = await stage.worker(models=models, capacity=40)
    assert 0 < await stage.shard.pool.call("HLEN", f"{stage.shard.prefix}running:{worker.id}") < 20
    while await producer.sweep(stage.shard, worker.id):
        pass
    assert await stage.shard.pool.call("HLEN", f"{stage.shard.prefix}running:{worker.id}") == 40
