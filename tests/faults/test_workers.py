"""Workers that are killed, frozen, drained and restarted under running streams."""

import asyncio
import time

import pytest

import fabric
from fabric.testing import read
from tests.faults.streams import QUICK, Streams, writers
from tests.support import eventually

TOOLS = [{"type": "function", "function": {"name": "note", "parameters": {"type": "object"}}}]


async def two_sites(rig, client, **options):
    """Streams held on worker `a`, and an idle worker `b`."""
    a, b = rig.engine(name="a"), rig.engine(name="b")
    worker = rig.worker(a, "--name", "a")
    streams = await Streams.held(client, [a], 8, **options)
    rig.worker(b, "--name", "b")
    return a, worker, streams


async def states(client):
    return sorted((worker.name, worker.state) for worker in await client.workers())


async def held_tool_call(client, engine):
    """A job that no other worker could go on with."""
    engine.inject("hold", after=3, when="note")
    job = await client.submit("call it", model="m", tools=TOOLS, temperature=1, max_tokens=9, hold=False)
    async with job.stream() as chunks:
        while not (await anext(chunks)).tool_calls:
            pass
    return job


async def test_a_killed_workers_streams_go_on_elsewhere(rig, client):
    _, worker, streams = await two_sites(rig, client)
    worker.kill()
    rig.redis.client.persist(f"fabric:1:{{0}}:alive:{worker.id}")  # so only its channel can give it away
    results = await streams.whole()
    assert writers(results) == {("a", "b")}
    assert {(result.attempts, result.worker) for result in results} == {(2, "b")}


async def test_a_frozen_worker_is_replaced_and_changes_nothing_when_it_wakes(rig, client):
    a, b = rig.engine(name="a"), rig.engine(name="b")
    worker = rig.worker(a, "--name", "a", *QUICK)
    streams = await Streams.held(client, [a], 8)
    b.inject("hold", after=2, times=None)
    rig.worker(b, "--name", "b")
    worker.freeze()
    a.release(tokens=10)  # it wakes with output that reaches past its successor's
    await streams.reach(7)
    worker.thaw()
    await eventually(lambda: a.stats().aborted == 8)
    b.release()
    assert writers(await streams.whole()) == {("a", "b")}
    await eventually(lambda: len(rig.fleet().workers) == 2)


async def test_a_job_that_outlasts_many_heartbeats_runs_once(rig, client):
    engine = rig.engine()
    rig.worker(engine, *QUICK)
    streams = await Streams.held(client, [engine], 1)
    await asyncio.sleep(3 * 2)
    engine.release()
    [result] = await streams.whole()
    assert (result.attempts, engine.stats().requests) == (1, 1)


async def test_a_worker_that_comes_back_under_its_name_takes_up_its_old_jobs(rig, client):
    engine = rig.engine()
    worker = rig.worker(engine, "--name", "same")
    streams = await Streams.held(client, [engine], 4)
    worker.kill()
    worker.start()
    assert {(result.attempts, result.worker) for result in await streams.whole()} == {(2, "same")}


async def test_two_workers_with_one_name_keep_their_own_jobs(rig, client):
    engines = [rig.engine(name="a"), rig.engine(name="b")]
    first, _ = (rig.worker(engine, "--name", "same", "--capacity", 4) for engine in engines)
    streams = await Streams.held(client, engines, 8)
    first.kill()
    engines[1].release()
    results = await streams.whole()
    assert (
        sorted((read(r.text).engines, r.attempts) for r in results)
        == [(("a", "b"), 2)] * 4 + [(("b",), 1)] * 4
    )


async def test_on_sigterm_it_hands_over_what_can_continue_and_finishes_the_rest(rig, caller, client):
    a, worker, streams = await two_sites(rig, client, max_attempts=1)
    await caller.drain("b")
    rooted = await held_tool_call(client, a)
    await caller.drain("b", undo=True)
    worker.terminate()
    results = await streams.whole()
    assert writers(results) == {("a", "b")}
    assert {result.attempts for result in results} == {1}
    assert await states(client) == [("a", "draining"), ("b", "ready")]
    a.release()
    assert (await rooted.result()).worker == "a"
    assert worker.wait() == 0
    assert await states(client) == [("b", "ready")]


async def test_with_no_other_worker_it_finishes_its_jobs_and_takes_no_more(rig, client):
    engine = rig.engine()
    worker = rig.worker(engine, "--name", "a")
    streams = await Streams.held(client, [engine], 4)
    worker.terminate()
    await eventually(lambda: rig.fleet().workers[0].state == "draining")
    late = await client.submit("late", model="m")
    engine.release()
    assert {result.attempts for result in await streams.whole()} == {1}
    assert worker.wait() == 0
    assert ((await late.status()).state, engine.stats().requests) == ("queued", 4)


async def test_when_the_grace_is_over_text_waits_for_the_next_worker_and_the_rest_is_interrupted(rig, client):
    engine = rig.engine()
    worker = rig.worker(engine, "--grace", 0.2)
    streams = await Streams.held(client, [engine], 2, max_attempts=1)
    rooted = await held_tool_call(client, engine)
    worker.terminate()
    assert worker.wait() == 0
    with pytest.raises(fabric.StreamInterrupted):
        await rooted.result()
    worker.start()
    await streams.whole()


async def test_the_drain_command_moves_streams_and_can_be_undone(rig, client):
    a, worker, streams = await two_sites(rig, client, max_attempts=1)
    assert rig.cli("drain", "a").returncode == 0
    assert writers(await streams.whole()) == {("a", "b")}
    await eventually(lambda: a.stats().aborted == 8)
    assert await states(client) == [("a", "draining"), ("b", "ready")]
    assert rig.cli("drain", "a", "--undo").returncode == 0
    assert await states(client) == [("a", "ready"), ("b", "ready")]
    assert worker.running


async def test_a_rolling_restart_of_the_whole_fleet_fails_no_request(rig, client):
    workers = [rig.worker(rig.engine(name=name, pace=0.02), "--capacity", 6) for name in "ab"]

    def roll():
        for worker in workers:
            worker.terminate()
            assert worker.wait() == 0
            worker.start()
            worker.until(lambda: [w.state for w in rig.fleet().workers] == ["ready"] * 2)

    async def keep_asking(**options):
        """With one attempt each, any that was lost would show."""
        options |= {"model": "m", "max_tokens": 20, "temperature": 1, "max_attempts": 1}
        results = []
        while not rolling.done():
            results += [await client.generate("hi", **options), await client.stream("hi", **options).result()]
        return results

    rolling = asyncio.ensure_future(asyncio.to_thread(roll))
    asked = await asyncio.gather(*(keep_asking(**kind) for kind in [{}, {"tools": TOOLS}] * 4))
    await rolling
    assert {result.usage.output_tokens for results in asked for result in results} == {20}
    assert all(read(result.text).tokens == 20 for results in asked[::2] for result in results)


async def test_a_hosts_clock_has_no_effect(rig, client, monkeypatch):
    def skewed(engine, seconds):
        skew = f"import time; now = time.time; time.time = lambda: now() + {seconds}"
        (folder := rig.folder / engine.settings.name).mkdir()
        (folder / "sitecustomize.py").write_text(f"{skew}; time.time_ns = lambda: int(time.time() * 1e9)")
        return rig.worker(engine, env={"PYTHONPATH": str(folder)})

    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 7200)
    a, b = rig.engine(name="a"), rig.engine(name="b")
    behind = skewed(a, -3600)
    streams = await Streams.held(client, [a], 4, timeout=100)
    skewed(b, 3600)
    assert abs((await client.job(streams.jobs[0]).status()).submitted - now()) < 600
    behind.kill()
    results = await streams.whole()
    assert (writers(results), {result.attempts for result in results}) == ({("a", "b")}, {2})
