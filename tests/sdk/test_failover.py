"""A client over HTTP while its gateways fail. The engine's count of requests shows that no job ran twice."""

import itertools
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import aiohttp
import pytest

import fabric
from fabric.core.feed import BUFFER
from fabric.sdk import retries
from fabric.testing import read
from tests.support import until
from tests.teams.users import ask_json, run


@pytest.fixture
def client(doomed, gateway, engine):
    with fabric.Client([doomed.url, gateway.url]) as client:
        yield client


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as threads:
        yield threads


def is_gone(client, job_id):
    try:
        client.job(job_id).status()
    except fabric.JobNotFound:
        return True
    return False


def test_a_stream_goes_on_with_nothing_repeated(client, engine, break_it):
    engine.inject("hold", after=5)
    with client.stream("hi", model="m", max_tokens=40) as stream:
        chunks = [next(stream) for _ in range(3)]
        break_it()
        engine.release()
        chunks += stream
    text, result = "".join(chunk.text for chunk in chunks), stream.result()
    assert (read(text).tokens, result.text, result.attempts, engine.stats().requests) == (40, text, 1, 1)
    assert len({chunk.cursor for chunk in chunks}) == len(chunks)


def test_generate_goes_on(client, engine, threads, break_it):
    engine.inject("hold", after=1)
    call = threads.submit(client.generate, "hi", model="m")
    until(lambda: engine.stats().held)
    break_it()
    engine.release()
    assert (read(call.result().text).tokens, engine.stats().requests) == (16, 1)


@pytest.mark.parametrize("size", [10, 300_000])
def test_a_gateway_that_thaws_does_not_run_what_was_done_without_it(
    client, engine, doomed, monkeypatch, size
):
    first = client.generate("fills its caches", model="m")
    until(lambda: is_gone(client, first.job_id))
    doomed.freeze()
    monkeypatch.setattr(retries, "READ_TIMEOUT", 1)
    job_id = client.generate("x" * size, model="m").job_id
    until(lambda: is_gone(client, job_id))
    monkeypatch.undo()
    doomed.thaw()
    with fabric.Client(doomed.url) as later:
        later.generate("x" * size, model="m")
    assert (is_gone(client, job_id), engine.stats().requests) == (True, 3)


@pytest.mark.parametrize("fails", [False, True])
def test_a_job_that_ends_as_its_gateway_dies_is_read_through_the_next(pool, client, engine, doomed, fails):
    engine.reply(b"why", b" not", status=400 if fails else 200, content_type="text/plain")
    engine.inject("hold", after=1)
    with fabric.Client(pool.url) as direct, client.request_stream("/speak", {}, model="m") as reply:
        until(lambda: engine.stats().held)
        doomed.freeze()
        engine.release()
        until(lambda: direct.job(reply.job_id).status().ended)
        doomed.kill()
        if fails:
            with pytest.raises(fabric.EngineError) as caught:
                list(reply)
            assert (caught.value.status, caught.value.body, caught.value.job_id) == (
                400,
                "why not",
                reply.job_id,
            )
        else:
            assert b"".join(reply) == b"why not"
        assert engine.stats().requests == 1
        until(lambda: is_gone(direct, reply.job_id), timeout=20)  # else it would stay for `caller_grace`


def test_a_submit_whose_reply_is_lost_makes_one_job_and_counts_once(rig):
    """With two shards, and with a key that has no room for a second request or job."""
    engines = [rig.engine(pace=0) for _ in range(2)]
    for shard, engine in enumerate(engines):
        rig.worker(engine, "--shard", shard)
    gateway = rig.gateway()
    proxy = rig.proxy(gateway.port)
    calls = {
        "generate": lambda client: client.generate("hi"),
        "submit": lambda client: client.submit("hi").result(),
    }
    keys = {
        name: run(rig, "keys", "create", name, "--requests-per-minute", 1, "--max-jobs", 1) for name in calls
    }
    until(lambda: not fabric.Client(gateway.url).available())  # the gateway has noticed the keys
    for name, call in calls.items():
        lost = proxy.swallow_reply(b"POST /v1/sdk/jobs")
        with fabric.Client([f"http://127.0.0.1:{proxy.port}", gateway.url], api_key=keys[name]) as client:
            assert read(call(client).text).answers("hi")
        assert lost.is_set()
    assert sum(engine.stats().requests for engine in engines) == 2
    assert len(ask_json(rig, "jobs", "list")) == 2


def test_the_only_gateway_is_waited_for(doomed, engine):
    engine.inject("hold", after=3)
    with fabric.Client(doomed.url) as client, client.stream("hi", model="m") as stream:
        next(stream)
        doomed.kill()
        doomed.start()
        engine.release()
        assert (read(stream.result().text).tokens, engine.stats().requests) == (16, 1)


@pytest.mark.parametrize("error, timeout", [(fabric.BusUnavailable, None), (fabric.JobTimeout, 2)])
def test_a_stream_ends_if_no_gateway_comes_back(pool, doomed, engine, monkeypatch, error, timeout):
    monkeypatch.setattr(retries, "RESUME_PATIENCE", 60 if timeout else 0.1)
    with (
        fabric.Client(doomed.url) as client,
        client.stream("hi", model="m", requires="tpu", timeout=timeout) as stream,
    ):
        doomed.kill()
        with pytest.raises(error) as caught:
            list(stream)
    assert caught.value.job_id == stream.job_id
    with fabric.Client(pool.url) as direct:
        direct.job(stream.job_id).cancel()


@pytest.mark.standalone
def test_a_job_that_redis_lost_meanwhile_is_interrupted_and_not_run_again(rig):
    engine, doomed, other = rig.engine(), rig.gateway(), rig.gateway()
    worker = rig.worker(engine)
    engine.inject("hold", after=3)
    with fabric.Client([doomed.url, other.url]) as client, client.stream("hi") as stream:
        first = next(chunk for chunk in stream if chunk.text)
        doomed.freeze()
        worker.kill()
        rig.redis.kill()
        rig.redis.start()
        doomed.kill()
        with pytest.raises(fabric.StreamInterrupted) as caught:
            list(stream)
    assert caught.value.text.startswith(first.text)


def test_leaving_cancels_through_another_gateway(client, engine, doomed):
    engine.inject("hold", after=2)
    with client.stream("hi", model="m") as stream:
        next(stream)
        doomed.kill()
    until(lambda: engine.stats().aborted, timeout=20)


def test_a_map_finishes_while_gateways_are_killed_and_leaves_nothing_in_redis(rig):
    """The key's bytes hold some hundreds of finished jobs, and it may keep none for long."""
    engine = rig.engine(pace=0)
    rig.worker(engine, "--capacity", 8)
    key = run(
        rig, "keys", "create", "team", "--max-bytes", 2_500_000, "--max-keep", 0.001, "--max-timeout", 100
    )
    gateways = [rig.gateway() for _ in range(3)]
    prompts = [f"prompt {n};" for n in range(900)]
    with fabric.Client([gateway.url for gateway in gateways], api_key=key) as client:
        results, answers = client.map(prompts, max_tokens=4), []
        for gateway in gateways[:2]:
            answers += itertools.islice(results, 100)
            gateway.kill()
        answers += results
        assert all(read(a.text).answers(prompt) for a, prompt in zip(answers, prompts, strict=True))
        assert engine.stats().requests == len(prompts)
        until(lambda: all(is_gone(client, answer.job_id) for answer in answers[-50:]), timeout=20)


def small_socket(address):
    """Left alone, Linux may grow a receive buffer until it holds a whole reply, and then nothing stalls."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    return made


@pytest.mark.slow
def test_a_slow_reader_keeps_its_job_and_a_killed_one_does_not(rig, monkeypatch):
    monkeypatch.setattr(aiohttp, "TCPConnector", partial(aiohttp.TCPConnector, socket_factory=small_socket))
    engine, gateway = rig.engine(pace=0), rig.gateway("--send-timeout", 0.5)
    rig.worker(engine, "--route", "/speak")
    run(rig, "configure", "--caller-grace", 6)
    audio = [bytes([n]) * 4 * BUFFER for n in range(24)]
    engine.reply(*audio, content_type="audio/wav", route="/speak")
    engine.inject("hold", route="/speak", after=len(audio) - 1)
    engine.inject("hold", route="/v1/chat/completions")
    with fabric.Client(gateway.url) as client, client.request_stream("/speak", {}) as reply:
        caller = rig.process(
            sys.executable, "-c", "import fabric; fabric.generate('hi')", env={"FABRIC_URL": gateway.url}
        )
        until(lambda: engine.stats().held == 2 and "closed a stalled connection" in gateway.log)
        caller.kill()
        until(lambda: engine.stats().aborted)  # by when the slow reader has had no connection for longer
        engine.release()
        assert b"".join(reply) == b"".join(audio)
    assert engine.stats().aborted == 1
