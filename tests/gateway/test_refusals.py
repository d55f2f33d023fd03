"""Each refusal has a true status and OpenAI's shape, and nothing refused reaches an engine."""

import gzip
import json
import socket

import pytest

from fabric import zstd
from tests.gateway.web import ASYNC, CHAT, Web, chat, form, reply_on, streamed
from tests.support import free_port, until

LIMIT = 200_000
SITE = {
    "engine": {"api_key": "engine-key"},
    "worker": ["--header", "Authorization: Bearer engine-key", "--route", "/custom", "--capacity", 1],
    "gateway": ["--max-body", LIMIT],
}


@pytest.fixture
def untouched(engine):
    requests = engine.stats().requests
    yield
    assert engine.stats().requests == requests


def test_malformed_json_is_400(web, untouched):
    for body in [
        *(b"", b"{", b"[]", b"null", b'{"model": "m"} {}', b'{"model": "m", "x": [1,]}'),
        *(b'{"model": 7}', b'{"model": "m", "stream": "yes"}', b'{"model": "m", "x": "\xff"}'),
        b'{"model": "m", "x": ' + b"[" * 100_000,
        json.dumps(chat()).encode("utf-16"),
    ]:
        assert web.post(body).problem == (400, "invalid_request"), body[:50]


def test_a_body_that_cannot_be_decompressed_is_refused(web, untouched):
    body = json.dumps(chat()).encode()
    for encoding, packed in ("gzip", gzip.compress(body)), ("zstd", zstd.compress(body)):
        for sent in body, packed[:-2], packed + b"more":
            assert web.post(sent, {"Content-Encoding": encoding}).problem == (400, "invalid_request")
    assert web.post(body, {"Content-Encoding": "br"}).problem == (415, "unsupported_encoding")
    assert web.post(gzip.compress(b"") * 2000, {"Content-Encoding": "gzip"}).status == 413


def test_a_malformed_form_is_400(web, untouched):
    body, headers = form(model=b"m", file=b"x")
    for sent, said in [
        (body[:-9], headers),
        (body, {"Content-Type": "multipart/form-data"}),
        (body, {"Content-Type": "multipart/form-data; boundary=other"}),
        (body.replace(b'"file"', b'"model"'), headers),
        form(model=b"m", stream=b"perhaps"),
    ]:
        assert web.post(sent, said, path="/v1/audio/transcriptions").problem == (400, "invalid_request")


def test_a_malformed_header_is_400(web, untouched):
    for name, values in {
        "X-Fabric-Priority": ["high", "1.5", "", "9" * 30],
        "X-Fabric-Timeout": ["0", "-1", "nan", "inf", "1m"],
        "X-Fabric-Max-Attempts": ["0", "1000"],
        "X-Fabric-Detach": ["perhaps"],
        "X-Fabric-Preemptible": ["perhaps"],
        "X-Fabric-Tenant": ["", "x" * 300, b"\xff"],
        "X-Fabric-Requires": [",".join(map(str, range(100)))],
        "X-Fabric-Priorty": ["1"],
        "Idempotency-Key": ["", "x" * 300],
    }.items():
        for value in values:
            assert web.post(chat(), {name: value}).problem == (400, "invalid_request"), (name, value)


@pytest.mark.parametrize(
    "request_",
    [
        b"nonsense\r\n\r\n",
        b"GET /health HTTP/1.1\r\nHost: x\r\nAuthorization Bearer hunter2\r\n\r\n",
        b"GET /health HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer hunter2%b\r\n\r\n" % (b"x" * 9000),
        b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: -1\r\n\r\n",
        b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\nhunter2\r\n",
    ],
    ids=["request line", "no colon", "long header", "length", "chunk"],
)
def test_malformed_http_is_400_and_is_not_logged(site, web, untouched, request_):
    status, body = reply_on(web.raw(request_))
    assert (status, json.loads(body)["error"]["code"]) == (400, "invalid_request")
    assert "hunter2" not in site.gateway.log


def test_an_unknown_model_is_404_and_the_models_are_named(web, untouched):
    for headers in {}, ASYNC:
        reply = web.post(streamed(model="other"), headers)
        assert reply.problem == (404, "unknown_model")
        assert reply.json["error"]["message"].endswith("The models are: m")
    assert web.post(chat(model="x" * 100_000)).problem == (404, "unknown_model")


def test_the_only_model_need_not_be_named(web):
    assert web.post({"messages": chat()["messages"]}).json["model"] == "m"


def test_no_other_path_or_method_reaches_an_engine(web, untouched):
    for path in [
        *("/", "/custom", "/v1/custom", "/chat/completions", f"{CHAT}/", f"/{CHAT}x", f"{CHAT};x"),
        *(f"{CHAT}/../../../custom", f"{CHAT}%2f..%2f..%2f..%2fcustom", "/v1/responses/r1/cancel"),
    ]:
        assert web.post(chat(), path=path).problem == (404, "unknown_route"), path
    for method, path, allowed in [
        ("GET", CHAT, "POST"),
        ("PUT", CHAT, "POST"),
        ("DELETE", "/v1/models/m", "GET"),
    ]:
        reply = web.post(None, path=path, method=method)
        assert (*reply.problem, reply.headers["Allow"]) == (405, "method_not_allowed", allowed)


def test_an_unknown_route_blames_the_base_url_only_when_that_is_wrong(web):
    def message(path):
        return web.post(chat(), path=path).json["error"]["message"]

    assert message("/chat/completions").endswith("base URL ends in /v1")
    assert message("/v1/v1/messages").endswith("base URL does not end in /v1")
    assert "base URL" not in message("/v1/assistants") and CHAT in message("/v1/assistants")


def test_a_clients_credentials_are_ignored_and_reach_neither_the_engine_nor_redis(site, web, engine):
    names = ["Authorization", "X-Api-Key", "Api-Key", "Cookie", "Proxy-Authorization", "X-Anything"]
    monitor = site.rig.own(socket.create_connection(("127.0.0.1", site.rig.redis.port)))
    monitor.sendall(b"MONITOR\r\n")
    assert monitor.recv(5) == b"+OK\r\n"
    reply = web.post(chat(), dict.fromkeys(names, "Bearer hunter2"), path=f"{CHAT}?key=hunter2")
    assert reply.status == 200
    seen = engine.requests()[-1]
    assert (seen.route, seen.headers["authorization"]) == (CHAT, "Bearer engine-key")
    assert "hunter2" not in repr(seen)

    site.rig.redis.client.echo("the-end")
    with monitor, monitor.makefile("rb") as lines:
        commands = b"".join(iter(lambda: (line := lines.readline()) * (b"the-end" not in line), b""))
    assert reply.job.encode() in commands
    assert b"hunter2" not in commands


def test_an_oversized_body_is_413_before_it_is_sent(web, untouched):
    for more in "", "Expect: 100-continue\r\n":
        connection = web.raw(
            f"POST {CHAT} HTTP/1.1\r\nHost: x\r\n{more}Content-Length: {LIMIT + 1}\r\n\r\n".encode()
        )
        assert connection.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 413"
        assert json.loads(reply_on(connection)[1])["error"]["code"] == "request_too_large"


def test_an_oversized_body_is_413_however_it_is_sent(web, untouched):
    body = json.dumps(chat("x" * 20 * LIMIT)).encode()
    assert web.post(body).problem == (413, "request_too_large")
    assert web.post(iter([body])).problem == (413, "request_too_large")
    assert web.post(gzip.compress(body), {"Content-Encoding": "gzip"}).problem == (413, "request_too_large")
    assert web.post(zstd.compress(body), {"Content-Encoding": "zstd"}).problem == (413, "request_too_large")


def test_a_body_at_the_limit_is_taken(web):
    assert web.post(json.dumps(chat()).encode().ljust(LIMIT)).status == 200


def test_a_full_queue_is_429_and_a_timeout_504(site, web, engine):
    assert site.rig.cli("configure", "--max-queued", 1).returncode == 0
    engine.inject("hold", after=1)
    running = web.start(streamed())
    site.held()
    late = web.post(streamed(), {"X-Fabric-Queue-Timeout": "0.2"})
    assert late.problem == (504, "job_timeout")
    assert late.job

    assert web.post(chat(), ASYNC).status == 202
    for headers in {}, ASYNC:
        refused = web.post(streamed(), headers)
        assert (*refused.problem, refused.headers["Retry-After"]) == (429, "queue_full", "1")
        assert "X-Should-Retry" not in refused.headers
    running.close()


def test_a_timeout_in_mid_stream_is_an_error_event(web, engine):
    engine.inject("hold", after=1)
    reply = web.post(streamed(), {"X-Fabric-Timeout": "3"})
    assert (reply.status, reply.events[-1].json["error"]["code"]) == (200, "job_timeout")
    assert b"[DONE]" not in reply.body


@pytest.mark.standalone
def test_with_redis_down_it_is_503_until_redis_is_back(own_site):
    site = own_site()
    web, job = site.web, site.web.post(chat(), ASYNC).job
    assert web.get("/ready").status == 200
    site.rig.redis.kill()

    for reply in web.post(streamed()), web.get("/v1/models"), web.get(f"/v1/jobs/{job}"), web.get("/ready"):
        assert (*reply.problem, reply.headers["Retry-After"]) == (503, "bus_unavailable", "1")
        assert str(site.rig.redis.port) not in reply.json["error"]["message"]
        assert "X-Should-Retry" not in reply.headers
    assert f"{site.rig.redis.port} cannot be reached" in site.gateway.log
    assert web.get("/health").status == 200
    assert [sample.value for sample in web.samples() if sample.name == "fabric_redis_up"] == [0]

    site.rig.redis.start()
    until(lambda: web.post(chat()).status == 200)
    assert web.get("/ready").status == 200


@pytest.mark.standalone
def test_a_redis_that_takes_no_writes_is_not_ready_and_is_not_named(own_site):
    site = own_site()
    web, redis = site.web, site.rig.redis
    redis.client.config_set("maxmemory", 1)
    full = web.post(chat())
    assert full.problem == (429, "queue_full")
    assert "out of memory" in full.json["error"]["message"] and str(redis.port).encode() not in full.body
    redis.client.config_set("maxmemory", 0)

    redis.client.config_set("min-replicas-to-write", 1)
    assert web.get("/ready").problem == (503, "bus_unavailable")
    redis.client.config_set("min-replicas-to-write", 0)
    until(lambda: web.get("/ready").status == 200)


@pytest.mark.standalone
def test_a_job_that_redis_refuses_for_too_long_is_503_and_can_be_sent_again(rig):
    rig.worker(rig.engine())
    web = Web(rig, rig.gateway("--redis", f"{rig.url}?patience=0.2").port)
    until(lambda: web.post(chat()).status == 200)
    rig.redis.client.config_set("min-replicas-to-write", 1)
    for reply in web.post(chat()), web.post(streamed()), web.post(chat(), ASYNC):
        assert (*reply.problem, reply.headers["Retry-After"]) == (503, "bus_unavailable", "1")
        assert "X-Should-Retry" not in reply.headers
    rig.redis.client.config_set("min-replicas-to-write", 0)
    until(lambda: web.post(chat()).status == 200)


def test_it_starts_before_redis_does(rig):
    vacant = f"redis://127.0.0.1:{free_port()}"
    web = Web(rig, rig.gateway(env={"FABRIC_REDIS_URL": vacant}).port)
    assert (web.get("/health").status, web.get("/ready").status) == (200, 503)


@pytest.mark.parametrize(
    "flags",
    [
        "--port 70000",
        "--port {busy}",
        "--port {busy} --processes 2",
        "--processes 0",
        "--cors-origin app",
        "--keep-alive 0",
        "--max-buffered 1000",
        "--tenant-share 0",
    ],
)
def test_a_bad_setting_gives_one_line(site, flags):
    ended = site.rig.cli("gateway", "--port", 0, *flags.format(busy=site.gateway.port).split())
    assert (ended.returncode, ended.stderr.count("\n"), ended.stderr[:8]) == (1, 1, "fabric: ")
