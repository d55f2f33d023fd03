"""Listing and moving jobs, and the overview's rates, with workers played by hand."""

import asyncio
import random

import pytest

from fabric.core.admin import Admin
from fabric.core.overview import Sampler
from fabric.errors import InvalidRequest


async def test_a_list_is_the_latest_that_match_however_the_lanes_are_filled(stage):
    await stage.worker(capacity=5, models=("m", "n:latest"))
    choose, jobs = random.Random(1).choice, []
    for _ in range(450):
        job = await stage.submit(tenant=choose(["a"] * 30 + ["b", "c:0:d"]), model=choose(["m", "n:latest"]))
        jobs.append(await stage.session.status(job))
        await asyncio.sleep(0.002)  # jobs of the same millisecond have no order
    for wanted in ({}, {"tenant": "a"}, {"tenant": "c:0:d"}, {"model": "n"}, {"state": "running"}):
        for limit in (1, 7, 1000):
            expected = [
                job.id
                for job in reversed(jobs)
                if all(getattr(job, name).removesuffix(":latest") == value for name, value in wanted.items())
            ]
            found = await stage.session.jobs(limit=limit, **wanted)
            assert [job.id for job in found] == expected[:limit] != []


async def test_a_repeated_search_adds_what_has_ended_since_and_reads_no_more(stage):
    async def end(tenant):
        return (await stage.session.cancel(await stage.submit(tenant=tenant, keep=0))).id

    async def search():
        return {job.id for job in await stage.session.jobs(tenant="a", kept=False)}

    first, _ = await end("a"), await end("b")
    assert await search() == {first}
    await stage.shard.pool.call("HDEL", stage.shard.key("history"), first)
    second = await end("a")
    assert await search() == await search() == {first, second}


async def test_a_job_is_moved_only_to_where_it_can_go_on(stage):
    first = await stage.worker("first")
    job, waiting = await stage.submit(), await stage.submit()
    await first.write(job)

    async def refusal(job):
        with pytest.raises(InvalidRequest) as error:
            await stage.session.move(job)
        return str(error.value)

    assert "not running" in await refusal(waiting)
    await stage.session.cancel(waiting)
    assert "no other worker" in await refusal(job)
    await stage.worker("unable", continues="no")
    assert "was not moved" in await refusal(job)
    await stage.worker("able")
    moved = await stage.session.move(job)
    assert (moved.worker, moved.attempts, await first.jobs()) == ("able", 0, {})


async def test_the_overview_counts_each_ended_job_once_and_any_gateway_agrees(stage, monkeypatch):
    worker, clock = await stage.worker(), stage.shard.time
    watching = Sampler(stage.session)
    for _ in range(3):
        await worker.write(job := await stage.submit(), first_output=1)
        await worker.end(job, input_tokens=10, output_tokens=20)
        await watching.overview()

    async def later():
        return await clock() + 10

    monkeypatch.setattr(stage.shard, "time", later)  # the current five seconds are not shown yet
    for sampler in (watching, Sampler(stage.session)):
        samples = (await sampler.overview()).samples
        totals = [5 * sum(getattr(s, name) for s in samples) for name in ("requests", "output_tokens")]
        assert totals == pytest.approx([3, 60]) and any(sample.ttft_p95 for sample in samples)


async def test_with_no_history_the_rates_are_unknown_and_what_waits_is_not(stage):
    await stage.session.configure(history=0)
    await stage.submit(requires=("eu",))
    overview = await Admin(stage.session).overview()
    assert {sample.requests for sample in overview.samples} == {None}
    assert [(queue.queued, queue.waiting_for) for queue in overview.queues] == [(1, "a worker that fits")]
