"""What the client sent is what the engine reads, and what the engine said is what the client reads."""

import codecs
import gzip
import http.client
import json
import random
import zlib

import anthropic
import openai
import pytest

from fabric import zstd
from fabric.testing import read
from tests.gateway.web import CHAT, DONE, ONCE, SSE, chat, data, delta, form, reply_on, streamed, text, typed

NAMES = ["m", "org/name:latest", "two words", "{braces}", "modèle-模型"]
SITE = {
    "engine": {"models": NAMES, "kind": "ollama"},
    "worker": ["--capacity", 8],
    "gateway": ["--keep-alive", 0.1],
}

NOISE = random.Random(1).randbytes(300_000)
ANSWER = b'{ "choices": [{"finish_reason": "odd"}], "data": [{"embedding": "AACAPw=="}], "new": 1.50 }\n'
JSON_ROUTES = [
    *(f"/v1/{route}" for route in ("chat/completions", "completions", "embeddings", "rerank", "responses")),
    *(f"/v1/{route}" for route in ("messages", "messages/count_tokens", "moderations", "images/generations")),
    "/score",
]

RESPONSE = [
    typed("response.created", sequence_number=0, response={"id": "r1", "status": "in_progress"}),
    typed("response.output_text.delta", sequence_number=1, delta="Hel"),
    typed("response.output_text.delta", sequence_number=2, delta="lo"),
]
MESSAGE = [
    typed("message_start", message={"id": "m1", "content": [], "usage": {"input_tokens": 3}}),
    typed("ping"),
    typed("content_block_start", index=0, content_block={"type": "text", "text": ""}),
    typed("content_block_delta", index=0, delta={"type": "text_delta", "text": "Hello"}),
]


@pytest.mark.parametrize("route", JSON_ROUTES)
def test_a_json_route_passes_bytes_both_ways(web, engine, route):
    body = '{"unheard_of": [1.0, 1e3, "é\\u00e9"],\n "model":"m"}'.encode()
    engine.reply(ANSWER, content_type="application/json; charset=utf-8")
    call = web.post(body, {"Content-Type": "application/json"}, path=route)
    assert (call.status, call.body) == (200, ANSWER)
    assert call.headers["Content-Type"] == "application/json; charset=utf-8"
    assert call.job.startswith("job-") and call.headers["X-Request-Id"] == call.job
    assert (engine.requests()[-1].route, engine.requests()[-1].body) == (route, body)


@pytest.mark.parametrize("more", [{}, {"stream": True}, {"stream": False}])
def test_speech_is_binary(web, engine, more):
    engine.reply(NOISE[:1000], NOISE[1000:], content_type="audio/mpeg")
    call = web.post({"model": "m", "input": "hi", **more}, path="/v1/audio/speech")
    assert (call.status, call.headers["Content-Type"], call.body) == (200, "audio/mpeg", NOISE)


def test_speech_streams_without_being_asked_to(web, engine):
    engine.reply(b"abc", b"def", content_type="audio/pcm")
    engine.inject("hold", after=1)
    call = web.start({"model": "m", "input": "hi"}, path="/v1/audio/speech")
    assert (call.response.read(3), call.headers["X-Request-Id"]) == (b"abc", call.job)
    engine.release()
    assert call.body == b"def"


@pytest.mark.parametrize("route", ["audio/translations", "images/edits", "images/variations"])
def test_the_other_uploads_are_passed_on(web, engine, route):
    body, headers = form(file=NOISE, model=b"m")
    engine.reply(b"not JSON", content_type="text/plain")
    assert web.post(body, headers, path=f"/v1/{route}").body == b"not JSON"
    assert (engine.requests()[-1].route, engine.requests()[-1].body) == (f"/v1/{route}", body)


def test_half_an_emoji_is_for_the_engine_to_judge(web, engine):
    asked = chat("cut off at \ud83d")
    for body in (
        json.dumps(asked).encode(),
        json.dumps(asked, ensure_ascii=False).encode(errors="surrogatepass"),
    ):
        engine.reply(ANSWER)
        assert web.post(body).body == ANSWER
        assert engine.requests()[-1].body == body


def test_speech_as_events_arrives_as_it_comes(web, engine):
    said = [data({"type": "speech.audio.delta", "audio": "AAAA"}), data({"type": "speech.audio.done"})]
    engine.reply(*said)
    engine.inject("hold", after=1)
    call = web.start({"model": "m", "input": "hi", "stream_format": "sse"}, path="/v1/audio/speech")
    assert call.take(1)[0].json["audio"] == "AAAA"
    engine.release()
    assert [event.json["type"] for event in call.events] == ["speech.audio.done"]


@pytest.mark.parametrize(
    ("fields", "content_type", "said"),
    [
        ({}, "application/json", b'{"text": "hi"}'),
        ({"response_format": b"srt"}, "text/plain; charset=utf-8", b"1\n00:00:00,000 --> 00:00:01,000\nhi\n"),
        ({"stream": b"true"}, SSE, data({"type": "transcript.text.done", "text": "hi"})),
    ],
)
def test_a_transcription_is_multipart(web, engine, fields, content_type, said):
    decoy = b'\r\nContent-Disposition: form-data; name="model"\r\n\r\nother\r\n'
    body, headers = form(file=NOISE + decoy, model=b"m", **fields)
    engine.reply(said, content_type=content_type)
    call = web.post(body, headers, path="/v1/audio/transcriptions")
    assert (call.status, call.headers["Content-Type"]) == (200, content_type)
    assert call.body.replace(b": keep-alive\n\n", b"") == said
    assert engine.requests()[-1].body == body
    assert engine.requests()[-1].headers["content-type"] == headers["Content-Type"]


def test_openais_client_uploads_and_downloads_audio(site, web, engine):
    client = web.openai()
    engine.reply(b'{"text": "heard"}')
    assert client.audio.transcriptions.create(model="m", file=("é.wav", NOISE)).text == "heard"
    assert NOISE in engine.requests()[-1].body
    engine.reply(NOISE, content_type="audio/wav")
    assert client.audio.speech.create(model="m", voice="alloy", input="hi").content == NOISE


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("status", "content_type", "said"),
    [
        (400, "application/json; charset=utf-8", b'{"object": "error", "message": "too long"}'),
        (422, "text/plain", b"no \xff"),
        (429, "application/json", b'{"error": {"message": "busy"}}'),
        (500, "text/html", b"<h1>Oops</h1>"),
    ],
)
def test_an_engines_error_is_returned_as_it_came(web, engine, stream, status, content_type, said):
    engine.reply(said, status=status, content_type=content_type)
    call = web.post(chat(stream=stream), ONCE)
    assert (call.status, call.headers["Content-Type"], call.body) == (status, content_type, said)
    assert call.job


def test_a_success_keeps_its_status(web, engine):
    engine.reply(ANSWER, status=201)
    assert web.post(chat()).status == 201


def test_bodies_as_clients_really_send_them(web, engine):
    body = json.dumps(chat()).encode()
    for sent, headers in [
        (body, {"Content-Type": "application/x-www-form-urlencoded"}),  # curl -d
        (codecs.BOM_UTF8 + body, {}),
        (iter([body[:9], body[9:]]), {}),  # chunked
        (gzip.compress(body), {"Content-Encoding": "gzip"}),
        (gzip.compress(body[:9]) + gzip.compress(body[9:]), {"Content-Encoding": "GZIP"}),
        (zlib.compress(body), {"Content-Encoding": "deflate"}),
        (zlib.compress(body, wbits=-15), {"Content-Encoding": "deflate"}),
        (zstd.compress(body), {"Content-Encoding": "zstd"}),
        ((bytes([byte]) for byte in zstd.compress(body)), {"Content-Encoding": "zstd"}),
    ]:
        assert web.post(sent, headers).status == 200
        assert engine.requests()[-1].body == body
        assert engine.requests()[-1].headers["content-type"] == "application/json"


def test_a_client_that_expects_100_continue_gets_it(web):
    body = json.dumps(chat()).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: {len(body)}\r\n\r\n"
    connection = web.raw(head.encode())
    assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.sendall(body)
    assert reply_on(connection)[0] == 200


def test_an_http_1_0_stream_is_not_chunked(web):
    """This is how nginx speaks to what is behind it, unless told otherwise."""
    body = json.dumps(streamed()).encode()
    connection = web.raw(f"POST {CHAT} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
    with connection.makefile("rb") as reply:
        head, _, stream = reply.read().partition(b"\r\n\r\n")
    assert b"chunked" not in head
    assert stream.startswith(b"data: ") and stream.endswith(DONE)


def test_the_models_are_listed_and_answer_under_any_name(site, web):
    client = web.openai()
    assert web.get("/v1/models").json["object"] == "list"
    assert [model.id for model in client.models.list()] == sorted(NAMES)
    for name in [*NAMES, "org/name"]:
        assert client.models.retrieve(name).id in (name, f"{name}:latest")
        assert read(client.chat.completions.create(**chat(model=name)).choices[0].message.content).tokens
    assert web.get("/v1/models/org/name:latest").json["id"] == "org/name:latest"
    assert web.get("/v1/models/nothing").problem == (404, "unknown_model")


def test_anthropics_client_lists_the_models(site, web):
    client = site.rig.own(anthropic.Anthropic(base_url=web.url, api_key="-", max_retries=0))
    listed = [(model.type, model.display_name, model.created_at.year) for model in client.models.list()]
    assert listed == [("model", name, 1970) for name in sorted(NAMES)]


def test_the_official_clients_do_not_repeat_a_job_that_has_had_its_attempts(site, web, engine):
    engine.reply(b'{"error": "broken"}', status=500, times=6)
    before = engine.stats().requests
    with pytest.raises(openai.InternalServerError) as raised:
        web.openai().with_options(max_retries=2).chat.completions.create(**chat(), extra_headers=ONCE)
    assert raised.value.request_id.startswith("job-")
    client = site.rig.own(anthropic.Anthropic(base_url=web.url, api_key="-"))
    with pytest.raises(anthropic.InternalServerError):
        client.messages.create(**chat(max_tokens=5), extra_headers=ONCE)
    assert engine.stats().requests == before + 2


def test_each_job_option_is_a_header(web):
    headers = {
        "X-Fabric-Priority": "-7",
        "x-fabric-tenant": "acme",
        "X-FABRIC-KEEP": "60",
        "X-Fabric-Timeout": "600.5",
        "X-Fabric-Queue-Timeout": "600",
        "X-Fabric-Max-Attempts": "2",
        "X-Fabric-Session": "s",
        "X-Fabric-Preemptible": "true",
        "X-Fabric-Hold": "False",
        "X-Fabric-Linger": "600",
    }
    job = web.get(f"/v1/jobs/{web.post(chat(), headers).job}").json
    assert (job["priority"], job["tenant"], job["state"]) == (-7, "acme", "done")

    waiting = web.post(chat(), {"X-Fabric-Requires": "gpu, big ", "Prefer": "respond-async"})
    assert web.delete(f"/v1/jobs/{waiting.job}").json["requires"] == ["big", "gpu"]


def test_a_connection_stays_open_after_a_stream_and_after_an_error(web, engine):
    first = web.post(streamed())
    assert first.body.endswith(DONE)
    engine.inject("error", after=2, status=400)
    assert "error" in web.post(streamed(), on=first).events[-1].json
    assert web.post(chat(model="nothing"), on=first).status == 404
    assert web.post(chat(), on=first).status == 200
    assert read(text(web.post(streamed(), on=first).events)).tokens == 8


def test_a_silence_carries_comments_and_no_event_has_an_id(site, web, engine):
    engine.inject("hold", after=2)
    call = web.start(streamed())
    seen = call.take(3)
    assert [call.line() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
    engine.release()
    seen += call.events
    assert read(text(seen)).tokens == 8
    assert {event.id for event in seen} == {None}


def test_the_status_line_waits_for_the_first_output(web, engine):
    """Several keep-alive periods pass before the job fails."""
    engine.inject("hold")
    assert web.post(streamed(), {"X-Fabric-Timeout": "0.5"}).problem == (504, "job_timeout")


def test_a_binary_stream_gets_no_comments_and_is_cut_if_it_fails(site, web, engine):
    engine.reply(b"abc", b"def", content_type="audio/pcm")
    engine.inject("hold", after=1)
    call = web.start({"model": "m", "stream": True}, path="/v1/audio/speech")
    assert call.response.read(3) == b"abc"
    engine.inject("hold", after=1)
    clock = web.start(streamed())
    while clock.line() != b": keep-alive\n":
        pass
    web.delete(f"/v1/jobs/{call.job}")
    with pytest.raises(http.client.IncompleteRead, match=r"\(0 bytes"):
        call.response.read()


@pytest.mark.parametrize(
    ("route", "said"),
    [
        ("responses", [*RESPONSE, typed("response.completed", response={"status": "completed"})]),
        ("responses", [*RESPONSE, typed("response.incomplete", response={"status": "incomplete"})]),
        ("messages", [*MESSAGE, typed("message_stop")]),
    ],
)
def test_a_dialects_own_end_is_the_end(web, engine, route, said):
    engine.reply(*said, content_type=SSE)
    call = web.post(streamed(), path=f"/v1/{route}")
    assert (call.status, call.body.replace(b": keep-alive\n\n", b"")) == (200, b"".join(said))


@pytest.mark.parametrize(
    ("route", "before", "error"),
    [
        ("responses", RESPONSE, typed("response.failed", response={"error": {"code": "invalid_prompt"}})),
        ("responses", RESPONSE, typed("error", code="context_length_exceeded", message="long")),
        ("messages", MESSAGE, typed("error", error={"type": "invalid_request_error", "message": "no"})),
        ("chat/completions", [delta(content="a")], data({"error": {"code": 400, "message": "no"}})),
    ],
)
def test_the_callers_error_is_the_engines_own_event_or_else_the_status(web, engine, route, before, error):
    engine.reply(*before, error, content_type=SSE)
    call = web.post(streamed(), path=f"/v1/{route}")
    assert (call.status, call.body.replace(b": keep-alive\n\n", b"")) == (200, b"".join([*before, error]))

    engine.reply(error, content_type=SSE)
    call = web.post(streamed(), path=f"/v1/{route}")
    assert (call.status, call.json) == (400, json.loads(error.partition(b"data: ")[2]))


@pytest.mark.parametrize("ending", [b"", typed("error", error={"type": "overloaded_error"})])
def test_a_broken_answer_raises_in_each_dialects_own_client(site, web, engine, ending):
    engine.reply(*RESPONSE, ending, content_type=SSE, times=2)
    last = web.post(streamed(), ONCE, path="/v1/responses").events[-1]
    assert (last.name, last.json["code"], last.json["sequence_number"]) == ("error", "stream_interrupted", 3)
    client = web.openai()
    with pytest.raises(openai.APIError) as raised:
        list(client.responses.create(model="m", input="hi", stream=True, extra_headers=ONCE))
    assert raised.value.code == "stream_interrupted"

    engine.reply(*MESSAGE, ending, content_type=SSE)
    client = site.rig.own(anthropic.Anthropic(base_url=web.url, api_key="-", max_retries=0))
    with pytest.raises(anthropic.APIStatusError) as raised:
        list(client.messages.create(**streamed(), extra_headers=ONCE))
    assert raised.value.body["error"]["code"] == "stream_interrupted"
    assert engine.requests()[-1].headers["anthropic-version"]


def test_the_gateways_own_errors_suit_anthropics_client(web):
    reply = web.post(chat(model="nothing"), path="/v1/messages").json
    assert (reply["type"], reply["error"]["type"]) == ("error", "not_found_error")
