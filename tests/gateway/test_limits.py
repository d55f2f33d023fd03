"""What one caller can make a gateway hold, and that the others still get in."""

import contextlib
import gzip
import json
import socket
import time

import pytest

from tests.gateway.test_keys import create
from tests.gateway.web import ASYNC, CHAT, DONE, chat, delta, reply_on, streamed
from tests.support import until

BODY = 100_000
# 18 requests may be open, of which a tenant that is alone may have 9; and two of the largest bodies.
SITE = {"gateway": ["--max-connections", 20, "--max-body", BODY, "--max-buffered", 4 * BODY]}
NO_WORKER = {"X-Fabric-Requires": "nobody-has-this"}


@pytest.fixture(scope="module")
def keys(shared):
    made = [create(shared.rig, name) for name in ("ann", "bob")]
    until(lambda: shared.web.get("/v1/models").status == 401)
    return made


@pytest.fixture
def tenants(web, keys):
    return [web.with_key(key) for key in keys]


@pytest.fixture(scope="module")
def impatient(shared, keys):
    gateway, web = shared.another_gateway("--idle-timeout", 1, "--send-timeout", 1)
    return gateway, web.with_key(keys[0])


def large(**more):
    return json.dumps(chat(**more)).encode().ljust(BODY)


@contextlib.contextmanager
def queued(site, web, bodies):
    before = site.model().queued
    calls = [web.start(body, NO_WORKER) for body in bodies]
    until(lambda: site.model().queued == before + len(calls))
    yield
    for call in calls:
        call.close()
    until(lambda: site.model().queued == before)


def refusal(reply):
    assert (*reply.problem, reply.headers["Retry-After"]) == (429, "rate_limit_exceeded", "1")
    return reply.json["error"]["message"]


def test_a_tenant_has_a_share_of_the_open_requests(site, tenants):
    ann, bob = tenants
    stream_url = ann.post(streamed(), ASYNC).json["stream_url"]
    with queued(site, ann, [streamed()] * 9):
        for reply in ann.post(chat()), site.web.get(stream_url):
            assert "9 open requests" in refusal(reply) and "--max-connections" in refusal(reply)
        with queued(site, bob, [chat()] * 4):  # half of what Ann leaves, so a third tenant has room too
            assert "4 open requests" in refusal(bob.post(chat()))
            assert site.web.get("/ready").status == 200
    assert ann.post(chat()).status == 200


def test_a_tenant_has_a_share_of_the_memory_for_bodies(site, keys, tenants):
    ann, bob = tenants
    with queued(site, ann, [large()] * 2):
        head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nX-Api-Key: {keys[0]}\r\nContent-Length: 50\r\n\r\n"
        status, said = reply_on(site.web.raw(head.encode()))  # before any of the body is sent
        assert status == 429 and b"200,000 bytes" in said and b"--max-buffered" in said
        assert bob.post(large()).status == 200
    with queued(site, ann, [large(), chat()]):
        for body, headers in (iter([large()]), {}), (gzip.compress(large()), {"Content-Encoding": "gzip"}):
            assert "--max-buffered" in refusal(ann.post(body, headers))
    assert ann.post(large()).status == 200


def test_a_body_stops_counting_at_its_first_output(engine, tenants):
    engine.inject("hold", after=1, times=5)
    calls = []
    for _ in range(5):
        calls.append(tenants[0].start(large(stream=True)))
        assert calls[-1].status == 200
    engine.release()
    assert all(call.body.endswith(DONE) for call in calls)


def test_with_no_keys_only_the_totals_apply(own_site):
    site = own_site(**SITE)
    with queued(site, site.web, [large()] * 4):
        assert "This gateway is at its limit of 400,000 bytes" in refusal(site.web.post(chat()))
    with queued(site, site.web, [chat()] * 18):
        assert "This gateway is at its limit of 18 open requests" in refusal(site.web.post(chat()))


def test_silent_connections_make_way_for_callers_and_spare_open_requests(site, engine, tenants):
    engine.inject("hold", after=1)
    running = tenants[0].start(streamed())
    site.held()
    silent = [site.web.raw(b"") for _ in range(60)]
    assert tenants[1].post(chat()).status == 200
    assert [connection.recv(1) for connection in silent[:40]] == [b""] * 40
    engine.release()
    assert running.body.endswith(DONE)


def test_a_connection_with_no_request_is_closed_and_a_silent_request_is_not(site, engine, impatient):
    _, web = impatient
    engine.inject("hold")
    waiting = web.start(chat())
    site.held()
    used = web.get("/health").connection.sock
    for connection in web.raw(b""), web.raw(f"POST {CHAT} HTTP/1.1\r\nHost: x\r\n".encode()), used:
        assert connection.recv(1) == b""
    engine.release()
    assert waiting.status == 200


@pytest.mark.parametrize("stream", [True, False])
def test_a_reader_that_stalls_is_closed_and_its_output_leaves_redis(site, engine, impatient, stream):
    gateway, web = impatient
    closed = gateway.log.count("closed a stalled connection")
    if stream:
        engine.reply(*[delta(content="x" * 160_000)] * 100, delta("stop"), DONE)
    else:
        engine.reply(json.dumps({"choices": [{"finish_reason": "stop", "text": "x" * 16_000_000}]}).encode())
    stalled = web.start(chat(stream=stream, max_tokens=1000))
    assert stalled.status == 200
    gateway.until(lambda: gateway.log.count("closed a stalled connection") > closed)
    until(lambda: web.get(f"/v1/jobs/{stalled.job}").status == 404)
    assert "Traceback" not in gateway.log


def test_a_reader_that_is_only_slow_gets_everything(engine, impatient):
    said = [*[delta(content="x" * 160_000)] * 60, delta("stop"), DONE]
    engine.reply(*said)
    slow = impatient[1].start(streamed(1000))
    slow.connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    start = b""
    for _ in range(50):  # for over twice the timeout, and less in all than the kernel's buffer holds
        start += slow.response.read(20_000)
        time.sleep(0.05)
    assert start + slow.body == b"".join(said)


def test_a_keys_max_bytes_bounds_its_jobs_until_an_operator_cancels_them(site, tenants):
    def submit(web, size):
        return web.post(json.dumps(chat()).encode().ljust(size), ASYNC | NO_WORKER)

    carl = site.web.with_key(create(site.rig, "carl", "--max-bytes", 50_000))
    too_large, first, second, third = (submit(carl, size) for size in (50_000, 20_000, 20_000, 20_000))
    assert (first.status, second.status) == (202, 202)
    assert (too_large.problem, third.problem) == ((413, "request_too_large"), (429, "queue_full"))
    assert b"--max-bytes" in too_large.body and b"50,000 bytes (--max-bytes)" in third.body
    assert tenants[0].post(chat()).status == 200

    for mistake in (), ("job-0-1", "--tenant", "carl"), ("--tenant", ""):
        done = site.rig.cli("jobs", "cancel", *mistake)
        assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    done = site.rig.cli("jobs", "cancel", "--tenant", "carl", "--json")
    assert json.loads(done.stdout) == {"tenant": "carl", "cancelled": 2, "deleted": 0}
    assert carl.post(json.dumps(chat()).encode().ljust(20_000)).status == 200
