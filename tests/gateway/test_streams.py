"""Awkward streams from an engine, as the gateway's client gets them."""

import json

import openai
import pytest

from fabric.testing import read
from tests.gateway.web import DETACH, DONE, ONCE, SSE, chat, data, delta, events, payloads, streamed, text

STOP = delta("stop")
USAGE = {"usage": {"prompt_tokens": 2, "completion_tokens": 3}}
TIDY = delta(content="né") + delta(content="😀") + STOP + DONE


def call(index, arguments):
    return delta(tool_calls=[{"index": index, "function": {"arguments": arguments}}])


WHOLE = {
    "a byte at a time": [bytes([byte]) for byte in TIDY],
    "all in one read": [TIDY],
    "an event of 2 MB": [delta(content="a"), delta(content="é" * 2**20), STOP, DONE],
    "CRLF": [TIDY.replace(b"\n", b"\r\n")],
    "comments and names": [b": hello\n\n", TIDY.replace(b"data: {", b": note\nevent: message\ndata: {")],
    "no space": [TIDY.replace(b"data: ", b"data:")],
    "several data lines": [TIDY.replace(b', "choices"', b',\ndata: "choices"')],
    "text like syntax": [delta(content=t) for t in ("\u2028", "\n\ndata: [DONE]\n\n", '"error":')]
    + [STOP, DONE],
    "parallel tool calls": [call(0, '{"a"'), call(1, "{"), call(0, ":1}"), call(1, "}"), STOP, DONE],
    "choices that finish apart": [
        *(delta(content="a"), delta(index=1, content="b"), STOP),
        *(delta(index=1, content="c"), delta("length", index=1), DONE),
    ],
    "usage alone": [delta(content="a"), STOP, data({"choices": [], **USAGE}), DONE],
    "usage beside text": [delta("stop", content="a", beside=USAGE), DONE],
    "unknown fields": [
        delta(reasoning="r", reasoning_content="r", beside={"logprobs": [-0.10], "new": {"x": None}}),
        *(delta("unheard_of", content="a"), DONE),
    ],
}


@pytest.mark.parametrize("name", WHOLE)
def test_an_awkward_stream_is_unchanged(web, engine, name):
    said = b"".join(WHOLE[name])
    request = streamed(n=2) if name == "choices that finish apart" else streamed()
    request |= {"stream_options": {"include_usage": True}} if name == "usage alone" else {}
    engine.reply(*WHOLE[name], content_type=SSE, times=2)
    assert web.post(request, ONCE).body == said

    detached = web.post(request, ONCE | DETACH)
    assert payloads(detached.events) == payloads(events(said))
    assert payloads(web.follow(detached.job, detached.events[0].id).events) == payloads(events(said)[1:])


@pytest.mark.parametrize("after", [b"", DONE])
@pytest.mark.parametrize("code", [400, 500])
@pytest.mark.parametrize(
    "error",
    [
        b'data: {"error": {"code": %d, "message": "why"}}\n\n',
        b'data: {"object": "error", "code": %d, "message": "why"}\n\n',
        b'error: {"code": %d, "message": "why"}\n\n',
    ],
)
def test_an_error_event_in_any_form_is_one_that_clients_raise(web, engine, error, code, after):
    engine.reply(delta(content="a"), error % code, after)
    first, last = web.post(streamed(), ONCE).events
    assert text([first]) == "a"
    assert last.json["error"]["message"]
    assert "why" in last.json["error"]["message"] or code == 500

    engine.reply(error % code, after, content_type=SSE)
    refused = web.post(streamed(), ONCE)
    assert refused.status == code
    assert "why" in refused.json["error"]["message"]


def test_a_failed_attempt_is_made_good_unseen(web, engine):
    engine.inject("error", after=3)
    engine.inject("end", after=2)
    reply = web.post(streamed(10))
    assert read(text(reply.events)).tokens == 10
    assert reply.body.endswith(DONE) and b"error" not in reply.body


@pytest.mark.parametrize("said", [b"", DONE, delta(role="assistant") + DONE])
def test_a_stream_with_no_answer_is_no_success(web, engine, said):
    engine.reply(said, content_type=SSE)
    assert web.post(streamed(), ONCE).problem == (502, "engine_error")


@pytest.mark.parametrize("after", [b"", DONE])
def test_an_end_with_no_finish_reason_is_no_success(site, web, engine, after):
    engine.reply(delta(content="a"), after, times=2)
    reply = web.post(streamed(), ONCE)
    assert reply.events[-1].json["error"]["code"] == "stream_interrupted"
    assert b"[DONE]" not in reply.body
    client = web.openai()
    with pytest.raises(openai.APIError):
        list(client.chat.completions.create(**streamed(), extra_headers=ONCE))


def test_many_megabytes_pass_both_ways_while_another_stream_goes_on(site, web, engine):
    engine.inject("hold", after=2)
    other = web.start(streamed())
    seen = other.take(3)
    said = json.dumps({"data": [{"embedding": "AAAA" * 2**21}]}).encode()
    engine.reply(said)
    request = {"model": "m", "input": "x" * 2**23, "encoding_format": "base64"}
    large = web.start(request, path="/v1/embeddings")
    assert large.status == 200  # and its body is left unread for now
    engine.release()
    assert read(text(seen + other.events)).tokens == 8
    assert large.body == said
    assert engine.requests()[-1].json == request


def test_an_empty_embedding_is_an_error(web, engine):
    engine.reply(b'{"data": [{"embedding": []}]}')
    assert web.post(chat(), ONCE, path="/v1/embeddings").problem == (502, "engine_error")
