"""Real engines' replies reach the client as they would directly, wherever the reads cut them."""

import itertools
import random

import pytest

from fabric.protocol import routes
from tests import captures
from tests.gateway.web import DETACH, ONCE, events, payloads


def cut(body, seed):
    chance = random.Random(seed)
    places = sorted(chance.sample(range(1, len(body)), chance.randint(1, 30)))
    return [body[start:end] for start, end in itertools.pairwise([0, *places, len(body)])]


UNKNOWN_MODEL = captures.load("ollama/unknown_model")
PASSED_ON = [c for c in captures.every() if c.route in routes.STANDARD and str(c) != str(UNKNOWN_MODEL)]


def test_an_engine_that_lacks_the_model_is_at_fault_and_its_words_are_passed_on(own_site):
    site = own_site()
    site.engine.reply(UNKNOWN_MODEL.body, status=404, content_type=UNKNOWN_MODEL.content_type)
    call = site.web.post(UNKNOWN_MODEL.request | {"model": "m"})
    assert (call.status, call.body) == (502, UNKNOWN_MODEL.body)


@pytest.mark.parametrize("capture", PASSED_ON, ids=str)
def test_a_recorded_reply(web, engine, capture):
    for number, headers in enumerate([{}, {}, DETACH]):
        pieces = cut(capture.body, f"{capture} {number}")
        engine.reply(*pieces, status=capture.status, content_type=capture.content_type)
        if capture.cut:
            engine.inject("cut", after=len(pieces))
        request = capture.request | {"model": "m"}
        call = web.post(request, headers | ONCE, path=capture.route)

        sent = engine.requests()[-1].json
        sent.pop("return_token_ids", None)  # the worker's own additions, for resuming and for usage
        assert sent in (request, request | {"stream_options": {"include_usage": True}})
        assert (call.status, call.headers["Content-Type"]) == (capture.status, capture.content_type)
        if capture.name.startswith("died"):
            *seen, last = call.events
            said = [event for event in events(capture.body) if event.data != "[DONE]"]
            assert payloads(seen) == payloads(said)
            assert last.json["error"]["code"] == "stream_interrupted"
        elif headers and capture.streamed and capture.status == 200:
            assert payloads(call.events) == payloads(events(capture.body))
        else:
            assert call.body == capture.body
