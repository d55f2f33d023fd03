"""The requests that the SDK sends to a gateway, also as no well-behaved SDK would send them."""

import asyncio
import json
from unittest import mock
from urllib.parse import urlencode

import pytest
from aiohttp.test_utils import make_mocked_request

from fabric.core.feed import Feed
from fabric.gateway.errors import ShuttingDown
from fabric.gateway.frame_relay import FrameRelay
from fabric.gateway.relay import ResumableRelay
from fabric.jobs import Head, JobResult, Request
from fabric.sdk import wire
from fabric.testing import read
from tests.gateway.web import ASYNC, CHAT, SSE, Web, chat, delta, streamed, text
from tests.support import until
from tests.teams.users import run

PIPELINE = "from fabric.pipeline import Model, Pipeline\nask = Pipeline().add('answer', Model('m'))\n"
REPEAT = {wire.REPEAT: "true"}


@pytest.fixture(scope="module")
def with_pipeline(shared):
    (shared.rig.folder / "mine.py").write_text(PIPELINE)
    gateway = shared.rig.gateway("--pipeline", "ask=mine:ask")
    yield gateway
    assert "Traceback" not in gateway.log


@pytest.fixture
def team(site, with_pipeline):
    """Makes a key with these flags, and a client that has it."""

    def make(*flags):
        key = run(site.rig, "keys", "create", wire.new_token(), *flags)
        web = Web(site.rig, with_pipeline.port).with_key(key)
        until(lambda: web.get("/v1/account").json["key"])
        return web

    return make


def frames(call):
    return wire.FrameDecoder().feed(call.body)


def test_a_repeat_gets_the_first_job_whatever_it_asks_for(team, engine):
    web, caller, before = team("--rpm", 1), {wire.CALLER: wire.new_token()}, engine.stats().requests
    first = frames(web.post(chat(), caller))
    for model in "m", "ask":
        assert frames(web.post(chat("more", model=model), caller | REPEAT)) == first
    assert engine.stats().requests == before + 1


def test_a_job_with_the_id_of_an_ended_one_is_listed_and_can_be_cancelled(site, team, engine):
    web, token = team(), wire.new_token()
    job = web.post(chat(), {wire.CALLER: token}).job
    web.post(json.dumps([{"caller": token}]), path=wire.LEAVE)
    until(lambda: web.get(f"{wire.JOBS}/{job}").status == 404)
    engine.inject("hold")
    again = web.start(chat(), {wire.CALLER: token})
    site.held()
    assert again.job == job
    assert [each["state"] for each in web.get("/v1/account/jobs").json] == ["running"]
    assert web.post({}, path=f"/v1/account/jobs/{job}/cancel").json["state"] == "cancelled"
    for path in "/v1/account/jobs", "/v1/account/jobs?kept=false":
        assert [each["state"] for each in web.get(path).json] == ["cancelled"]


def test_another_jobs_idempotency_key_gets_no_pipeline_past_a_spent_budget(team):
    web, key = team("--tokens-per-day", 1), {"Idempotency-Key": "k"}
    assert web.post(chat(), key).status == 200
    until(lambda: web.post(chat(model="ask")).status == 429)
    assert web.post(chat(), key).status == 200
    assert web.post(chat(model="ask"), key).status == 429


def test_a_repeat_gets_a_stream_url_that_opens(team, site):
    web, headers = team(), ASYNC | {wire.CALLER: wire.new_token()}
    first, again = (web.post(streamed(), headers | more).json for more in ({}, REPEAT))
    assert again == first
    assert read(text(site.web.get(again["stream_url"]).events)).tokens == 8


@pytest.mark.parametrize("in_body", [False, True])
@pytest.mark.parametrize("route", [CHAT, "/v1/completions", "/v1/messages", "/v1/responses"])
def test_tokens_are_counted_if_the_query_and_the_body_disagree_on_streaming(site, team, route, in_body):
    web, query = team(), urlencode({"route": route, "model": "m", "stream": not in_body})
    body = chat(stream=in_body, max_tokens=8, max_output_tokens=8, input="hi")
    if route == "/v1/completions":
        body["prompt"] = "hi"
    outcome = frames(web.post(body, {wire.CALLER: wire.new_token()}, path=f"{wire.JOBS}?{query}"))[-1].outcome
    assert (outcome.state, outcome.output_tokens) == ("done", 8)


@pytest.mark.parametrize("body", [b"", b"\xff", b"[]", b'{"messages": 1}'])
def test_a_pipeline_refuses_a_body_that_is_no_chat(team, body):
    path = f"{wire.JOBS}?{urlencode({'route': CHAT, 'model': 'ask'})}"
    assert team().post(body, {wire.CALLER: wire.new_token()}, path=path).problem == (400, "invalid_request")


async def sent_until_a_shutdown(kind):
    """The job is done, but its client is slow, so its last output is still in the gateway."""
    transport, writer, blocked = mock.Mock(), mock.Mock(), asyncio.Event()
    transport.is_closing.return_value = False

    async def drain():
        blocked.set()
        await asyncio.Future()

    writer.drain = drain
    feed = Feed(mock.Mock(), "job", Request(CHAT, b"", "m", streamed=True))
    feed.head = Head(200, SSE)
    feed.take("attempt", delta(content="the start"))
    relay = kind(make_mocked_request("GET", "/", transport=transport, writer=writer), feed)
    running = asyncio.create_task(relay.run(set()))
    await blocked.wait()
    feed.take("attempt", delta("stop", content="the rest"))
    feed.conclude(JobResult("done", "", "", "m", "", "w", 1, 0, 0, 0, None))
    running.cancel()
    await asyncio.wait([running])
    relay.fail(ShuttingDown("shut down"))
    sent = [call.args[0] for call in transport.write.call_args_list]
    assert b"the start" in b"".join(sent)
    assert b"the rest" not in b"".join(sent)
    return sent[-1].partition(b"\r\n")[2].removesuffix(b"\r\n0\r\n\r\n")


async def test_a_shutdown_does_not_pass_for_the_end_of_a_job_whose_output_is_still_unsent():
    [ended] = wire.FrameDecoder().feed(await sent_until_a_shutdown(FrameRelay))
    assert ended.is_outage
    assert (await sent_until_a_shutdown(ResumableRelay)).startswith(b'data: {"error"')  # with no final id
