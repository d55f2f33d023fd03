"""What a worker makes of an engine that is silent."""

import asyncio

import pytest

from fabric.worker.engine import liveness
from fabric.worker.health import Health
from fabric.worker.settings import WorkerSettings
from tests.engines.scripted import HANG, attempt, chat, document, reply
from tests.support import eventually

LONG = chat(messages=[{"role": "user", "content": "word " * 20_000}])


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(liveness, "SILENT_AFTER", 0)
    monkeypatch.setattr("fabric.worker.health.SILENT_AFTER", 0)


@pytest.fixture
async def silent(server, engine):
    """Starts an attempt that the engine never answers."""
    tasks = []

    async def start(body=None):
        server.replies.append([HANG])
        tasks.append(asyncio.create_task(attempt(engine, body)))
        await eventually(lambda: not server.replies)
        return tasks[-1]

    yield start
    for task in tasks:
        task.cancel()


@pytest.fixture
async def health(server, engine):
    """Of a supervised engine, whose models another worker serves too."""

    async def served_elsewhere(models):
        return set(models)

    server.pages |= {"/health": document({}), "/is_sleeping": document({"is_sleeping": False})}
    settings = WorkerSettings(engine=server.url, exec="serve", health_interval=0.01, restart_after=1e-6)
    health = Health(engine, settings, lambda: None, served_elsewhere)
    await health.begin()
    task = asyncio.create_task(health.run())
    yield health
    task.cancel()


async def test_a_frozen_core_behind_a_good_health_check_loses_its_jobs(server, silent, health):
    server.pages["/health_generate"] = document({}, 503)
    assert "generates nothing" in (await (await silent())).result.reason
    await eventually(lambda: health.needs_restart(born=0))
    server.pages["/health_generate"] = document({})
    await eventually(lambda: health.healthy)


async def test_a_full_engine_whose_counters_move_is_not_frozen(server, engine, silent):
    class Counting(dict):
        tokens = 0

        def get(self, route):
            self.tokens += 1
            counter = reply(b"vllm:generation_tokens_total %d\n" % self.tokens)
            return counter if route == "/metrics" else super().get(route)

    server.pages = Counting(server.pages | {"/health": document({}), "/health_generate": document({}, 503)})
    await silent()
    assert await engine.check()


async def test_a_long_prefill_that_stalls_the_health_check_is_neither_moved_nor_restarted(
    server, silent, health
):
    long, short = await silent(LONG), await silent()
    server.pages["/health"] = document({}, 503)
    assert (await short).kind == "crashed"
    assert (health.healthy, long.done(), health.needs_restart(born=0)) == (False, False, False)


async def test_an_engine_that_cannot_be_reached_loses_even_a_long_prefill(server, engine, silent, health):
    long = await silent(LONG)
    server.stop_listening()
    engine.close()  # its idle connections, so that the next check must connect
    assert "cannot be reached" in (await long).result.reason


async def test_a_sleeping_engine_is_out_of_service_and_is_not_restarted(server, health):
    server.pages["/is_sleeping"] = document({"is_sleeping": True})
    await eventually(lambda: not health.healthy)
    assert (health.problem, health.needs_restart(born=0)) == ("it is asleep", False)


async def test_failed_requests_never_restart_an_engine(engine, health):
    for _ in range(20):
        health.note(result := (await attempt(engine)).result)
        assert (result.kind, health.needs_restart(born=0)) == ("failed", False)
