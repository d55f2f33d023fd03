"""When a model of an engine is ejected, and how it returns."""

import pytest

import fabric


@pytest.fixture
async def pair(stage):
    """Two workers. Placement prefers the first, which the tests make fail."""
    models = {"models": ("m", "other")}
    return (
        await stage.worker("sick", capacity=64, pace=0.001, **models),
        await stage.worker("sound", capacity=2, pace=1, **models),
    )


async def outages(stage):
    workers = (await stage.session.fleet()).workers
    return {(w.name, model): outage.reason for w in workers for model, outage in w.out_of_service.items()}


async def attempts(stage, job):
    return (await stage.session.status(job)).attempts


async def eject(stage, sick, sound):
    for _ in range(3):
        assert await outages(stage) == {}
        await sick.end(job := await stage.submit(), "failed")
        await sound.end(job)


async def test_failing_what_another_engine_serves_ejects_that_model_only(stage, pair):
    await eject(stage, *pair)
    assert await outages(stage) == {("sick", "m"): "it failed jobs that another engine then served. failed"}
    assert [await stage.where(await stage.submit(model=model)) for model in ("m", "other")] == [
        "sound",
        "sick",
    ]
    assert {model.name: model.workers for model in (await stage.session.fleet()).models} == {
        "m": 1,
        "other": 2,
    }


async def test_an_engine_that_serves_other_jobs_is_not_ejected(stage, pair):
    sick, sound = pair
    for _ in range(12):
        await sick.end(job := await stage.submit(), "failed")
        await sound.end(job)
        await sick.end(await stage.submit())
    assert await outages(stage) == {}


async def test_input_that_every_engine_fails_ejects_none(stage, pair):
    for _ in range(12):
        job = await stage.submit(max_attempts=2)
        for worker in pair:
            await worker.end(job, "failed")
        assert await stage.where(job) == "failed"
    assert await outages(stage) == {}


async def test_a_queue_waits_for_a_busy_engine_and_is_not_spent_on_one_that_fails_fast(stage, pair):
    sick, sound = pair
    jobs = [await stage.submit() for _ in range(30)]
    for job in jobs:
        await sick.end(job, "failed")
    assert "failed 10 jobs in a row" in (await outages(stage))["sick", "m"]
    await stage.age(sick, -3600)  # so that no trial falls due, however slow the test is
    jobs.append(await stage.submit())
    assert await sick.jobs() == {}
    assert sorted(await sound.work_through()) == sorted(jobs)


async def test_one_trial_job_at_a_time_costs_no_attempt_and_brings_it_back(stage, pair):
    sick, sound = pair
    await eject(stage, *pair)
    await stage.age(sick, 1)
    once, trial, after = [await stage.submit(max_attempts=limit) for limit in (1, 2, 2)]
    assert [await stage.where(job) for job in (once, trial, after)] == ["sound", "sick", "sound"]
    await sick.end(trial, "failed")
    assert (await stage.where(trial), await attempts(stage, trial)) == ("queued", 0)
    await sound.work_through()

    await stage.age(sick, 30)
    await sick.end(await stage.submit())
    assert await outages(stage) == {}


async def test_a_trial_job_that_streams_brings_it_back_before_its_end(stage, pair):
    sick, _ = pair
    await eject(stage, *pair)
    await stage.age(sick, 1)
    await sick.write(await stage.submit())
    await sick.jobs()
    assert await outages(stage) == {}


async def test_a_denial_ejects_at_once_and_the_last_engine_gives_its_error(stage, pair):
    sick, sound = pair
    await sick.end(job := await stage.submit(max_attempts=1), "denied")
    assert (await stage.where(job), list(await outages(stage))) == ("sound", [("sick", "m")])
    await sound.end(job, "denied")
    assert await stage.where(job) == "failed"
    await sick.end(await stage.submit())  # with every engine ejected, each takes jobs again
    assert list(await outages(stage)) == [("sound", "m")]


async def test_a_404_is_tried_on_at_most_eight_engines_with_no_backoff(stage):
    workers = {str(n): await stage.worker(str(n)) for n in range(10)}
    job = await stage.submit()
    for _ in range(8):
        await workers.pop(await stage.where(job)).end(job, "not_found")
    assert (await stage.where(job), await outages(stage)) == ("failed", {})


async def test_a_crash_costs_an_attempt_even_on_an_ejected_engine(stage, pair):
    sick, _ = pair
    poison = await stage.submit()
    await eject(stage, *pair)
    await sick.end(poison, "crashed")
    assert (await stage.where(poison), await attempts(stage, poison)) == ("sound", 1)


async def test_a_partial_answer_does_not_wait_for_an_abler_engine_that_is_ejected(stage):
    able = await stage.worker("able", pace=0.001)
    first = await stage.worker("first", pace=0.01)
    await able.end(job := await stage.submit(), "denied")
    await stage.worker("unprobed", continues="unknown", pace=1)
    await first.write(job, kind="failed")
    assert await stage.where(job) == "unprobed"


async def test_retry_after_pauses_the_model_and_a_long_one_is_passed_on(stage):
    worker = await stage.worker(capacity=4)
    await worker.end(job := await stage.submit(), "failed", retry_after=50)
    await stage.end_backoff(job)
    later = await stage.submit()
    assert await worker.jobs() == {}
    assert "pause of 50 s" in (await outages(stage))["w", "m"]
    await stage.age(worker, 50)
    assert (set(await worker.jobs()), await outages(stage)) == ({job, later}, {})
    await worker.end(later, "failed", retry_after=3600)
    assert (await stage.session.status(later)).code == fabric.EngineError.code
