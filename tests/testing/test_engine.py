"""Slots, the cache, faults and the life of a simulated engine."""

import asyncio
import sys

import pytest

from fabric.errors import InvalidRequest
from fabric.protocol.routes import CHAT
from fabric.testing import SimulatedEngine, read
from tests.support import eventually


@pytest.fixture(params=[False, True], ids=["thread", "process"])
def engine(request, rig):
    return rig.engine(process=request.param, slots=2)


async def test_requests_wait_for_a_slot_and_a_hang_up_frees_one(engine, ask):
    engine.inject("hold", after=3, times=None)
    calls = [asyncio.create_task(ask(engine)) for _ in range(2)]
    await eventually(lambda: engine.stats().held == 2)
    calls += [asyncio.create_task(ask(engine)) for _ in range(2)]
    await eventually(lambda: engine.stats().waiting == 2)
    assert engine.stats().tokens == 6

    calls.pop(0).cancel()
    await eventually(lambda: engine.stats().tokens == 9)
    engine.release(tokens=2)
    await eventually(lambda: engine.stats().tokens == 13)
    assert engine.stats().held == 2
    engine.release()
    assert [read(reply.text).tokens for reply in await asyncio.gather(*calls)] == [16] * 3
    stats = engine.stats()
    assert (stats.peak, stats.aborted, stats.finished, stats.running) == (4, 1, 3, 0)
    assert stats.busy > 0


async def test_a_crash_takes_every_stream_and_a_restart_keeps_the_address(engine, ask):
    engine.inject("crash", when="poison", times=None)
    engine.inject("hold", after=2)
    bystander = asyncio.create_task(ask(engine))
    await eventually(lambda: engine.stats().held)
    assert (await ask(engine, "poison")).cut
    assert (await bystander).cut
    assert (await ask(engine)).status is None

    url = engine.url
    engine.start()
    assert (engine.url, (await ask(engine, "poison")).finish_reason) == (url, "stop")


async def test_term_closes_the_port_and_leaves_streams_silent(rig, ask):
    engine = rig.engine()
    engine.inject("term", after=3)
    stream = asyncio.create_task(ask(engine))
    await eventually(lambda: engine.stats().tokens == 3)
    assert (await ask(engine)).status is None
    assert not stream.done()
    engine.kill()
    assert read((await stream).text).tokens == 3


async def test_a_refusal_can_be_late_and_say_when_to_come_back(rig, http):
    engine = rig.engine()
    engine.inject("status", status=429, retry_after=7, delay=0.01)
    reply = await http.post(engine.url + CHAT)
    assert (reply.status, reply.headers["Retry-After"]) == (429, "7")


async def test_a_sleeping_engine_looks_healthy_and_starts_nothing(rig, ask, http):
    engine = rig.engine(sleeping=True)
    call = asyncio.create_task(ask(engine))
    await eventually(lambda: engine.stats().waiting)
    assert (await http.get(f"{engine.url}/health")).status == 200
    assert await (await http.get(f"{engine.url}/is_sleeping")).json() == {"is_sleeping": True}
    assert engine.stats().tokens == 0
    engine.configure(sleeping=False)
    assert read((await call).text).tokens == 16


async def test_each_change_of_model_costs_a_load(rig, ask, http):
    engine = rig.engine(kind="ollama", models=["x:latest", "y:latest"], load_time=0.01, pace=0)
    for model in "xxyx":
        assert (await ask(engine, model=model)).finish_reason == "stop"
    [loaded] = (await (await http.get(f"{engine.url}/api/ps")).json())["models"]
    assert (engine.stats().loads, loaded["name"]) == (3, "x:latest")


async def test_pings_and_progress_come_before_the_first_token(rig, ask):
    reply = await ask(rig.engine(prefill=0.1, ping=0.01, progress=0.03), max_tokens=1)
    before = reply.content.partition(reply.text.encode())[0]
    assert (b":\n\n" in before, before.count(b"prompt_progress"), read(reply.text).tokens) == (True, 3, 1)


async def test_scripted_bytes_and_the_record_of_requests(engine, ask, http):
    engine.reply(b"\x00\xff", b"RIFF", content_type="audio/wav", route="/speak", status=201)
    engine.reply("up", route="/ping", times=2)
    assert (await ask(engine, headers={"X-Trace": "7"})).finish_reason == "stop"
    reply = await ask(engine, route="/speak")
    assert (reply.status, reply.content) == (201, b"\x00\xffRIFF")
    assert [(await http.get(f"{engine.url}/ping")).status for _ in range(3)] == [200, 200, 404]
    chat, speech = engine.requests()
    assert (chat.headers["x-trace"], chat.json["model"], speech.route) == ("7", "m", "/speak")


@pytest.mark.parametrize("pace", [0, 0.001])
@pytest.mark.parametrize(
    ("kind", "status", "cut", "tokens"),
    [("status", 429, False, 0), ("error", 200, False, 3), ("cut", 200, True, 3), ("end", 200, False, 3)],
)
async def test_a_fault_spoils_only_the_requests_it_names(rig, ask, pace, kind, status, cut, tokens):
    engine = rig.engine(pace=pace)
    engine.inject(kind, after=3, status=429, times=2, when="marked")
    for prompt, spoiled in [("marked", True), ("plain", False), ("marked", True), ("marked", False)]:
        reply = await ask(engine, prompt)
        if spoiled:
            assert (reply.status, reply.cut, reply.finish_reason) == (status, cut, None)
            assert (b'"code":429' in reply.content) == (kind in ("status", "error"))
        assert read(reply.text).tokens == (tokens if spoiled else 16)
    assert engine.stats().running == 0


async def test_cleared_faults_do_not_happen(rig, ask):
    engine = rig.engine()
    engine.inject("error", status=503, times=None)
    assert (await ask(engine, stream=False)).status == 503
    engine.clear()
    assert (await ask(engine, stream=False)).status == 200


async def test_the_cache_keeps_the_prefixes_used_last(rig, ask):
    engine = rig.engine(cache=64, prefill=1e-6)

    async def cached(prompt):
        return (await ask(engine, prompt, stream=False, max_tokens=1)).usage.cached_tokens

    a, b, c = "a" * 128, "b" * 128, "c" * 128
    assert [await cached(prompt) for prompt in (a, a + b, a + b, c, a + b, b)] == [0, 32, 64, 0, 32, 0]


@pytest.mark.parametrize(
    ("kind", "route", "unhealthy"),
    [
        ("vllm", "/health", 503),
        ("sglang", "/server_info", 503),
        ("llama.cpp", "/props", 503),
        ("ollama", "/api/ps", 503),
        ("fastdeploy", "/health", 404),
    ],
)
async def test_health_follows_the_setting(rig, http, kind, route, unhealthy):
    engine = rig.engine(kind=kind)
    assert (await http.get(engine.url + route)).status == 200
    engine.configure(healthy=False, health_delay=0.01)
    assert (await http.get(engine.url + route)).status == unhealthy


async def test_a_key_and_a_model_can_be_added_later(engine, ask):
    assert (await ask(engine, model="new")).status == 404
    engine.configure(models=["m", "new"], api_key="secret")
    assert (await ask(engine, model="new")).status == 401
    assert (await ask(engine, model="new", headers={"Authorization": "Bearer secret"})).status == 200


async def test_from_a_shell_it_is_steered_over_http(rig, http):
    process = rig.process(
        sys.executable, "-m", "fabric.testing", "--models", "x", "y", "--continues", "false"
    )
    url = process.until(lambda: process.log.strip())
    settings = await (await http.post(f"{url}/_sim/configure", json={"slots": 3})).json()
    assert (settings["models"], settings["continues"], settings["slots"]) == (["x", "y"], False, 3)
    assert (await http.post(f"{url}/_sim/inject", json={"kind": "melt"})).status == 400


def test_mistakes_are_named(rig):
    engine = rig.engine()
    for mistake, named in [
        (lambda: SimulatedEngine(slot=1), "slot"),
        (lambda: SimulatedEngine(kind="ollama", role="decode"), "no decode role"),
        (lambda: SimulatedEngine().stats(), "start it"),
        (lambda: SimulatedEngine(port=engine.settings.port).start(), "in use"),
        (lambda: engine.configure(pace=-1), "pace"),
        (lambda: engine.inject("melt"), "melt"),
    ]:
        with pytest.raises(InvalidRequest, match=named):
            mistake()
