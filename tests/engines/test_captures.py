"""What real servers sent, however the network cuts it up."""

import json
from random import Random

import pytest

from fabric.protocol import routes
from tests import captures
from tests.engines.scripted import ASKS_USAGE, CLOSE, HANG, answer_in, attempt, cut, payloads, reply

EVERY = captures.every()
STREAMS = [c for c in EVERY if c.streamed and c.status == 200 and not c.name.startswith("died")]
CHATS = [c for c in STREAMS if c.route == routes.CHAT]


async def play(server, engine, capture, steps, **call):
    server.replies.append(steps)
    return await attempt(engine, capture.request, capture.route, **call)


def recorded(capture, body=None):
    steps = [capture.body if body is None else body, *[CLOSE] * capture.cut]
    return reply(*steps, content_type=capture.content_type, status=capture.status)


@pytest.mark.parametrize("capture", EVERY, ids=str)
async def test_a_reply_passes_unchanged_or_is_the_error_that_it_was(server, engine, capture):
    output = await play(server, engine, capture, recorded(capture))
    assert json.loads(server.requests[0].body) in (capture.request, capture.request | ASKS_USAGE)
    if capture.status != 200:
        upstream_error = output.result.upstream_error
        kind, status = ("denied", 502) if capture.status == 404 else ("rejected", capture.status)
        assert (output.kind, output.head) == (kind, None)
        assert (upstream_error.status, upstream_error.content_type) == (status, capture.content_type)
        assert upstream_error.body == capture.body
        return
    assert (output.data, output.head.content_type) == (capture.body, capture.content_type)
    if capture.name.startswith("died"):
        assert (output.kind, output.resume) == ("crashed" if capture.cut else "failed", "either")
    else:
        assert output.kind == "done"
        assert output.result.input_tokens > 0


@pytest.mark.parametrize("capture", EVERY, ids=str)
async def test_cut_at_random_bytes_it_gives_the_same(server, engine, capture):
    whole = await play(server, engine, capture, recorded(capture))
    random = Random(str(capture))
    raw = b"".join(step for step in recorded(capture) if step is not CLOSE)
    for pieces in (2, 5, 20, 100):
        steps = [*cut(raw, random, pieces), *[CLOSE] * capture.cut]
        assert await play(server, engine, capture, steps) == whole


@pytest.mark.parametrize("capture", [c for c in EVERY if c.status == 200 and not c.streamed], ids=str)
@pytest.mark.parametrize("end", [[], [CLOSE]], ids=["clean", "broken"])
async def test_part_of_a_document_is_never_a_success(server, engine, capture, end):
    for size in Random(str(capture)).sample(range(len(capture.body.rstrip())), 8):
        steps = reply(capture.body[:size], *end, content_type=capture.content_type)
        output = await play(server, engine, capture, steps)
        assert (output.kind, output.data) == ("crashed" if end else "failed", b"")


@pytest.mark.parametrize("capture", STREAMS, ids=str)
@pytest.mark.parametrize("end", [[], [CLOSE]], ids=["clean", "broken"])
async def test_a_stream_that_ends_early_gives_whole_events_and_no_success(server, engine, capture, end):
    last_word = max(capture.body.rfind(key) for key in (b'"content":"', b'"text":"', b'"arguments":"'))
    body = {name: value for name, value in capture.request.items() if name != "max_tokens"}
    for size in Random(str(capture)).sample(range(last_word), 8):
        server.replies.append(reply(capture.body[:size], *end))
        output = await attempt(engine, body, capture.route)
        assert output.kind in ("failed", "crashed")
        assert capture.body.startswith(output.data), size
        assert output.data[-2:] in (b"", b"\n\n")


@pytest.mark.parametrize("capture", [c for c in CHATS if c.request.get("temperature") == 0], ids=str)
async def test_replayed_after_any_event_it_is_the_same_answer(server, connect, capture):
    engine, events = await connect(continuation="off"), capture.body.split(b"\n\n")
    whole, first_id = answer_in(capture.body), payloads(capture.body)[0]["id"]
    again = capture.body.replace(first_id.encode(), b"another")
    for count in range(2, len(events) - 1):
        delivered = b"\n\n".join([*events[:count], b""])
        server.replies.clear()
        output = await play(server, engine, capture, reply(again), delivered=delivered)
        stream = delivered + output.data
        joined = answer_in(stream)
        assert output.kind == "done"
        assert (joined.text, joined.tool_calls) == (whole.text, whole.tool_calls)
        assert joined.finish_reason == whole.finish_reason
        assert {payload["id"] for payload in payloads(stream)} == {first_id}
        assert stream.count(b"[DONE]") == 1


@pytest.mark.parametrize("capture", [c for c in CHATS if c.name == "chat_stream"], ids=str)
async def test_a_whole_answer_does_not_wait_for_the_connection(server, engine, capture):
    output = await play(server, engine, capture, reply(capture.body, HANG))
    assert (output.kind, output.data) == ("done", capture.body)
    assert answer_in(output.data).text.startswith("The capital of France is Paris.")
    assert output.result.output_tokens == payloads(capture.body)[-1]["usage"]["completion_tokens"]
