"""Callers that hang up, stop reading or keep failing, and engines that do."""

import json

import pytest

from fabric.testing import read
from tests.gateway.web import CHAT, DONE, chat, delta, streamed, text
from tests.support import until

SITE = {"engine": {"slots": 2}, "worker": ["--capacity", 2]}


@pytest.mark.parametrize(
    ("body", "tokens", "events"),
    [(streamed(), 0, 0), (streamed(), 3, 4), (chat(), 3, 0)],
    ids=["before the first token", "in mid-stream", "not streamed"],
)
def test_a_hang_up_cancels_a_running_job(site, web, engine, body, tokens, events):
    aborted, lines = engine.stats().aborted, site.gateway.log.count("job cancelled")
    engine.inject("hold", after=tokens)
    call = web.start(body)
    site.held()
    call.take(events)
    assert web.post(chat()).status == 200  # so the gateway has heard that Redis took the job before
    call.close()
    until(lambda: engine.stats().aborted == aborted + 1, timeout=20)  # under a vanished caller's 30 s
    site.idle()
    until(lambda: site.gateway.log.count("job cancelled") == lines + 1)


@pytest.mark.parametrize("body", [streamed(), chat()], ids=["streamed", "not streamed"])
def test_a_hang_up_cancels_a_queued_job(site, web, engine, body):
    engine.inject("hold", times=2)
    running = [web.start(chat()) for _ in range(2)]
    site.held(2)
    requests = engine.stats().requests
    queued = web.start(body)
    until(lambda: site.model().queued)
    queued.close()
    until(lambda: not site.model().queued, timeout=20)
    engine.release()
    assert [call.status for call in running] == [200, 200]
    assert engine.stats().requests == requests


def test_a_hang_up_during_the_upload_or_right_after_it_leaves_nothing(site, web, engine):
    engine.inject("hold", times=None, when="gone")
    body = json.dumps(streamed(prompt="gone")).encode()
    request = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
    for length in [20, len(request) - 5, *[len(request)] * 20]:
        web.raw(request[:length]).close()
    assert web.post(chat(), {"X-Fabric-Queue-Timeout": "20"}).status == 200
    site.idle()


@pytest.mark.parametrize("chunked", [False, True])
def test_an_offer_of_http_2_is_ignored_and_the_body_is_read(web, chunked):
    """Java's HttpClient makes this offer with each request over plain HTTP."""
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAAAAIAAAAA"}
    body, call = json.dumps(streamed()).encode(), None
    for _ in range(2):
        call = web.post(iter([body]) if chunked else body, offer, on=call)
        assert (call.status, read(text(call.events)).tokens) == (200, 8)


def test_a_reader_that_stalls_holds_up_nobody_and_then_gets_everything(site, web, engine):
    said = [*(delta(content=f"{n:08}" * 2000) for n in range(1500)), delta("stop"), DONE]  # 24 MB
    engine.configure(pace=0.0002)
    engine.reply(*said)
    before = site.gateway.log.count("job done")
    stalled = web.start(streamed(10_000))
    until(lambda: web.state(stalled.job) == "done")
    assert read(text(web.post(streamed()).events)).tokens == 8

    # Had the gateway taken the answer into its memory, it would have logged the job's end.
    until(lambda: site.gateway.log.count("job done") > before)
    assert stalled.job not in site.gateway.log
    assert stalled.body == b"".join(said)
    until(lambda: stalled.job in site.gateway.log)


def test_a_stalled_reader_can_hang_up(site, web, engine):
    engine.configure(pace=0.0002)
    engine.reply(*[delta(content="x" * 16_000)] * 1000, delta("stop"))
    engine.inject("hold", after=1000)
    stalled = web.start(streamed(10_000))
    assert stalled.status == 200
    site.held()
    stalled.close()
    until(lambda: not engine.stats().running, timeout=20)


def test_a_burst_of_400s_leaves_the_engine_in_service(own_site):
    site = own_site(worker=["--max-failures", 3])
    site.engine.reply(b'{"error": "too long"}', status=400, times=30)
    calls = [site.web.start(chat(stream=n % 2 == 0)) for n in range(30)]
    assert {(call.status, call.body) for call in calls} == {(400, b'{"error": "too long"}')}
    assert site.engine.stats().requests == 30
    assert [(worker.state, worker.failed) for worker in site.rig.fleet().workers] == [("ready", 0)]


@pytest.mark.parametrize(("fault", "status"), [("end", 502), ("status", 500)])
def test_a_request_that_always_fails_ends_after_its_attempts_and_others_finish(web, engine, fault, status):
    engine.inject(fault, times=None, when="poison")
    before = engine.stats().requests
    poison = web.start(streamed(prompt="poison"), {"X-Fabric-Max-Attempts": "2"})
    others = [web.start(streamed()) for _ in range(6)]
    assert poison.status == status
    assert [read(text(call.events)).tokens for call in others] == [8] * 6
    assert engine.stats().requests == before + 2 + 6
    assert engine.stats().peak <= 2


@pytest.mark.parametrize(
    ("limits", "tokens"),
    [({}, 16), ({"max_completion_tokens": 9}, 9), ({"max_tokens": 9, "min_tokens": 9}, 9)],
)
def test_a_continued_answer_keeps_its_limit_however_it_was_given(web, engine, limits, tokens):
    engine.inject("cut", after=4)
    reply = web.post(chat(stream=True, **limits))
    assert read(text(reply.events)).tokens == tokens
    assert len({event.json["id"] for event in reply.events[:-1]}) == 1
