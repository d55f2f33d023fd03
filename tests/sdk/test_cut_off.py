"""Callers and gateways that are out of touch with a job for a while. No job may run twice."""

import asyncio
import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest

import fabric
from fabric.sdk import wire
from fabric.testing import read
from tests.sdk.test_transport import APIS, CHAT, official
from tests.support import eventually, until
from tests.teams.users import run

pytestmark = pytest.mark.standalone

_, create, delta, text = APIS["chat"]


@pytest.fixture
def engine(rig):
    engine = rig.engine(pace=0)
    rig.worker(engine, "--capacity", 8)
    return engine


@pytest.fixture
def threads():
    threads = ThreadPoolExecutor(8)
    yield threads
    threads.shutdown(wait=False)


@pytest.fixture
def calls(threads):
    """Starts a unary and a streamed call of the SDK and of the transport. Each gives its text."""
    with contextlib.ExitStack() as stack:

        def start(*urls, **options):
            sdk = stack.enter_context(fabric.Client(urls))
            client = stack.enter_context(official(openai, *urls))
            headers = {f"X-Fabric-{name}": value for name, value in options.items()}
            return [
                threads.submit(call)
                for call in (
                    lambda: sdk.generate("hi", max_tokens=16, **options).text,
                    lambda: sdk.stream("hi", max_tokens=16, **options).result().text,
                    lambda: text(create(client, extra_headers=headers)),
                    lambda: "".join(map(delta, create(client, stream=True, extra_headers=headers))),
                )
            ]

        yield start


def unfinished(rig):
    return sum(model.queued + model.running for model in rig.fleet().models)


def stored_jobs(rig):
    return rig.redis.client.keys("fabric:1:{0}:job:*")


@pytest.mark.parametrize(
    "history, cause", [(100, "ended .* was deleted"), (1, "out of touch"), (0, "may have run")]
)
def test_a_job_that_expires_while_its_caller_is_cut_off_is_not_run_again(
    rig, engine, threads, history, cause
):
    run(rig, "configure", "--caller-grace", 3, "--history", history)
    proxy = rig.proxy()
    engine.inject("hold", after=2, times=2)
    with fabric.Client(proxy.url) as client:
        both = [
            threads.submit(client.generate, "hi"),
            threads.submit(lambda: client.stream("hi").result()),
        ]
        until(lambda: engine.stats().held == 2)
        proxy.cut(refuse=True)
        engine.release()
        until(lambda: not unfinished(rig) and not stored_jobs(rig))
        proxy.mend()
        for call in both:
            with pytest.raises(fabric.StreamInterrupted, match=cause):
                call.result()
    assert engine.stats().requests == 2


def test_a_repeat_does_not_run_a_job_that_has_expired(rig, engine):
    run(rig, "configure", "--caller-grace", 1)
    url, caller = f"{rig.gateway().url}/v1/chat/completions", {wire.CALLER: wire.new_token()}
    httpx2.post(url, json=CHAT, headers=caller, timeout=None).raise_for_status()
    until(lambda: not stored_jobs(rig))
    reply = httpx2.post(url, json=CHAT, headers=caller | {wire.REPEAT: "true"}, timeout=None)
    assert (reply.json()["error"]["code"], engine.stats().requests) == ("stream_interrupted", 1)


def test_calls_leave_a_gateway_that_has_lost_redis(rig, engine, calls):
    proxy = rig.proxy()
    cut_off, healthy = rig.gateway("--redis", proxy.url), rig.gateway()
    engine.inject("hold", after=5, times=4)
    answers = calls(cut_off.url, healthy.url)
    until(lambda: engine.stats().held == 4)
    proxy.cut(refuse=True)
    engine.release()
    assert [read(answer.result(60)).tokens for answer in answers] == [16] * 4
    assert engine.stats().requests == 4


@pytest.mark.slow
def test_calls_outlast_a_redis_that_no_gateway_has_and_that_comes_back_empty(rig, engine, calls):
    run(rig, "configure", "--caller-grace", 3)
    first, second = rig.gateway(), rig.gateway()
    answers = calls(first.url, second.url, requires="gpu")
    until(lambda: unfinished(rig) == 4)
    rig.redis.kill()
    refused = 'fabric_http_errors_total{status="503"}'
    until(lambda: refused in httpx2.get(f"{second.url}/metrics", timeout=None).text)  # a call tried to move
    rig.redis.start()
    rig.worker(engine, "--capability", "gpu")
    assert [read(answer.result(60)).tokens for answer in answers] == [16] * 4
    assert engine.stats().requests == 4


async def test_the_transport_keeps_the_jobs_of_readers_that_pause_but_not_of_dropped_streams(rig, engine):
    run(rig, "configure", "--caller-grace", 6)
    doomed, other = rig.gateway(), rig.gateway()
    engine.inject("hold", after=5, times=4)
    with official(openai, doomed.url, other.url) as blocking:
        async with official(openai, doomed.url, other.url, asynchronous=True) as client:
            kept = create(blocking, stream=True), await create(client, stream=True)
            dropped = [create(blocking, stream=True), await create(client, stream=True)]
            await eventually(lambda: engine.stats().held == 4)
            doomed.kill()
            await asyncio.sleep(wire.HEARTBEAT_SECONDS)  # so that the kept jobs would be cancelled no later
            dropped.clear()
            gc.collect()
            await eventually(lambda: engine.stats().aborted >= 2)
            engine.release()
            answers = "".join(map(delta, kept[0])), "".join([delta(event) async for event in kept[1]])
    assert [read(answer).tokens for answer in answers] == [16, 16]
    assert (engine.stats().requests, engine.stats().aborted) == (4, 2)


def test_a_lost_job_is_an_error_of_the_api_through_the_transport(rig, engine, threads):
    doomed, other = rig.gateway(), rig.gateway()
    engine.inject("hold", after=5, times=4)
    with contextlib.ExitStack() as stack:
        streams = []
        for library, call, _, _ in APIS.values():
            client = stack.enter_context(official(library, doomed.url, other.url))
            streams.append(call(client, stream=True))
        unary = threads.submit(create, stack.enter_context(official(openai, doomed.url, other.url)))
        until(lambda: engine.stats().held == 4)
        httpx2.get(f"{doomed.url}/v1/models", timeout=None)  # by when it has confirmed the unary job
        doomed.freeze()
        rig.redis.client.flushall()
        doomed.kill()
        for stream in streams:
            try:
                ending = list(stream)[-1]
            except Exception as error:
                ending = error
            assert "The job is gone" in str(ending)
        with pytest.raises(openai.APIStatusError, match="The job is gone") as caught:
            unary.result()
    assert (caught.value.status_code, caught.value.code) == (502, "stream_interrupted")
