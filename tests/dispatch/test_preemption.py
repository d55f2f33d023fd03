"""Who yields, and who never does."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import fabric
from fabric.bus import consumer
from fabric.bus.schema.messages import REFUSED
from fabric.testing import read
from tests.support import until

BATCH = {"priority": -10, "preemptible": True}


async def submit_later(stage, **options):
    """Waits for Redis's next millisecond, since jobs that begin in the same one yield in any order."""

    async def now():
        seconds, micros = await stage.shard.pool.call("TIME")
        return int(seconds) * 1000 + int(micros) // 1000

    before = await now()
    while await now() == before:
        pass
    return await stage.submit(**options)


async def test_the_job_with_least_to_lose_yields_and_later_goes_first(stage):
    a, b = await stage.worker("a", capacity=2, pace=0.001), await stage.worker("b", pace=1)
    old, middle, young, waiting = [await submit_later(stage, **BATCH) for _ in range(4)]
    attempt = (await b.jobs())[young]
    await b.write(young)

    urgent = await stage.submit()
    assert [await stage.where(job) for job in (old, middle, young, urgent)] == ["a", "a", "queued", "b"]
    assert await b.flush(young, attempt, 4, b"late") == REFUSED
    await a.end(old)
    assert [await stage.where(job) for job in (young, waiting)] == ["a", "queued"]
    _, assignment = await a.start(young)
    assert assignment.info.base == 4
    assert (await stage.session.status(young)).attempts == 1


async def test_the_lowest_priority_yields_first(stage):
    await stage.worker(capacity=2)
    lowest = await stage.submit(priority=-2, preemptible=True)
    await stage.submit(priority=-1, preemptible=True)
    await stage.submit()
    assert await stage.where(lowest) == "queued"


@pytest.mark.parametrize(
    "running", [{"priority": -10}, {"preemptible": True}, {"priority": 1, "preemptible": True}]
)
async def test_only_a_preemptible_job_of_lower_priority_yields(stage, running):
    await stage.worker()
    await stage.submit(**running)
    assert await stage.where(await stage.submit()) == "queued"


async def test_nobody_yields_while_a_slot_is_free_or_for_a_job_that_does_not_fit(stage):
    await stage.worker("a")
    batch = await stage.submit(**BATCH)
    await stage.submit(requires=("gpu",))
    await stage.worker("b")
    assert [await stage.where(await stage.submit()), await stage.where(batch)] == ["b", "a"]


@pytest.mark.parametrize(
    ("resume", "continues"),
    [("never", "yes"), ("replay", "yes"), ("finished", "yes"), ("continue", "no"), ("either", "unknown")],
)
async def test_a_job_that_might_be_interrupted_never_yields(stage, resume, continues):
    worker = await stage.worker(capacity=2, continues=continues)
    safe, fragile = await stage.submit(**BATCH), await stage.submit(**BATCH)
    await worker.write(fragile, resume=resume)
    first, second = await stage.submit(), await stage.submit()
    assert [await stage.where(job) for job in (safe, fragile, first, second)] == [
        "queued",
        "w",
        "w",
        "queued",
    ]


async def test_a_job_yields_only_a_few_times(stage):
    worker = await stage.worker()
    await stage.submit(**BATCH)
    for _ in range(3):
        await worker.end(await stage.submit())
    assert await stage.where(await stage.submit()) == "queued"


async def test_a_retry_that_backs_off_keeps_no_other_job_from_preempting(stage):
    worker = await stage.worker()
    retry = await stage.submit()
    await worker.end(retry, "failed")
    await stage.rewrite(retry, retry_at=10**13)
    await worker.jobs()
    batch = await stage.submit(**BATCH)
    assert await stage.where(batch) == "w"
    urgent = await stage.submit()
    assert [await stage.where(job) for job in (retry, batch, urgent)] == ["queued", "queued", "w"]


async def test_a_free_slot_that_a_job_cannot_use_does_not_keep_it_from_preempting(stage):
    first, job = await stage.worker("first"), await stage.submit()
    await stage.worker("able")
    await stage.submit(**BATCH)
    await stage.worker("unable", continues="no")
    await first.write(job)
    await consumer.depart(stage.shard, first.id)
    assert await stage.where(job) == "able"


async def test_nobody_yields_to_a_job_that_only_waits_for_its_cache(stage):
    await stage.session.configure(warm_wait=60)
    warm = await stage.worker("warm")
    await warm.end(await stage.submit(session="s"))
    batch = await stage.submit(**BATCH)
    await stage.worker("cold")
    assert [await stage.where(job) for job in (await stage.submit(session="s"), batch)] == ["queued", "warm"]


@pytest.mark.parametrize("streamed", [True, False])
def test_a_preempted_answer_arrives_whole(rig, streamed):
    engine = rig.engine()
    rig.worker(engine, "--capacity", 1)
    engine.inject("hold", after=5, when="report")
    with fabric.Client(rig.url) as client:
        body = {"max_tokens": 20, "max_attempts": 1, **BATCH}
        with ThreadPoolExecutor() as thread:
            if streamed:
                job = client.submit("report", **body)
                next(iter(job.stream()))  # with nothing delivered, it would start again
                report = thread.submit(job.result)
            else:
                report = thread.submit(client.generate, "report", **body)
            until(lambda: engine.stats().held)
            assert read(client.generate("quick", max_tokens=3).text).tokens == 3
            result = report.result()
    assert (read(result.text).tokens, result.usage.output_tokens, result.attempts) == (20, 20, 1)
    assert engine.requests()[-1].json.get("continue_final_message", False) == streamed
    assert engine.stats().aborted == 1
