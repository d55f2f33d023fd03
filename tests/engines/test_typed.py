"""Streams of /v1/responses and /v1/messages, which end and fail by events of their own."""

import pytest

from fabric.protocol import routes
from tests import captures
from tests.engines.scripted import CLOSE, DONE, attempt, event, reply

NAMES = [f"{e}/{route}_stream" for e in ("llama-server", "ollama") for route in ("responses", "messages")]


def typed(kind, **fields):
    return b"event: %b\n" % kind.encode() + event({"type": kind, **fields})


def up_to(capture, marker):
    """The events before the first that holds the marker."""
    return capture.body[: capture.body.rindex(b"event: ", 0, capture.body.index(marker))]


def all_but_the_last(capture):
    return capture.body[: capture.body.rindex(b"event: ")]


async def play(server, engine, capture, *steps, **call):
    server.replies.append(reply(*steps))
    return await attempt(engine, capture.request, capture.route, **call)


@pytest.mark.parametrize("name", NAMES)
class TestRecorded:
    @pytest.fixture
    def capture(self, name):
        return captures.load(name)

    @pytest.mark.parametrize("end", [b"", DONE, CLOSE])
    async def test_only_the_closing_event_makes_it_whole(self, server, engine, capture, end):
        output = await play(server, engine, capture, all_but_the_last(capture), end)
        assert (output.kind, output.resume) == ("crashed" if end is CLOSE else "failed", "never")
        output = await play(server, engine, capture, capture.body, end)
        assert (output.kind, output.resume) == ("done", "finished")
        assert output.result.output_tokens == (10 if capture.route == routes.MESSAGES else 8)

    async def test_it_can_start_again_until_its_first_text(self, server, engine, capture):
        output = await play(server, engine, capture, up_to(capture, b'delta"'), CLOSE)
        assert (output.kind, output.data) == ("crashed", b"")

    async def test_with_hold_it_is_all_or_nothing(self, server, engine, capture):
        assert (await play(server, engine, capture, all_but_the_last(capture), CLOSE, hold=True)).data == b""
        output = await play(server, engine, capture, capture.body, hold=True)
        assert [data for data, _, _ in output.writes] == [capture.body]

    async def test_only_its_closing_events_were_missing(self, server, engine, capture):
        whole = await play(server, engine, capture, delivered=capture.body)
        assert (whole.kind, whole.data, server.requests) == ("done", b"", [])


TEXT = {
    routes.RESPONSES: typed("response.output_text.delta", delta='"type":"error"'),
    routes.MESSAGES: typed("content_block_delta", delta={"text": '"type":"error"'}),
}


@pytest.mark.parametrize(
    ("route", "end", "kind", "status"),
    [
        (routes.MESSAGES, typed("error", error={"type": "overloaded_error"}), "failed", 503),
        (routes.MESSAGES, typed("error", error={"type": "invalid_request_error"}), "rejected", 400),
        (routes.MESSAGES, event({"error": {"code": 500}}), "failed", 500),
        (routes.RESPONSES, typed("error", code="rate_limit_exceeded"), "failed", 429),
        (
            routes.RESPONSES,
            typed("response.failed", response={"error": {"code": "invalid_prompt"}}),
            "rejected",
            400,
        ),
        (routes.RESPONSES, typed("response.failed", response={"error": None}), "failed", 502),
        (routes.RESPONSES, typed("response.completed", response={"status": "failed"}), "failed", None),
        (routes.RESPONSES, typed("response.incomplete", response={"status": "incomplete"}), "done", None),
        (routes.MESSAGES, b"event: message_stop\ndata: {}\n\n", "done", None),
    ],
)
async def test_how_each_closing_event_ends_the_attempt(server, engine, route, end, kind, status):
    server.replies.append(reply(TEXT[route], end))
    output = await attempt(engine, {"model": "m", "stream": True}, route)
    upstream_error = output.result.upstream_error
    assert (output.kind, upstream_error and upstream_error.status) == (kind, status)
    assert output.data == TEXT[route] + (end if kind == "done" else b"")


async def test_usage_is_put_together_from_the_first_and_last_events(server, engine):
    start = typed("message_start", message={"usage": {"input_tokens": 2, "cache_read_input_tokens": 30}})
    delta = typed("message_delta", usage={"input_tokens": None, "output_tokens": 5})
    server.replies.append(reply(start, TEXT[routes.MESSAGES], delta, typed("message_stop")))
    result = (await attempt(engine, {"model": "m", "stream": True}, routes.MESSAGES)).result
    assert (result.input_tokens, result.output_tokens) == (32, 5)
