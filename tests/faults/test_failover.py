"""A primary that is replaced, behind Sentinels and in a Cluster, and a slot that moves."""

import asyncio

import pytest

import fabric
from fabric.testing import read
from tests.faults.redis_faults import await_replica, doomed_writes, primary_of, replica_of
from tests.faults.streams import Streams
from tests.support import eventually
from tests.support.topologies import Cluster, Sentinels

pytestmark = pytest.mark.timeout(300)


def on(*kinds):
    return pytest.mark.parametrize("redis", kinds, indirect=True)


@pytest.fixture
def redis(rig, request):
    return rig.use(request.param)


@on(Sentinels, Cluster)
async def test_running_streams_are_whole_though_the_newest_writes_are_lost(rig, redis, client):
    engines = [rig.engine(name="a"), rig.engine(name="b")]
    for engine in engines:
        rig.worker(engine, "--capacity", 20)
    streams = await Streams.held(client, engines, 40)
    with doomed_writes(redis) as heir:
        engines[0].release()  # these answers end, and the others only get further
        engines[1].release(tokens=10)
        await streams.reach(15)
        await eventually(lambda: sum(worker.succeeded for worker in rig.fleet().workers) == 20)
    await eventually(lambda: primary_of(redis) is heir)
    engines[1].release()
    assert {len(read(result.text).engines) for result in await streams.whole()} == {1}
    assert read((await client.generate("hi", max_tokens=3)).text).tokens == 3


@on(Sentinels)
async def test_what_a_failover_loses_whole(rig, redis, client):
    engine = rig.engine()
    rig.worker(engine, "--capacity", 1)
    first = await Streams.held(client, [engine], 1)
    engine.inject("hold", after=5, when="given out twice")
    assigned = await client.submit("given out twice", max_tokens=30, temperature=1, replicas=1)
    with doomed_writes(redis):
        await client.job(first.jobs[0]).cancel()  # which frees the slot
        await first.endings()
        chunks = await assigned.stream().__aenter__()
        cursor = (await anext(chunks)).cursor
        detached, attached = await client.submit("hi"), Streams(client, 1)
        await eventually(lambda: all(attached.jobs))

    # Its first assignment is lost. Those who had output of that one are told, and others get the second.
    for reader in (chunks, assigned.stream(after=cursor)):
        with pytest.raises(fabric.StreamInterrupted):
            async for _ in reader:
                pass
    assert read((await assigned.result()).text).tokens == 30
    assert [result.job_id for result in await attached.whole()] == attached.jobs
    with pytest.raises(fabric.JobNotFound):
        await detached.status()


@on(Sentinels)
async def test_submit_can_wait_for_replicas(rig, redis, caller, client):
    rig.worker(rig.engine())
    options = {"requires": ["gpu"], "replicas": 1}
    safe = await client.submit("hi", **options)
    assert replica_of(redis).client.keys(f"*:job:{safe.id}")
    with doomed_writes(redis) as heir:
        for call in (client.submit, client.generate):
            with pytest.raises(fabric.BusUnavailable, match="0 of 1 replicas"):
                await call("hi", **options)

        async def only_the_safe_one_is_queued():
            return [job.id for job in await caller.jobs(state="queued")] == [safe.id]

        await eventually(only_the_safe_one_is_queued)
    await eventually(lambda: redis.primary is heir)
    assert (await safe.status()).state == "queued"


@on(Sentinels)
async def test_a_frozen_primary_is_left_and_a_frozen_sentinel_passed_over(rig, redis, client):
    engine = rig.engine()
    rig.worker(engine)
    streams = await Streams.held(client, [engine], 8)
    old, heir = redis.primary, redis.replica
    await_replica(redis)
    old.freeze()
    engine.release(tokens=5)
    await streams.reach(10)
    await eventually(lambda: redis.primary is heir)
    redis.sentinels[1].freeze()
    old.thaw()
    engine.release()
    await streams.whole()
    async with fabric.AsyncClient(redis.url) as newcomer:
        await newcomer.generate("hi")
    redis.mend()


@on(Sentinels)
async def test_a_client_that_only_submits_leaves_a_primary_that_was_replaced_while_it_answers(
    rig, redis, client
):
    rig.worker(rig.engine())
    await client.submit("hi")
    heir = redis.replica
    redis.sentinels[0].client.sentinel_failover(redis.NAME)
    redis.await_primary(heir)
    await asyncio.sleep(1.5)  # for which their last answer is believed
    job = await client.submit("hi")
    assert heir.client.keys(f"*:job:{job.id}")


@on(Sentinels)
async def test_an_idle_worker_stays_subscribed(rig, redis):
    rig.worker(rig.engine())
    [before] = subscribers(redis)
    await asyncio.sleep(5)
    assert subscribers(redis) == [before]


def subscribers(redis):
    return [each["id"] for each in redis.client.client_list("pubsub") if "fabric-worker" in each["name"]]


@on(Cluster)
async def test_streams_are_whole_while_their_slot_moves(rig, redis, client):
    engine = rig.engine()
    rig.worker(engine)
    streams = await Streams.held(client, [engine], 30)
    source = redis.primary()
    target = await asyncio.to_thread(redis.move_slot, midway=lambda: engine.release(tokens=1))
    assert redis.primary() is target is not source
    engine.release()
    await streams.whole()
    assert read((await client.generate("hi", max_tokens=3)).text).tokens == 3
