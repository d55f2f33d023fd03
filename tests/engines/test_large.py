"""One caller's huge request or fast answer does not hold up a worker's other jobs."""

import asyncio
import collections
import json
import tracemalloc

import pytest

from fabric.core.spec import make_spec
from fabric.gateway.parsing import has_miscased_model, parse_body
from fabric.jobs import JobOptions
from fabric.protocol import routes
from fabric.protocol.body import edit
from fabric.protocol.params import RequestParams
from fabric.worker.engine.address import EngineAddress
from fabric.worker.engine.http import HttpPool
from fabric.worker.resume import resumer
from tests.engines.scripted import attempt, document, event, head, reply, run, says

MANY = 600_000
ITEMS = b"[%b[]]" % (b"[]," * MANY)
FIELDS = b",".join(b'"%x":0' % n for n in range(MANY))
MESSAGES = [
    {"type": "message_start", "message": {"id": "msg", "content": []}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "hi"}},
    {"type": "message_stop"},
]


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        pytest.param(routes.CHAT, FIELDS, id="fields"),
        pytest.param(routes.CHAT, b'"messages":' + ITEMS, id="messages"),
        pytest.param(routes.CHAT, b'"response_format":' + ITEMS, id="parameter"),
        pytest.param(routes.CHAT, rb'"\ud83d":' + ITEMS, id="lone surrogate"),
        pytest.param(routes.COMPLETIONS, b'"prompt":' + ITEMS, id="prompts"),
        pytest.param(routes.MESSAGES, b'"tools":' + ITEMS, id="typed"),
    ],
)
async def test_a_body_of_tiny_items_costs_what_any_body_of_its_size_does(server, engine, route, fields):
    body = b'{"model":"alias","stream":true,"temperature":0,%b}' % fields
    server.replies.append(reply(*map(event, MESSAGES)) if route == routes.MESSAGES else reply(says("hi")))
    tracemalloc.start()
    try:
        request = parse_body(route, "", body, {})
        assert not has_miscased_model(request)
        make_spec(request, "alias", JobOptions(), False, "", None)
        output = await run(engine, request, engine_model="m")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10 * len(body)  # parsed, it takes over 20 times its size
    assert output.kind == "done" and b"hi" in output.data
    assert not output.needs and {resume for _, resume, _ in output.writes} <= {"never", "finished"}
    assert json.loads(server.requests[0].body)["model"] == "m"


async def test_a_body_of_tiny_items_is_not_translated(server, engine):
    server.replies += [document({}, 404)] * 2
    output = await run(engine, parse_body(routes.MESSAGES, "", b'{"model":"m","tools":%b}' % ITEMS, {}))
    assert (
        output.result.upstream_error.status == 400 and b"500,000 commas" in output.result.upstream_error.body
    )


def test_a_large_body_with_few_fields_is_edited_in_place():
    assert edit(b'{"a":1,"b":2,"input":%b}' % ITEMS, {"a": 3}, ["b"]) == b'{"a":3,"input":%b}' % ITEMS


@pytest.mark.parametrize(
    ("prompt", "choices"),
    [("a", 1), ([], 1), ([1, 2], 1), ([[1, 2], [3], []], 3), (['a"', "\\", '\\"[', ""], 4), (None, 1)],
)
def test_prompts_are_counted_without_being_parsed(prompt, choices):
    body = json.dumps({"prompt": prompt, "n": 2}, indent=1).encode()
    assert RequestParams.read(routes.COMPLETIONS, body).choices == 2 * choices


async def test_a_crowd_of_resumed_answers_is_parsed_in_turns(server, engine, monkeypatch):
    turn, parsed, parse = 0, collections.Counter(), resumer.parse_chunk

    def counting(payload):
        parsed[turn] += 1
        return parse(payload)

    monkeypatch.setattr(resumer, "parse_chunk", counting)
    server.replies += [reply(says(" end"))] * 16
    delivered = says(*[" word"] * 1000, finish=None)  # with no checkpoint, as an older worker leaves it
    attempts = asyncio.gather(*(attempt(engine, delivered=delivered) for _ in range(16)))
    while not attempts.done():
        turn += 1
        await asyncio.sleep(0)
    assert {output.kind for output in attempts.result()} == {"done"}
    assert parsed.total() >= 16 * 1000 and max(parsed.values()) <= 512


async def test_fast_replies_take_turns_so_that_the_loop_goes_on(server):
    size, turns, reads = 3 << 20, 0, []

    class Receiver:
        def begin(self, status, headers):
            pass

        def feed(self, data):
            reads.append(len(data))

        def time_left(self):
            return None

    server.replies += [[head(framing=f"Content-Length: {size}") + b"x" * size]] * 16
    pool = HttpPool(EngineAddress(server.url, {}))
    calls = asyncio.gather(*(pool.send(b"POST / HTTP/1.1\r\nHost: a\r\n\r\n", Receiver()) for _ in range(16)))
    while not calls.done():
        turns += 1
        await asyncio.sleep(0)
    pool.close()
    assert calls.result() == ["whole"] * 16 and sum(reads) == 16 * size
    assert turns >= 16 * size / (2 * 256 * 1024)  # a read takes at most 256 KiB
