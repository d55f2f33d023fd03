"""The official clients, through the resuming transports."""

import asyncio
import json

import anthropic
import httpx2
import openai
import pytest

from fabric.testing import read
from fabric.transport import AsyncResumingTransport, ResumingTransport
from tests.support import eventually, free_port, until

HI = [{"role": "user", "content": "hi"}]
CHAT = {"model": "m", "messages": HI, "max_tokens": 16}


def official(library, *urls, asynchronous=False, **options):
    """With no retries of its own, so that only the transport can save a call."""
    if asynchronous:
        http = library.DefaultAsyncHttpxClient(transport=AsyncResumingTransport(urls))
    else:
        http = library.DefaultHttpxClient(transport=ResumingTransport(urls))
    name, base = ("OpenAI", f"{urls[0]}/v1") if library is openai else ("Anthropic", urls[0])
    kind = getattr(library, "Async" * asynchronous + name)
    return kind(base_url=base, api_key="-", http_client=http, max_retries=0, **options)


# For each API: its library, how it is called, the text of an event, and the text of a whole reply.
APIS = {
    "chat": (
        openai,
        lambda client, **more: client.chat.completions.create(**CHAT, **more),
        lambda event: "".join(choice.delta.content or "" for choice in event.choices),
        lambda reply: reply.choices[0].message.content,
    ),
    "responses": (
        openai,
        lambda client, **more: client.responses.create(model="m", input="hi", max_output_tokens=16, **more),
        lambda event: event.delta if event.type == "response.output_text.delta" else "",
        lambda reply: reply.output_text,
    ),
    "messages": (
        anthropic,
        lambda client, **more: client.messages.create(**CHAT, **more),
        lambda event: event.delta.text if event.type == "content_block_delta" else "",
        lambda reply: reply.content[0].text,
    ),
}


@pytest.fixture
def client(gateway, engine):
    with official(openai, gateway.url) as client:
        yield client


@pytest.mark.parametrize("api", APIS)
async def test_every_kind_of_call_goes_on_when_its_gateway_is_killed(api, doomed, gateway, engine):
    library, create, delta, text = APIS[api]
    engine.inject("hold", after=5, times=4)

    async def read_async(client):
        return "".join([delta(event) async for event in await create(client, stream=True)])

    async def ask_async(client):
        return text(await create(client))

    with official(library, doomed.url, gateway.url) as blocking:
        async with official(library, doomed.url, gateway.url, asynchronous=True) as client:
            calls = asyncio.gather(
                asyncio.to_thread(lambda: "".join(map(delta, create(blocking, stream=True)))),
                asyncio.to_thread(lambda: text(create(blocking))),
                read_async(client),
                ask_async(client),
            )
            await eventually(lambda: engine.stats().held == 4)
            doomed.kill()
            engine.release()
            assert [read(answer).tokens for answer in await calls] == [16] * 4
    assert engine.stats().requests == 4


def test_a_stream_goes_on_however_its_gateway_fails(doomed, gateway, engine, break_it):
    _, create, delta, _ = APIS["chat"]
    engine.inject("hold", after=5)
    with official(openai, doomed.url, gateway.url) as client, create(client, stream=True) as stream:
        events = [next(stream) for _ in range(3)]
        break_it()
        engine.release()
        assert (read("".join(map(delta, [*events, *stream]))).tokens, engine.stats().requests) == (16, 1)


def test_a_request_whose_reply_is_lost_runs_once_and_is_then_deleted(pool, gateway, engine):
    proxy = pool.proxy(gateway.port)
    lost = proxy.swallow_reply(b"POST /v1/chat")
    with official(openai, f"http://127.0.0.1:{proxy.port}", gateway.url) as client:
        reply = client.chat.completions.create(**CHAT)
    assert (lost.is_set(), read(reply.choices[0].message.content).tokens, engine.stats().requests) == (
        True,
        16,
        1,
    )
    until(lambda: httpx2.get(f"{gateway.url}/v1/jobs/{reply._request_id}").status_code == 404, timeout=20)


def test_closing_a_stream_cancels_its_job(client, engine):
    engine.inject("hold", after=2)
    with client.chat.completions.create(**CHAT, stream=True) as stream:
        next(stream)
    until(lambda: engine.stats().aborted, timeout=20)


@pytest.mark.parametrize("streamed", [False, True])
async def test_cancelling_a_task_cancels_its_job(gateway, engine, streamed):
    engine.inject("hold", after=2)

    async def ask():
        async with official(anthropic, gateway.url, asynchronous=True) as client:
            async for _ in await client.messages.create(**CHAT, stream=streamed):
                pass

    task = asyncio.create_task(ask())
    await eventually(lambda: engine.stats().held)
    task.cancel()
    await eventually(lambda: engine.stats().aborted, timeout=20)


def test_the_clients_timeout_holds_in_spite_of_heartbeats(pool, client):
    with pytest.raises(openai.APITimeoutError):
        client.chat.completions.create(**CHAT, timeout=2.5, extra_headers={"X-Fabric-Requires": "tpu"})
    until(lambda: not any(model.queued for model in pool.fleet().models), timeout=20)


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("fault", ["unknown model", "refusal", "timeout", "error event"])
def test_an_error_is_the_same_as_with_no_transport(gateway, engine, route, streamed, fault):
    if fault == "refusal":
        engine.reply('{"error": {"message": "too long"}}', status=400, times=2)
    if fault == "error event":
        engine.inject("error", after=3, status=400, times=2)
    body = {**CHAT, "input": "hi", "stream": streamed, "model": "x" if fault == "unknown model" else "m"}
    headers = {"X-Fabric-Requires": "tpu", "X-Fabric-Queue-Timeout": "0.01"} if fault == "timeout" else {}

    def ending(transport):
        with httpx2.Client(transport=transport, timeout=None) as http:
            reply = http.post(gateway.url + route, json=body, headers=headers)
        shown = [reply.headers.get(name) for name in ("Content-Type", "X-Should-Retry")]
        return reply.status_code, shown, reply.text.strip().rpartition("\n\n")[2]

    expected = ending(httpx2.HTTPTransport())
    assert "error" in expected[2]
    assert ending(ResumingTransport(gateway.url)) == expected


def test_audio_goes_on_byte_for_byte(doomed, gateway, engine):
    engine.reply(b"RIFF\xff", b"\n\n\x00", content_type="audio/wav")
    engine.inject("hold", after=1)
    with (
        official(openai, doomed.url, gateway.url) as client,
        client.audio.speech.with_streaming_response.create(model="m", voice="v", input="hi") as reply,
    ):
        parts = reply.iter_bytes()
        first = next(parts)
        doomed.kill()
        engine.release()
        assert (first + b"".join(parts), reply.headers["Content-Type"]) == (b"RIFF\xff\n\n\x00", "audio/wav")


def test_a_form_is_sent_again_and_other_requests_go_to_a_live_gateway(gateway, engine):
    engine.reply(json.dumps({"text": "heard"}))
    dead = f"http://127.0.0.1:{free_port()}/llm"
    with official(openai, dead, gateway.url) as client:
        assert [model.id for model in client.models.list()] == ["e", "m"]
    with official(openai, dead, gateway.url) as client:
        assert client.audio.transcriptions.create(model="m", file=b"RIFF\xff").text == "heard"
    assert b"RIFF\xff" in engine.requests()[0].body


def test_with_no_gateway_the_client_raises_its_own_error():
    with (
        official(openai, f"http://127.0.0.1:{free_port()}") as client,
        pytest.raises(openai.APIConnectionError),
    ):
        client.chat.completions.create(**CHAT)
