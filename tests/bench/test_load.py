"""The load generator's arithmetic and its two ways of sending."""

import asyncio
import itertools
import statistics

import pytest

from fabric.bench.load import Load, arrivals, run, sample
from fabric.bench.report import Percentiles
from fabric.bench.targets import url_target
from fabric.errors import JobTimeout
from tests.support import eventually


def test_percentiles_are_by_nearest_rank():
    assert Percentiles.of(range(200, 0, -1)) == Percentiles(100_000, 180_000, 198_000)
    assert Percentiles.of([1, 2]) == Percentiles(1000, 2000, 2000)
    assert Percentiles.of([]) is None


def test_arrivals_are_poisson_and_seeded():
    times = list(arrivals(rate=100, seconds=100, seed=1))
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert statistics.mean(gaps) == pytest.approx(0.01, rel=0.05)
    assert statistics.stdev(gaps) == pytest.approx(0.01, rel=0.05)
    assert times == list(arrivals(100, 100, seed=1)) != list(arrivals(100, 100, seed=2))


@pytest.mark.parametrize(("load", "at_once"), [({"concurrency": 3}, 3), ({"rate": 1000}, 10)])
async def test_a_closed_loop_waits_for_answers_and_poisson_does_not(rig, load, at_once):
    engine = rig.engine()
    engine.inject("hold", times=None)
    async with url_target(engine.url) as target:
        running = asyncio.create_task(run(target, Load(requests=10, max_tokens=4, **load)))
        await eventually(lambda: engine.stats().held == at_once)
        engine.release()
        report = await running
    assert (engine.stats().peak, report.succeeded, report.tokens) == (at_once, 10, 40)
    assert report.tokens_per_second == pytest.approx(40 / report.seconds)
    assert len({request.json["messages"][0]["content"][:8] for request in engine.requests()}) == 10


async def test_a_poisson_run_is_not_over_at_its_last_arrival(rig):
    async with url_target(rig.engine(pace=0).url) as target:
        report = await run(target, Load(rate=0.001, seconds=2, max_tokens=1))
    assert report.succeeded == 1
    assert report.requests_per_second <= 1 / 2


async def test_a_whole_chat_url_is_used_as_it_is(rig):
    engine, route = rig.engine(), "/api/v3/chat/completions"
    engine.reply('data: {"choices":[{"delta":{"content":"hi"},"finish_reason":"stop"}]}\n\n', route=route)
    async with url_target(engine.url + route, "m") as target:
        assert (await sample(target, "hi", 1)).text == "hi"


async def test_an_answer_that_is_not_whole_counts_only_as_a_failure(rig):
    engine = rig.engine()
    for fault in ("status", "error", "cut", "end"):
        engine.inject(fault, after=2, status=429)
    async with url_target(engine.url) as target:
        report = await run(target, Load(requests=6, max_tokens=4))
    assert (report.succeeded, report.failed, report.tokens) == (2, 4, 8)
    assert sum("429" in message for message in report.errors) == 1


async def test_the_first_token_is_the_first_output_and_usage_counts_the_tokens(rig):
    engine = rig.engine()
    role = 'data: {"choices":[{"delta":{"role":"assistant","content":""}}]}\n\n'
    words = 'data: {"choices":[{"delta":{"content":"two words"},"finish_reason":"stop"}]}\n\n'
    engine.reply(role, ": ping\n\n", words, 'data: {"choices":[],"usage":{"completion_tokens":2}}\n\n')
    engine.reply(role, words)
    async with url_target(engine.url) as target:
        told, untold = await sample(target, "hi", 9), await sample(target, "hi", 9, due=0)
    assert (len(told.outputs), told.tokens, told.text, untold.tokens) == (1, 2, "two words", 1)
    assert untold.began == 0, "a request that starts late is timed from when it was due"


async def test_a_stalled_request_times_out(rig):
    engine = rig.engine()
    engine.inject("hold", after=1)
    async with url_target(engine.url) as target:
        assert isinstance((await sample(target, "hi", 4, timeout=0.05)).error, JobTimeout)
