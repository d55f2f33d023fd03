"""Engines that are up and do not serve, and engines that only seem not to."""

import asyncio
import json
import time

import pytest

import fabric
from fabric.testing import read
from tests.support import eventually

QUICK = ("--health-interval", 0.1)


async def outages(client):
    return {w.name: outage.reason for w in await client.workers() for outage in w.out_of_service.values()}


@pytest.mark.parametrize("status", [401, 404, 500])
async def test_an_engine_that_fails_every_request_is_ejected_and_returns_when_mended(rig, client, status):
    sick, began = rig.engine(name="sick"), time.time()
    sick.inject("status", status=status, times=None)
    rig.worker(sick, "--name", "sick")
    rig.worker(rig.engine(name="sound"), "--name", "sound")

    async def writers():
        return {result.worker for result in await asyncio.gather(*(client.generate("hi") for _ in range(8)))}

    for _ in range(4):
        assert await writers() == {"sound"}
    [shown] = [w for w in json.loads(rig.cli("status", "--json").stdout)["workers"] if w["out_of_service"]]
    outage = shown["out_of_service"]["m"]
    assert (shown["name"], shown["state"]) == ("sick", "unhealthy")
    assert began < outage["since"] < time.time()
    assert f"answered {status}" in outage["reason"]
    assert outage["reason"] in rig.cli("status").stdout

    async def is_back():
        return "sick" in await writers()

    sick.clear()
    await eventually(is_back)
    assert await outages(client) == {}


async def test_bad_input_that_gets_a_500_leaves_the_engine_in_service(rig, client):
    engine = rig.engine(kind="llama.cpp")
    engine.inject("status", when="torn", times=None)
    worker = rig.worker(engine)
    bad = await asyncio.gather(*(client.generate("torn") for _ in range(24)), return_exceptions=True)
    assert {error.status for error in bad} == {500}
    assert await outages(client) == {}
    assert (await client.generate("hi")).attempts == 1
    assert "out of service" not in worker.log


async def test_retry_after_is_waited_out_or_passed_on(rig, client):
    engine = rig.engine()
    rig.worker(engine)
    engine.inject("status", status=429, retry_after=1)
    job = await client.submit("hi")
    assert (await job.result()).attempts == 2
    status = await job.status()
    assert status.began - status.setbacks[0].ended >= 0.99

    engine.inject("status", status=429, retry_after=600)
    with pytest.raises(fabric.EngineError) as caught:
        await client.generate("hi")
    assert (caught.value.status, caught.value.retry_after, engine.stats().requests) == (429, 600, 3)


@pytest.mark.parametrize(
    ("sickness", "why"), [({"healthy": False}, "health"), ({"sleeping": True}, "asleep")]
)
async def test_a_silent_unary_job_moves_once_its_engine_is_out_of_service(rig, client, sickness, why):
    sick = rig.engine(name="sick")
    sick.inject("hold")
    rig.worker(sick, "--name", "sick", *QUICK)
    answer = asyncio.ensure_future(client.generate("hi"))
    await eventually(lambda: sick.stats().held)
    rig.worker(rig.engine(name="sound"), "--name", "sound")
    sick.configure(**sickness)
    assert (await answer).worker == "sound"
    assert why in (await outages(client))["sick"]


async def test_progress_events_pass_and_keep_a_long_prefill_alive_and_a_retry_is_clean(rig, client):
    engine = rig.engine(kind="llama.cpp", prefill=0.015, progress=0.05)
    rig.worker(engine, "--first-token-timeout", 1)
    engine.inject("hold")
    async with client.stream("word " * 80, max_tokens=8) as chunks:
        while "prompt_progress" not in (await anext(chunks)).raw:
            pass
        assert engine.stats().tokens == 0
        await eventually(lambda: engine.stats().held)
        assert engine.stats().requests == 1
        engine.configure(prefill=0)
        result = await chunks.result()
    assert (read(result.text).tokens, result.attempts) == (8, 2)


async def test_a_new_worker_is_tried_and_the_faster_gets_most_of_one_callers_jobs(rig, client):
    rig.worker(rig.engine(pace=0.02), "--name", "slow")
    await client.generate("hi")
    rig.worker(rig.engine(pace=0.001), "--name", "fast")
    writers = [(await client.generate(f"question {n}")).worker for n in range(10)]
    assert writers.count("fast") >= 8


async def test_a_host_that_holds_one_model_loads_each_once_for_jobs_that_alternate(rig, client):
    engine = rig.engine(kind="ollama", models=["a", "b"], load_time=0.01)
    rig.worker(engine)
    assert engine.stats().loads == 0
    engine.inject("hold")
    jobs = [await client.submit("hi", model=model, max_tokens=2) for model in "ab" * 6]
    await eventually(lambda: engine.stats().held)
    engine.release()
    await asyncio.gather(*(job.result() for job in jobs))
    assert engine.stats().loads == 2
