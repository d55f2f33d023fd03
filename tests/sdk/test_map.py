import collections
import itertools
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pyarrow as pa
import pytest

import fabric
from fabric.bus.errors import BusRefused
from fabric.core.budgets import Allowance, TokenLimitReached
from fabric.core.session import Session
from fabric.sdk import window
from fabric.sdk.mapping import BACKLOG_WINDOWS
from fabric.testing import read
from tests.support import eventually, until
from tests.support.waiting import PATIENCE

PROMPTS = [f"prompt {n};" for n in range(60)]


def answered(results, prompts=PROMPTS):
    return all(read(result.text).answers(prompt) for result, prompt in zip(results, prompts, strict=True))


def test_a_slow_prompt_keeps_its_place_and_holds_up_no_other(client, engine):
    engine.inject("hold", when=PROMPTS[0])
    with ThreadPoolExecutor() as threads:
        results = threads.submit(list, client.map(PROMPTS, model="m"))
        until(lambda: engine.stats().finished == len(PROMPTS) - 1)
        engine.release()
        assert answered(results.result())


async def test_an_async_map_is_iterated_or_awaited(aclient):
    async def source():
        for prompt in PROMPTS:
            yield prompt

    assert answered([result async for result in aclient.map(source(), model="m")])
    assert answered(await aclient.map(PROMPTS, model="m"))
    assert await aclient.map([], model="m") == []


def test_a_failure_stands_in_its_place(client, engine):
    engine.inject("status", status=400, when="refused")
    first, refused, malformed, last = client.map(["a", "refused", 7, "z"], model="m")
    assert (type(refused), type(malformed)) == (fabric.EngineError, fabric.InvalidRequest)
    assert answered([first, last], "az")


def test_an_endless_source_is_drawn_only_so_far_past_a_slow_prompt(client, engine):
    engine.inject("hold", when="prompt 0;")
    numbers = itertools.count()
    results = client.map((f"prompt {n};" for n in numbers), model="m", window=2)
    with ThreadPoolExecutor() as threads:
        first = threads.submit(next, results)
        until(lambda: engine.stats().finished == 2 * BACKLOG_WINDOWS - 1)
        engine.release()
        assert answered([first.result()], PROMPTS[:1])
    assert next(numbers) == 2 * BACKLOG_WINDOWS


async def one_ends_and_three_stay(pool):
    """Four prompts. The first has its result only once the other three are running."""
    pool.sim.inject("hold", times=None)
    yield "first"
    await eventually(lambda: pool.sim.stats().held)
    async with Session(pool.url) as caller:
        (first,) = await caller.jobs(state="running")
        for _ in range(3):
            yield "stuck"
        await eventually(lambda: pool.sim.stats().held == 4)
        await caller.cancel(first.id)


def test_leaving_early_cancels_what_is_in_flight(client, pool, engine):
    for _ in client.map(client.portal.iterate(one_ends_and_three_stay(pool)), model="m"):
        break
    until(lambda: engine.stats().aborted == 4)


async def test_leaving_an_async_map_cancels_too(aclient, pool, engine):
    async for _ in aclient.map(one_ends_and_three_stay(pool), model="m"):
        break
    await eventually(lambda: engine.stats().aborted == 4)


def test_the_window_grows_with_the_fleet(rig):
    engine = rig.engine(pace=0)
    engine.inject("hold", times=None)
    rig.worker(engine, "--capacity", 6)

    def in_flight():
        return [(model.running, model.queued) for model in rig.fleet().models]

    with ThreadPoolExecutor() as threads, fabric.Client(rig.url) as client:
        results = threads.submit(list, client.map(PROMPTS))
        until(lambda: in_flight() == [(6, 6)])
        rig.worker(engine, "--capacity", 10)
        until(lambda: in_flight() == [(16, 16)])
        engine.clear()
        engine.release()
        assert answered(results.result())


def test_prompts_are_drawn_in_the_callers_thread_and_may_use_the_client(client):
    rows = sqlite3.connect(":memory:").execute("select 'a' union select 'b'")
    assert answered(client.map((text for (text,) in rows if client.available("m")), model="m"), "ab")


def test_a_source_that_breaks_loses_no_result(client):
    def source():
        yield from "ab"
        raise OSError("disk")

    results = []
    with pytest.raises(OSError, match="disk"):
        results.extend(client.map(source(), model="m"))
    assert answered(results, "ab")


@pytest.mark.parametrize("transport", ["redis"])
def test_an_outage_is_waited_for_once_and_not_by_each_prompt(client, monkeypatch):
    tries, call = collections.Counter(), Session.call

    async def away_for_some(self, request, options):
        tries[request.body] += 1
        if b"away" in request.body:
            raise fabric.BusUnavailable("away")
        return await call(self, request, options)

    monkeypatch.setattr(Session, "call", away_for_some)
    monkeypatch.setattr(window, "RETRY_SECONDS", 0.1)
    prompts = ["away 1", "away 2", "away 3", "back", "away 4"]
    results = client.map(prompts, model="m", window=1)
    assert [isinstance(result, fabric.BusUnavailable) for result in results] == [p != "back" for p in prompts]
    assert [count > 1 for count in tries.values()] == [True, False, False, False, True]


@pytest.mark.standalone
def test_with_no_redis_a_prompt_is_not_tried_past_its_timeout(rig, monkeypatch):
    monkeypatch.setattr(window, "RETRY_SECONDS", 10 * PATIENCE)
    rig.worker(rig.engine())

    def source():
        yield "before"
        rig.redis.kill()
        yield "after"

    with ThreadPoolExecutor() as threads, fabric.Client(rig.url) as client:
        results = threads.submit(list, client.map(source(), window=1, timeout=1))
        assert isinstance(results.result(PATIENCE)[1], fabric.BusUnavailable)


def test_an_idempotency_key_makes_a_rerun_free(client, engine, transport):
    first, second = (
        list(client.map(["a", "a", "b"], model="m", idempotency_key=transport)) for _ in range(2)
    )
    assert (first, engine.stats().requests) == (second, 3)


def test_the_bar_counts_jobs_and_failures_on_stderr(client, capsys):
    list(client.map(["a", "b"], model="m"))
    assert capsys.readouterr() == ("", "")
    list(client.map(["a", None, "b"], model="m", progress=True))
    out, err = capsys.readouterr()
    assert (out, "3/3" in err, "1 failed" in err) == ("", True, True)


def test_what_would_fail_every_prompt_is_raised_once(client):
    with pytest.raises(fabric.UnknownModel):
        next(client.map(itertools.repeat("hi"), model="other"))
    for mistake in ({"window": 0}, {"timeout": -1}, {"top_p": float("nan")}):
        with pytest.raises(fabric.InvalidRequest):
            client.map(PROMPTS, model="m", **mistake)
    with pytest.raises(fabric.InvalidRequest, match="iterable of prompts"):
        client.map("one prompt", model="m")


def test_a_whole_table_is_refused_and_a_column_of_it_runs(client):
    columns = {"question": PROMPTS[:2], "columns": PROMPTS[2:4]}
    for table in columns, pd.DataFrame(columns), pa.table(columns), pa.record_batch(columns):
        with pytest.raises(fabric.InvalidRequest, match=f"not a (whole )?{type(table).__name__}"):
            client.map(table, model="m")
    results = client.map(pd.Series(PROMPTS[:2], index=list(columns)), model="m")
    assert answered(results, PROMPTS[:2])


async def test_a_limit_for_the_minute_is_no_outage_and_a_refused_login_is_final(monkeypatch):
    monkeypatch.setattr(window, "RETRY_SECONDS", 0.01)
    limited = TokenLimitReached("slow down", Allowance("", "", 0, 0, 0.01))
    errors = [limited, limited, limited, BusRefused("revoked"), limited]

    async def send():
        raise errors.pop(0)

    with pytest.raises(BusRefused):
        await window.patiently(send)
    with pytest.raises(TokenLimitReached):
        await window.patiently(send, at_most=0)
