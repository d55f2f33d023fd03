"""The order of jobs on a host that swaps models in and out."""

import pytest


@pytest.fixture
async def host(stage):
    return await stage.worker(models=("a:latest", "b:latest"), loaded=())


async def test_alternating_jobs_run_in_groups(stage, host):
    jobs = [await stage.submit(model=model) for model in "abababab"]
    assert await host.work_through() == jobs[::2] + jobs[1::2]


async def test_a_busy_model_keeps_the_host_for_a_minute_at_most(stage, host):
    first, other, _ = [await stage.submit(model=model) for model in "aba"]
    await stage.age(host, 60)
    await host.end(first)
    assert list(await host.jobs()) == [other]


async def test_a_higher_priority_does_not_wait_for_the_group(stage, host):
    first, _ = [await stage.submit(model="a") for _ in range(2)]
    urgent = await stage.submit(model="b", priority=5)
    await host.end(first)
    assert list(await host.jobs()) == [urgent]


async def test_a_model_that_fails_holds_up_no_other(stage, host):
    first, other, _ = [await stage.submit(model=model) for model in "aba"]
    await host.end(first, "failed")
    assert list(await host.jobs()) == [other]


async def test_models_that_are_in_memory_together_keep_their_order(stage):
    host = await stage.worker(models=("a", "b"), loaded=("a", "b"))
    jobs = [await stage.submit(model=model) for model in "abab"]
    assert await host.work_through() == jobs
