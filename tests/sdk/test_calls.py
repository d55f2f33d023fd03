"""generate, embed, request, available and workers."""

import base64
import json
import struct
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import redis.asyncio

import fabric
from fabric.core.session import Session
from fabric.testing import read
from tests.support import until


def test_generate_gives_the_whole_answer_and_who_made_it(client, engine):
    result = client.generate("Why?", model="m", max_tokens=5)
    assert read(result.text).tokens == result.usage.output_tokens == 5
    assert read(result.text).answers("Why?")
    assert (result.model, result.provider, result.worker, result.attempts) == ("m", "vllm", "w", 1)
    assert (result.reasoning, result.tool_calls, result.finish_reason) == ("", [], "length")
    assert result.usage.input_tokens == result.raw["usage"]["prompt_tokens"] > 0
    messages = [{"role": "user", "content": "Why?"}]
    assert engine.requests()[0].json == {"model": "m", "messages": messages, "max_tokens": 5}


async def test_the_async_client_has_the_same_calls(aclient):
    assert read((await aclient.generate("hi", model="m", max_tokens=3)).text).tokens == 3
    assert len((await aclient.embed(["a", "b"], model="e")).vectors) == 2
    assert len((await aclient.request("/v1/embeddings", {"input": "a"}, model="e"))["data"]) == 1
    assert await aclient.available("m")
    assert [worker.name for worker in await aclient.workers()] == ["w"]


def test_job_options_stay_out_of_the_body_and_all_else_goes_in(client, engine):
    history = [{"role": "user", "content": [{"type": "text", "text": "é"}], "name": "x"}]
    extra = {"priority": 7, "odd": {"a": None}}
    client.generate(history, model="m", system="Be brief", priority=1, tenant="t", top_k=3, extra_body=extra)
    messages = [{"role": "system", "content": "Be brief"}, *history]
    assert engine.requests()[0].json == {"model": "m", "messages": messages, "top_k": 3, **extra}


@pytest.mark.parametrize(
    ("default", "given", "sent"),
    [(None, None, None), (None, False, False), (True, False, False), (False, None, False)],
)
def test_hold_false_is_a_choice_and_none_is_not(pool, engine, monkeypatch, default, given, sent):
    call = mock.create_autospec(Session.call, side_effect=Session.call)
    monkeypatch.setattr(Session, "call", call)
    with fabric.Client(pool.url, hold=default) as client:
        client.generate("hi", model="m", hold=given)
    _, _, options = call.call_args.args
    assert options.hold is sent
    assert "hold" not in engine.requests()[0].json


def test_json_is_short_for_a_response_format(client, engine):
    assert json.loads(client.generate("hi", model="m", json=True).text)
    client.generate("hi", model="m", json={"type": "object"})
    plain, strict = (request.json["response_format"] for request in engine.requests())
    assert plain == {"type": "json_object"}
    assert (strict["type"], strict["json_schema"]["schema"]) == ("json_schema", {"type": "object"})


def test_a_tool_call_can_go_back_into_the_conversation(client):
    ask = {"role": "user", "content": "hi"}
    result = client.generate([ask], model="m", tools=[{"type": "function", "function": {"name": "f"}}])
    (call,) = result.tool_calls
    assert call["function"]["name"] == "f"
    assert json.loads(call["function"]["arguments"])
    turn = {"role": "assistant", "content": None, "tool_calls": result.tool_calls}
    assert client.generate(
        [ask, turn, {"role": "tool", "tool_call_id": call["id"], "content": "1"}], model="m"
    )


def test_a_refusal_comes_back_as_it_was_and_is_not_retried(client, engine):
    body = '{"error": {"message": "context too long"}}'
    engine.reply(body, status=400)
    with pytest.raises(fabric.EngineError, match="context too long") as caught:
        client.generate("hi", model="m")
    assert (caught.value.status, caught.value.body, engine.stats().requests) == (400, body, 1)
    assert caught.value.job_id


def test_attempts_are_counted_and_limited(client, engine):
    engine.inject("status", status=500)
    assert client.generate("hi", model="m").attempts == 2
    engine.inject("status", status=503, times=None)
    with pytest.raises(fabric.EngineError) as caught:
        client.generate("hi", model="m", max_attempts=2)
    assert (caught.value.status, engine.stats().requests) == (503, 4)


def test_a_timeout_frees_the_slot(client, engine):
    engine.inject("hold")
    with pytest.raises(fabric.JobTimeout):
        client.generate("hi", model="m", timeout=0.5)
    until(lambda: engine.stats().running == 0)


def test_a_queue_timeout_says_what_the_job_waited_for(client):
    with pytest.raises(fabric.JobTimeout, match="tpu"):
        client.generate("hi", model="m", requires=["tpu"], queue_timeout=0.2)


def test_an_idempotency_key_gives_the_same_job(client, engine, transport):
    first = client.generate("hi", model="m", top_k=1, top_p=1, idempotency_key=transport)
    second = client.generate("hi", model="m", top_p=1, top_k=1, idempotency_key=transport)
    assert (first.job_id, first.text, engine.stats().requests) == (second.job_id, second.text, 1)
    with pytest.raises(fabric.InvalidRequest):
        client.generate("something else", model="m", idempotency_key=transport)


def test_an_idempotency_key_is_free_again_after_a_failure(client, engine, transport):
    engine.inject("status", status=400)
    with pytest.raises(fabric.EngineError):
        client.generate("hi", model="m", idempotency_key=f"again {transport}")
    assert client.generate("hi", model="m", idempotency_key=f"again {transport}").text


def test_threads_share_a_client(client):
    prompts = [f"prompt {n}" for n in range(64)]
    with ThreadPoolExecutor(16) as threads:
        results = threads.map(lambda prompt: client.generate(prompt, model="m"), prompts)
    assert all(read(result.text).answers(prompt) for result, prompt in zip(results, prompts, strict=True))


def test_embed_takes_one_text_or_any_iterable(client):
    both = client.embed(iter(["a", "b"]), model="e")
    assert client.embed("b", model="e").vectors == both.vectors[1:] != both.vectors[:1]
    assert (both.provider, both.worker) == ("vllm", "w")
    assert both.usage.input_tokens > 0


def test_embeddings_are_decoded_from_base64_and_put_in_order(client, engine):
    packed = base64.b64encode(struct.pack("<2f", 0.5, -2)).decode()
    reply = {"data": [{"index": 1, "embedding": packed}, {"index": 0, "embedding": [1.0, 2.0]}]}
    engine.reply(json.dumps(reply))
    result = client.embed(["a", "b"], model="e", encoding_format="base64")
    assert (result.vectors, result.raw) == ([[1, 2], [0.5, -2]], reply)


@pytest.mark.parametrize("data", [[], [{"embedding": []}], [{"embedding": "AAA="}], [{"embedding": None}]])
def test_an_empty_embedding_is_an_error(client, engine, data):
    engine.reply(json.dumps({"data": data}))
    with pytest.raises(fabric.EngineError):
        client.embed("a", model="e", max_attempts=1)


def test_request_sends_and_returns_json(client, engine):
    engine.reply('{"results": [1]}', route="/v1/rerank")
    assert client.request("/v1/rerank", {"model": "e", "query": "q"}, top_n=1, priority=2) == {"results": [1]}
    assert engine.requests()[0].json == {"model": "e", "query": "q", "top_n": 1}


def test_request_carries_megabytes_of_binary_both_ways(client, engine):
    audio = bytes(range(256)) * 20_000
    engine.reply(audio[::-1], content_type="audio/wav")
    assert client.request("/speak", audio, model="m", content_type="audio/flac") == audio[::-1]
    (sent,) = engine.requests()
    assert (sent.body, sent.headers["content-type"]) == (audio, "audio/flac")


def test_request_returns_an_empty_reply(client, engine):
    engine.reply(b"", content_type="text/plain")
    assert client.request("/speak", ["a"], model="m") == b""


@pytest.mark.parametrize(
    ("content_type", "pieces"),
    [
        ("application/x-ndjson", [b'{"a":1}\n', b'{"a"', b":2}\n"]),
        ("text/event-stream", [b"event: x\ndata: one\n\n", b": note\n\n", b"data: two\n\n"]),
        ("application/octet-stream", [b"\xff\x00", b"\r\n\r\n", b"\xfe"]),
    ],
)
def test_request_stream_passes_bytes_on_as_they_come(client, engine, content_type, pieces):
    engine.reply(*pieces, content_type=content_type)
    engine.inject("hold", after=1)
    with client.request_stream("/speak", {"text": "hi"}, model="m") as reply:
        assert (next(reply), reply.content_type) == (pieces[0], content_type)
        engine.release()
        assert b"".join(reply) == b"".join(pieces[1:])


def test_available_needs_the_model_and_every_capability(client):
    assert client.available() and client.available("m", requires=["gpu"])
    assert not client.available("other")
    assert not client.available("m", requires=["gpu", "tpu"])
    (worker,) = client.workers()
    assert (worker.name, worker.state, worker.capacity, worker.capabilities) == ("w", "ready", 4, ("gpu",))


def test_the_only_model_need_not_be_named_and_waits_for_its_workers(rig, transport):
    engine = rig.engine(models=["llama3:latest"])
    worker = rig.worker(engine)
    url = rig.url if transport == "redis" else rig.gateway().url
    with fabric.Client(url) as client, ThreadPoolExecutor() as threads:
        assert client.generate("hi").model == client.generate("hi", model="llama3").model == "llama3:latest"
        worker.terminate()
        until(lambda: not client.available("llama3"))
        waiting = threads.submit(client.generate, "hi")
        rig.worker(engine)
        assert waiting.result().text


def test_arguments_may_be_spelled_as_other_clients_have_them(url, engine):
    messages = [{"role": "user", "content": "hi"}]
    with fabric.Client(url=url, tenant="acme") as client:
        job = client.submit(messages=messages, model="m", requires="gpu", tenant=None, priority=None)
        assert read(job.result().text).answers("hi")
        assert (job.status().requires, job.status().tenant, job.status().priority) == (("gpu",), "acme", 0)
        assert client.available("m", requires="gpu") and not client.available("m", requires="tpu")


async def test_a_client_on_a_shared_caller_has_its_own_defaults(pool, engine):
    async with Session(pool.url) as caller:
        async with fabric.AsyncClient(caller, tenant="acme", priority=3) as client:
            job = await client.submit("hi", model="m", priority=4)
        status = await caller.status(job.id)
    assert (status.tenant, status.priority) == ("acme", 4)


@pytest.mark.standalone
async def test_your_own_connection_is_left_open(pool, engine):
    async with redis.asyncio.from_url(pool.url) as mine:
        before = await mine.client_id()
        async with fabric.AsyncClient(redis=mine, name="my-app") as client:
            assert (await client.generate("hi", model="m")).text
            assert any("my-app" in entry["name"] for entry in await mine.client_list())
        assert await mine.client_id() == before
