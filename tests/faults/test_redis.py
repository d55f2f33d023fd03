"""One Redis that restarts, freezes, forgets, fills up, and loses connections and replies."""

import asyncio

import pytest

import fabric
from fabric.bus.scripts import Script
from fabric.testing import read
from tests.faults.redis_faults import drop_connections
from tests.faults.streams import QUICK, Streams
from tests.support import eventually
from tests.support.servers import AOF, RedisServer


@pytest.fixture
def redis(rig):
    return rig.use(RedisServer, *AOF)


def restart(redis):
    redis.kill()
    redis.start()


def restart_empty(redis):
    redis.kill()
    for file in (redis.folder / "appendonlydir").iterdir():
        file.unlink()
    redis.start()


def flush_all(redis):
    redis.client.flushall()


def flush_scripts(redis):
    redis.client.script_flush()


async def test_running_streams_do_not_notice(rig, redis, client):
    engine = rig.engine()
    rig.worker(engine)
    streams = await Streams.held(client, [engine], 40)
    for number, fault in enumerate([drop_connections, flush_scripts, restart], 1):
        engine.release(tokens=2)
        fault(redis)
        engine.release(tokens=2)
        await streams.reach(5 + 4 * number)
    engine.release()
    await streams.whole()
    assert read((await client.generate("hi", max_tokens=3)).text).tokens == 3


async def test_answers_that_end_while_redis_is_down_arrive_when_it_is_back(rig, redis, client):
    engine = rig.engine()
    worker = rig.worker(engine)
    streams = await Streams.held(client, [engine], 8)
    queued = await client.submit("hi", requires=["gpu"])
    redis.kill()
    engine.release()
    await eventually(lambda: engine.stats().finished == 8 and "keeps trying" in worker.log)
    with pytest.raises(fabric.BusUnavailable):
        await client.generate("hi")
    redis.start()
    assert {result.attempts for result in await streams.whole()} == {1}
    assert (await queued.status()).state == "queued"


@pytest.mark.parametrize(("stop", "resume"), [("freeze", "thaw"), ("kill", "start")])
async def test_after_an_outage_the_first_worker_back_takes_nobodys_jobs(rig, redis, client, stop, resume):
    a, b = rig.engine(name="a"), rig.engine(name="b")
    late = rig.worker(a, "--heartbeat-ttl", 3600)
    streams = await Streams.held(client, [a], 4)
    rig.worker(b, "--heartbeat-ttl", 3600)
    late.freeze()
    # As if the outage had lasted that hour: the heartbeat's lifetime is also the time given to come back.
    await eventually(lambda: redis.client.hget("fabric:1:{0}:shard", "beaten"))
    redis.client.pexpire(f"fabric:1:{{0}}:alive:{late.id}", 1900)
    getattr(redis, stop)()
    await asyncio.sleep(2)
    getattr(redis, resume)()
    assert (await client.generate("hi")).worker != late.name
    await asyncio.sleep(1)  # for sweeps, and for longer than a worker may go unsubscribed
    late.thaw()
    a.release()
    assert {(result.worker, result.attempts) for result in await streams.whole()} == {(late.name, 1)}


@pytest.mark.parametrize("forget", [flush_all, restart_empty])
async def test_everything_rejoins_a_redis_that_has_forgotten_it(rig, redis, client, forget):
    engine = rig.engine()
    worker = rig.worker(engine, "--capacity", 2)
    begun = await Streams.held(client, [engine], 2)
    waiting = Streams(client, 3)
    detached = await client.submit("hi")
    await eventually(lambda: all(waiting.jobs))
    worker.freeze()
    forget(redis)
    assert not await client.workers()
    late = asyncio.create_task(client.generate("before any worker is back", max_tokens=3))
    for error in await begun.endings():
        assert isinstance(error, fabric.StreamInterrupted)
        assert read(error.text).tokens == 5
    worker.thaw()
    assert [result.job_id for result in await waiting.whole()] == waiting.jobs
    assert read((await late).text).tokens == 3
    await eventually(lambda: engine.stats().aborted == 2)
    with pytest.raises(fabric.JobNotFound):
        await detached.result()


async def test_a_model_stays_known_to_an_idle_client_until_its_worker_rejoins(
    rig, redis, caller, monkeypatch
):
    worker = rig.worker(rig.engine())
    assert await caller.models() == ["m"]
    worker.kill()
    monkeypatch.setattr("fabric.core.routing._REMEMBERED", 0.1)
    await asyncio.sleep(0.2)
    flush_all(redis)
    assert await caller.models() == ["m"]
    await asyncio.sleep(0.2)
    assert await caller.models() == []


async def test_a_job_that_is_submitted_again_keeps_its_deadline(rig, redis, client):
    rig.worker(rig.engine())
    async with client.stream("hi", requires=["gpu"], timeout=1000) as chunks:
        await asyncio.sleep(1)
        flush_all(redis)
        await eventually(lambda: redis.client.exists(f"fabric:1:{{0}}:job:{chunks.job_id}"))
        assert b'"timeout":1000000' not in redis.client.hget(f"fabric:1:{{0}}:job:{chunks.job_id}", "spec")


@pytest.mark.parametrize("stop", ["freeze", "kill"])
async def test_a_job_times_out_with_no_redis_to_say_so(rig, redis, client, stop):
    rig.worker(rig.engine())
    async with client.stream("hi", requires=["gpu"], timeout=3) as chunks:
        getattr(redis, stop)()
        with pytest.raises(fabric.JobTimeout):
            await chunks.result()
    redis.mend()


async def test_at_maxmemory_new_jobs_are_refused_and_the_others_finish(rig, redis, client):
    engine = rig.engine()
    rig.worker(engine, *QUICK, "--capacity", 4)
    streams = await Streams.held(client, [engine], 4)
    queued, unwanted = await client.submit("hi", max_tokens=3), await client.submit("hi")
    redis.client.config_set("maxmemory", 1)
    flush_scripts(redis)
    for call in (client.generate, client.submit):
        with pytest.raises(fabric.QueueFull, match="out of memory"):
            await call("hi")
    assert (await unwanted.cancel()).state == "cancelled"
    engine.release()
    await streams.whole()
    assert read((await queued.result()).text).tokens == 3
    redis.client.config_set("maxmemory", 0)
    await client.generate("hi")


async def test_a_lost_reply_makes_no_second_job_chunk_or_count(rig, redis):
    engine, near, far = rig.engine(), rig.proxy(), rig.proxy()
    rig.worker(engine, "--redis", far.url)
    losses = [(near, Script("submit").sha), (far, Script("start").sha), (far, b"data: "), (far, b'"done"')]
    async with fabric.AsyncClient(near.url) as client:
        for number, (proxy, request) in enumerate(losses, 1):
            swallowed = proxy.swallow_reply(request)
            [result] = await Streams(client, 1, max_attempts=1).whole()
            await eventually(swallowed.is_set)
            [worker] = await client.workers()
            assert (result.attempts, worker.succeeded, engine.stats().requests) == (1, number, number)


async def test_a_job_that_ends_before_its_submit_is_repeated_runs_once(rig, redis):
    engine, proxy = rig.engine(), rig.proxy()
    rig.worker(engine)
    async with fabric.AsyncClient(proxy.url) as client:
        await client.generate("so that the inbox is listening")
        swallowed = proxy.swallow_reply(Script("submit").sha, hang_up=False)
        await client.generate("hi")
        assert swallowed.is_set()
        assert [worker.requests for worker in await client.workers()] == [2]


async def test_a_worker_that_is_cut_off_loses_its_jobs_and_joins_again(rig, redis, client):
    a, b, proxy = rig.engine(name="a"), rig.engine(name="b"), rig.proxy()
    rig.worker(a, *QUICK, "--redis", proxy.url)
    streams = await Streams.held(client, [a], 4)
    rig.worker(b)
    proxy.blackhole()
    a.release()
    assert {read(result.text).engines for result in await streams.whole()} == {("a", "b")}
    proxy.mend()
    await eventually(lambda: len(rig.fleet().workers) == 2)


async def test_a_reader_that_is_cut_off_misses_nothing(rig, redis):
    engine, proxy = rig.engine(), rig.proxy()
    rig.worker(engine)
    async with fabric.AsyncClient(proxy.url) as client:
        streams = await Streams.held(client, [engine], 4)
        proxy.cut(refuse=True)
        engine.release()
        await eventually(lambda: rig.fleet().workers[0].succeeded == 4)
        proxy.mend()
        await streams.whole()
