"""The scripts' side of fallback, with workers that the test plays by hand."""

import pytest

from fabric.bus import consumer
from fabric.core.operator import Operator
from fabric.errors import QueueFull
from fabric.jobs import JobOptions, Quota, Request
from fabric.protocol.routes import CHAT
from tests.support import eventually


@pytest.fixture
async def workers(stage):
    """One for each model of the name `chat`, which is `a` and falls back to `b`."""
    workers = {name: await stage.worker(name, models=(name,)) for name in "ab"}
    entry = {"to": {"a": 1}, "fallback": ["b"], "overflow_after": 3600}
    await Operator(stage.session, "test").set("models", "chat", entry)
    await stage.session.models()
    return workers


async def submit(stage, quota=None, **options):
    return await stage.session.submit(Request(CHAT, b"{}", "chat", True), JobOptions(**options), quota=quota)


async def settled(stage, job):
    async def where():
        return (place := await stage.where(job)) != "queued" and place

    return await eventually(where)


async def test_a_job_that_crashes_each_model_in_turn_still_runs_out_of_attempts(stage, workers):
    job, crashes = await submit(stage, max_attempts=2), []
    while (name := await settled(stage, job)) in workers and len(crashes) < 10:
        crashes.append(name)
        workers[name].heartbeat.state = "unhealthy"
        await workers[name].write(job, b"", kind="crashed")
        await settled(stage, job)
        await consumer.depart(stage.shard, workers[name].id)
        workers[name] = await stage.worker(name, models=(name,))
    status = await stage.session.status(job)
    assert (status.state, crashes) == ("failed", list("abab"))
    assert [attempt.model for attempt in status.setbacks] == list("aba")


@pytest.mark.parametrize(("kind", "then"), [("failed", "failed"), ("denied", "b")])
async def test_a_job_with_one_attempt_falls_back_only_if_its_engine_did_not_run_it(
    stage, workers, kind, then
):
    job = await submit(stage, max_attempts=1)
    await workers["a"].end(job, kind)
    assert await stage.where(job) == then


async def test_a_priority_too_large_for_json_in_lua_survives_a_move(stage, workers):
    await submit(stage)
    job = await submit(stage, priority=2**53 - 1)
    await consumer.depart(stage.shard, workers["a"].id)
    assert await settled(stage, job) == "b"
    assert (await stage.session.status(job)).priority == 2**53 - 1


async def test_a_refused_job_leaves_no_pool_behind(stage, workers):
    await submit(stage, Quota("key", jobs=1))
    for number in range(20):
        with pytest.raises(QueueFull):
            await submit(stage, Quota("key", jobs=1), requires=(f"made-up-{number}",))
    assert await stage.shard.pool.call("HLEN", stage.shard.key("pools")) == 1


async def test_jobs_that_no_worker_fits_delay_no_other_jobs_fallback(stage, workers):
    for number in range(500):
        await submit(stage, requires=(f"made-up-{number}",), tenant="greedy")
    await submit(stage)
    waiting = await submit(stage, priority=1)
    await consumer.depart(stage.shard, workers["a"].id)
    await stage.shard.pool.call("HDEL", stage.shard.key("shard"), "swept", "grace", "beaten")
    assert await stage.where(waiting) == "b"  # after the one sweep that this look makes
