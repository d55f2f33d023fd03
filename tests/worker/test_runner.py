"""A worker in the test's own process, so that a test can reach into it."""

import asyncio
from unittest.mock import Mock

import pytest

import fabric
from fabric.bus import consumer
from fabric.protocol import routes
from fabric.worker.resume import resumer
from fabric.worker.settings import WorkerSettings
from fabric.worker.worker import Worker
from tests.engines.scripted import CLOSE, ScriptedEngine, document, reply, says
from tests.faults.streams import Streams, writers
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
async def scripted():
    async with ScriptedEngine() as server:
        server.poses_as("someone")
        yield server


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


@pytest.mark.parametrize("stream", [True, False])
async def test_a_held_answer_reaches_redis_in_bounded_pieces(serve, client, scripted, monkeypatch, stream):
    sizes, flush = [], consumer.flush

    async def measured(shard, params, updates, *more):
        sizes.append(sum(len(update.data) for update in updates))
        return await flush(shard, params, updates, *more)

    monkeypatch.setattr(consumer, "flush", measured)
    await serve(scripted, continuation="off")
    whole = {"choices": [{"message": {"content": "x" * 8_000_000}, "finish_reason": "stop"}]}
    scripted.replies.append(reply(says(*["x" * 8000] * 1000)) if stream else document(whole))
    answer = client.stream("hi", hold=True).result() if stream else client.generate("hi", hold=True)
    assert len((await answer).text) == 8_000_000
    assert sum(sizes) > 8_000_000 and max(sizes) < 2 << 20


async def test_only_a_job_with_one_attempt_is_not_sent_again_on_a_new_connection(serve, client, scripted):
    await serve(scripted, continuation="off")
    whole = document({"choices": [{"message": {"content": "hi"}, "finish_reason": "stop"}]})
    scripted.replies += [whole, [CLOSE], whole, [CLOSE], whole]
    await client.generate("leaves a connection to reuse")
    assert (await client.generate("hi")).attempts == 1
    with pytest.raises(fabric.EngineError):
        await client.generate("once", max_attempts=1)
    assert [b"once" in request.body for request in scripted.requests] == [False, False, False, True]


async def test_long_answers_of_a_lost_worker_are_resumed_without_reading_them_again(
    rig, serve, client, monkeypatch
):
    first, second = (rig.engine(name=name, pace=0) for name in "ab")
    worker = rig.worker(first)
    streams = await Streams.held(client, [first], 2, after=4000, length=4010)
    spy = Mock(wraps=resumer.parse_chunk)
    monkeypatch.setattr(resumer, "parse_chunk", spy)
    await serve(second)
    worker.terminate()
    assert writers(await streams.whole()) == {("a", "b")}
    assert 0 < spy.call_count < 2 * 4000 / 4
