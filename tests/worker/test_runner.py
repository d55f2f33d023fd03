"""A worker in the test's own process, so that a test can reach into it."""

import asyncio

import pytest

import fabric
from fabric.bus import consumer
from fabric.protocol import routes
from fabric.worker.settings import WorkerSettings
from fabric.worker.worker import Worker
from tests.support import eventually


@pytest.fixture
async def serve(rig):
    running = {}

    async def serve(engine, **settings):
        worker = Worker(WorkerSettings(engine=engine.url, grace=0, **settings), rig.url)
        running[worker] = asyncio.create_task(worker.run())
        await worker.joined.wait()

    yield serve
    for worker, task in running.items():
        worker.stop()
        await task


@pytest.fixture
async def client(rig):
    async with fabric.AsyncClient(rig.url) as client:
        yield client


async def test_a_bug_before_the_engine_is_called_fails_the_attempt(rig, serve, client, monkeypatch):
    await serve(rig.engine())
    monkeypatch.setattr(consumer, "delivered", None)
    with pytest.raises(fabric.EngineError, match=r"2 attempt.*met a bug \(TypeError\)"):
        await client.generate("hi", max_attempts=2)


async def test_a_held_tool_call_is_paced_from_its_first_token(rig, serve, client):
    await serve(rig.engine(pace=0.01))
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    assert (await (await client.submit("hi", tools=tools, max_tokens=30)).result()).tool_calls

    async def pace():
        return (await client.workers())[0].pace

    assert await eventually(pace) > 0.002


async def test_tokens_are_counted_by_an_engine_that_can_while_every_slot_is_taken(rig, serve, client):
    engines = {"chat only": rig.engine(chat_only=True), "able": rig.engine()}
    for name, engine in engines.items():
        engine.inject("hold", route=routes.CHAT)
        await serve(engine, name=name, capacity=1)
        await client.submit("hi")
        await eventually(lambda engine=engine: engine.stats().held)
    body = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}
    results = await asyncio.gather(*(client.request(routes.COUNT_TOKENS, body) for _ in range(12)))
    assert all(result["input_tokens"] for result in results)
    assert engines["chat only"].stats().requests > 1
