"""Readers that come late, come together, come back, and vanish."""

import asyncio
import sys

import pytest

import fabric
from fabric.bus.schema import Delivery
from fabric.testing import read
from tests.support import eventually


async def chunks_of(stream):
    return [chunk async for chunk in stream]


async def test_early_late_and_simultaneous_readers_each_get_everything(rig, client):
    engine = rig.engine()
    rig.worker(engine)
    engine.inject("hold", after=5)
    job = await client.submit("hi", max_tokens=30, temperature=1)
    async with fabric.AsyncClient(rig.url) as other:
        readers = [
            asyncio.create_task(chunks_of(each.job(job.id).stream())) for each in (client, client, other)
        ]
        await eventually(lambda: engine.stats().held)
        async with job.stream() as leaver:
            await anext(leaver)
        engine.release()
        readings = [*await asyncio.gather(*readers), await chunks_of(other.job(job.id).stream())]
    assert read("".join(chunk.text for chunk in readings[0])).tokens == 30
    assert all([chunk.raw for chunk in each] == [chunk.raw for chunk in readings[0]] for each in readings)


async def test_output_that_overtakes_a_returning_readers_first_read_comes_with_its_head(rig, caller, client):
    rig.worker(rig.engine())
    job = await client.submit("hi", max_tokens=3)
    await job.result()
    with await caller.follow(job.id) as feed:
        whole = await feed.read()
    with await caller.follow(job.id, whole.cursor(1)) as feed:
        feed.deliver(Delivery(job.id, whole.attempt, 1, whole.data[1:], None, None))
        assert (await feed.read()).data == whole.data[1:]
        assert feed.head.status == 200


async def test_the_job_of_a_killed_caller_is_cancelled_after_the_grace(rig, caller, client):
    engine = rig.engine()
    rig.worker(engine)
    engine.inject("hold", after=2)
    await caller.configure(caller_grace=3)
    program = f"import fabric; fabric.Client({rig.url!r}).generate('hi', keep=600)"
    process = rig.process(sys.executable, "-c", program)
    process.until(lambda: engine.stats().held)
    [status] = await caller.jobs(state="running")
    process.kill()
    await eventually(lambda: engine.stats().aborted)
    with pytest.raises(fabric.JobCancelled, match="nobody was reading"):
        await client.job(status.id).result()
