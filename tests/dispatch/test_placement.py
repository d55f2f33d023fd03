"""Which worker gets a job."""

import collections
import json

from fabric.bus import consumer
from tests.support import eventually

LONG = "a long prompt " * 300


async def spread(stage, count, **options):
    return collections.Counter([await stage.where(await stage.submit(**options)) for _ in range(count)])


async def test_the_fastest_worker_is_filled_first(stage):
    await stage.worker("slow", capacity=4, pace=0.03)
    await stage.worker("fast", capacity=4, pace=0.01)
    assert await spread(stage, 4) == {"fast": 4}
    assert await spread(stage, 5) == {"slow": 4, "queued": 1}


async def test_equal_workers_share_the_load_though_only_one_is_measured(stage):
    await stage.worker("measured", capacity=100, pace=0.01)
    await stage.worker("new", capacity=100)
    assert await spread(stage, 10) == {"measured": 5, "new": 5}


async def test_least_loaded_goes_by_the_share_of_slots(stage):
    await stage.session.configure(policy="least-loaded")
    await stage.worker("small and fast", capacity=4, pace=0.001)
    await stage.worker("large", capacity=12, pace=0.1)
    assert await spread(stage, 8) == {"small and fast": 2, "large": 6}


async def test_round_robin_takes_each_in_turn_whatever_is_warm(stage):
    await stage.session.configure(policy="round-robin")
    for name, capacity in zip("abc", (3, 30, 300), strict=True):
        await stage.worker(name, capacity=capacity)
    order = [await stage.where(await stage.submit(session="s")) for _ in range(6)]
    assert sorted(order[:3]) == ["a", "b", "c"]
    assert order[3:] == order[:3]


async def test_a_worker_that_fits_is_found_behind_many_that_do_not(stage):
    for _ in range(20):
        await stage.worker("other", models=("other",), pace=0.001)
    await stage.worker("fits", pace=1)
    assert await spread(stage, 1) == {"fits": 1}


async def test_a_host_with_the_model_loaded_is_preferred_but_not_waited_for(stage):
    await stage.worker("cold", models=("m:latest", "n:latest"), loaded=("n:latest",), pace=0.001)
    await stage.worker("loaded", models=("m:latest",), loaded=("m:latest",), pace=1)
    assert [await stage.where(await stage.submit()) for _ in range(2)] == ["loaded", "cold"]


async def warm_up(stage, *first_turn, **options):
    """Runs a first turn on a slow worker, and then adds a fast one that placement would rather use."""
    warm = await stage.worker("warm", pace=1)
    await warm.end(await stage.submit(*first_turn, **options))
    await stage.worker("fast", capacity=8, pace=0.001)
    return warm


async def test_a_session_returns_to_its_worker_but_only_within_its_tenant(stage):
    warm = await warm_up(stage, session="s")
    await warm.end(await stage.submit(session="s"))
    assert await stage.where(await stage.submit(session="s", tenant="other")) == "fast"


async def test_a_conversation_waits_for_its_cache_while_others_pass(stage):
    await stage.session.configure(warm_wait=60)
    warm = await warm_up(stage, [LONG])
    second = await stage.submit([LONG, "reply", "more"])
    third = await stage.submit([LONG, "reply", "more", "reply", "and more"])
    assert [await stage.where(job) for job in (second, third, await stage.submit())] == [
        "warm",
        "queued",
        "fast",
    ]
    await warm.end(second)
    assert await stage.where(third) == "warm"


async def test_the_wait_for_a_cache_is_bounded(stage):
    await stage.session.configure(warm_wait=0.05)
    await warm_up(stage, session="s")
    await stage.submit(session="s")
    job = await stage.submit(session="s")

    async def placed():
        return job in await stage.workers[1].jobs()

    await eventually(placed)


async def test_nobody_waits_for_a_warm_worker_that_is_out_of_service(stage):
    await stage.session.configure(warm_wait=60)
    await warm_up(stage, session="s")
    await stage.session.drain("warm")
    assert await stage.where(await stage.submit(session="s")) == "fast"


async def test_a_shared_system_prompt_pins_nobody(stage):
    await stage.session.configure(warm_wait=60)
    for name in "abcd":
        await stage.worker(name, capacity=100)
    places = collections.Counter(
        [await stage.where(await stage.submit([LONG, f"question {i}"])) for i in range(40)]
    )
    assert places.keys() == set("abcd")
    assert max(places.values()) <= 13


async def test_a_shared_prefix_is_used_where_that_costs_nothing(stage):
    await warm_up(stage, [LONG, "one question"])
    assert await stage.where(await stage.submit([LONG, "another"])) == "warm"


async def test_a_retry_avoids_the_worker_that_failed_it(stage):
    failing, busy = await stage.worker("failing", pace=0.001), await stage.worker("busy", pace=1)
    job, other = await stage.submit(), await stage.submit()
    await failing.end(job, "failed")
    assert await stage.where(await stage.submit()) == "failing"
    await busy.end(other)
    assert await stage.where(job) == "busy"


async def test_half_an_answer_waits_for_a_worker_that_can_continue_it(stage):
    first = await stage.worker("first")
    job = await stage.submit()
    able = await stage.worker("able")
    other = await stage.submit()
    await stage.worker("unable", continues="no", pace=0.001)
    first.heartbeat.state = "unhealthy"
    await first.write(job, kind="crashed")
    assert await stage.where(job) == "queued"
    await able.end(other)
    assert await stage.where(job) == "able"


async def crash_engines(stage, jobs, times):
    for _ in range(times):
        await crash(await stage.worker(capacity=len(jobs)), jobs)


async def crash(worker, jobs):
    worker.heartbeat.state = "unhealthy"
    for job in jobs:
        await worker.write(job, kind="crashed")


async def stop_slow_start(stage, worker, by=10**6):
    """Keeps the worker at one suspect, however long the test takes. A negative `by` lets it take them all."""
    key, call = f"{stage.shard.prefix}workers", stage.shard.pool.call
    record = json.loads(await call("HGET", key, worker.id))
    await call("HSET", key, worker.id, json.dumps(record | {"first_suspect": record["first_suspect"] + by}))


async def test_jobs_go_on_together_after_the_whole_fleet_restarts(stage):
    jobs = [await stage.submit() for _ in range(8)]
    await crash_engines(stage, jobs, 2)
    assert (await (await stage.worker(capacity=8)).jobs()).keys() == set(jobs)


async def test_a_job_that_crashes_every_engine_alone_gets_no_free_attempt(stage):
    job = await stage.submit()
    await crash_engines(stage, [job], 3)
    assert await stage.where(job) == "failed"


async def test_jobs_that_lost_three_engines_together_run_apart_with_an_attempt_left(stage):
    jobs = [await stage.submit() for _ in range(2)]
    await crash_engines(stage, jobs, 3)
    survivor = await stage.worker(capacity=3)
    await stop_slow_start(stage, survivor)
    innocent = await stage.submit()
    assert (await survivor.jobs()).keys() == {jobs[0], innocent}
    assert await survivor.work_through() == [jobs[0], innocent, jobs[1]]


async def test_suspects_that_slow_start_brought_together_again_have_their_last_attempt_alone(stage):
    jobs = [await stage.submit() for _ in range(2)]
    await crash_engines(stage, jobs, 3)
    doomed = await stage.worker(capacity=2)
    await stop_slow_start(stage, doomed, by=-(10**4))
    assert (await doomed.jobs()).keys() == set(jobs)
    await crash(doomed, jobs)

    last = await stage.worker(capacity=2)
    await stop_slow_start(stage, last, by=-(10**4))
    assert (await last.jobs()).keys() == {jobs[0]}
    await crash(last, jobs[:1])
    assert [await stage.where(job) for job in jobs] == ["failed", "queued"]


async def test_half_an_answer_tries_an_unprobed_worker_before_the_one_that_failed_it(stage):
    failing, job = await stage.worker("failing"), await stage.submit()
    await stage.worker("unprobed", continues="unknown")
    await failing.write(job, kind="crashed")
    assert await stage.where(job) == "unprobed"


async def test_a_retry_does_not_hold_out_for_a_worker_that_cannot_continue_it(stage):
    failing, job = await stage.worker("failing"), await stage.submit()
    await stage.worker("unable", continues="no")
    await failing.write(job, kind="failed")
    assert await stage.where(job) != "unable"
    await stage.end_backoff(job)
    assert job in await failing.jobs()


async def test_a_crowd_of_such_jobs_holds_up_no_other_retry(stage):
    jobs = [await stage.submit() for _ in range(40)]
    await crash_engines(stage, jobs, 3)
    leaving, innocent = await stage.worker(capacity=2), await stage.submit()
    await consumer.depart(stage.shard, leaving.id)
    assert (await (await stage.worker(capacity=3)).jobs()).keys() == {jobs[0], innocent}
