"""Engines that fail jobs, and jobs that kill engines."""

import asyncio
import itertools
import json

import pytest

import fabric
from fabric.local.server import listening
from fabric.testing import read
from tests.faults.streams import Streams, writers
from tests.support import eventually
from tests.support.waiting import PATIENCE


async def test_a_killed_engines_streams_go_on_elsewhere(rig, client):
    a, b = rig.engine(name="a"), rig.engine(name="b")
    rig.worker(a)
    streams = await Streams.held(client, [a], 8)
    rig.worker(b)
    a.kill()
    assert writers(await streams.whole()) == {("a", "b")}


async def test_a_request_that_crashes_every_engine_fails_alone(rig, client):
    engines = [rig.engine(name=name, pace=0.02) for name in "ab"]
    sites = [(engine, rig.worker(engine, "--health-interval", 0.1)) for engine in engines]
    for engine in engines:
        engine.inject("crash", after=3, when="poison", times=None)

    async def restart_the_dead():
        for engine, worker in itertools.cycle(sites):
            await asyncio.sleep(0.05)
            if not listening("127.0.0.1", engine.settings.port):
                worker.freeze()  # or the request could slip in before the engine minds it
                engine.start()
                engine.inject("crash", after=3, when="poison", times=None)
                worker.thaw()

    restarting = asyncio.create_task(restart_the_dead())
    streams = Streams(client, 12, length=100)
    await streams.reach(1)
    with pytest.raises(fabric.EngineError, match="3 attempt"):
        await client.generate("poison")
    results = await streams.whole()
    restarting.cancel()
    assert max(result.attempts for result in results) > 1


async def test_attempts_that_fail_at_once_back_off(rig, client):
    engine = rig.engine()
    rig.worker(engine)
    engine.inject("status", status=503, times=None)
    job = await client.submit("hi", max_attempts=5)
    with pytest.raises(fabric.EngineError) as caught:
        await job.result()
    assert (caught.value.status, engine.stats().requests) == (503, 5)
    status = await job.status()
    starts = [*(setback.began for setback in status.setbacks[1:]), status.began]
    waits = [round(start - setback.ended, 3) for start, setback in zip(starts, status.setbacks, strict=True)]
    assert all(wait >= least for wait, least in zip(waits, [0.25, 0.5, 1, 2], strict=True)), waits


async def test_a_broken_engine_does_not_eat_the_queue(rig, client):
    broken, sound = rig.engine(name="broken"), rig.engine(name="sound")
    broken.inject("status", status=500, times=None)
    sound.inject("hold", times=2)
    rig.worker(broken, "--name", "broken", "--capacity", 4, "--healthy-after", 3600)
    rig.worker(sound, "--name", "sound", "--capacity", 2)
    jobs = [await client.submit("hi", max_tokens=3) for _ in range(60)]
    await eventually(lambda: any(worker.state == "unhealthy" for worker in rig.fleet().workers))
    sound.release()
    results = await asyncio.gather(*(job.result() for job in jobs))
    assert {(result.worker, read(result.text).tokens) for result in results} == {("sound", 3)}
    assert broken.stats().requests < 30


async def test_an_absurd_token_count_harms_no_reader(rig, client):
    engine = rig.engine()
    rig.worker(engine)
    choice = {"index": 0, "message": {"role": "assistant", "content": "ok"}, "finish_reason": "stop"}
    for count in (-1, 2**53 + 1, 2**63, 2**64 - 1, 10**30):
        reply = {"choices": [choice], "usage": {"prompt_tokens": count, "completion_tokens": count}}
        engine.reply(json.dumps(reply).encode(), content_type="application/json")
        assert (await asyncio.wait_for(client.generate("hi"), PATIENCE)).text == "ok"
