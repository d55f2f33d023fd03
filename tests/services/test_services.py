"""Any HTTP service behind a real worker."""

import io
import random
import threading
import wave

import pytest

import fabric
from tests.services.server import HttpService, Reply
from tests.support import until
from tests.support.rig import Rig
from tests.support.waiting import PATIENCE


def wav(seconds):
    sound = io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 22_050, 0, "NONE", ""))
        file.writeframes(random.Random(1).randbytes(44_100 * seconds))
    return sound.getvalue()


STREAMS = {
    "sse": (
        "text/event-stream",
        [b'event: a\r\nid: 7\r\ndata:{"token": 1}\r\n\r\n', b": note\n\ndata: \xe4", b"\xbd\xa0\n\n"],
    ),
    "sse with no last blank line": ("text/event-stream; charset=utf-8", [b"data: a\n\n", b"data: b\n"]),
    "ndjson": ("application/x-ndjson", [b'{"n": 1}\n', b'{"n"', b': 2, "error": null}\n']),
    "bytes": ("application/octet-stream", [bytes(range(256)), b"\n\ndata: [DONE]\n\n", b"\xff" * 200_000]),
    "wav": ("audio/wav", [wav(1)[:44], wav(1)[44:]]),
}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("rig"))
    try:
        service = rig.own(HttpService({"/alive": lambda _: {}, "/admin": lambda _: {}}))
        flags = "--model", "pool", "--route", "/generate", "--route", "/v2/other", "--health-path", "/alive"
        rig.worker(service, *flags)
        service.redis_url = rig.url
        yield service
    finally:
        rig.close(check_leaks=True)


@pytest.fixture
def service(pool, monkeypatch):
    monkeypatch.setenv("FABRIC_REDIS_URL", pool.redis_url)
    pool.received.clear()
    return pool


@pytest.mark.parametrize("route", ["/generate", "/v2/other"])
@pytest.mark.parametrize("value", [{"text": "你好\u2028", "big": 2**70, "error": None}, [1, 2.5], "word", {}])
def test_json_passes_both_ways_with_nothing_added(service, route, value):
    service.routes[route] = lambda request: request.json
    assert fabric.request(route, value, model="pool") == value
    assert service.posts(route)[0].json == value


def test_a_json_body_keeps_its_exact_bytes(service):
    odd = b'{ "b":1.10,\n"a":"\\u00e9" }'
    service.routes["/generate"] = lambda request: Reply([request.body], "application/json")
    stream = fabric.request_stream("/generate", odd, model="pool", content_type="application/json")
    assert b"".join(stream) == odd


@pytest.mark.parametrize("content_type", ["audio/wav", None])
def test_audio_passes_both_ways(service, content_type):
    sound = wav(60)
    service.routes["/generate"] = lambda request: Reply([request.body], content_type)
    assert fabric.request("/generate", sound, model="pool", content_type="audio/wav") == sound
    assert service.posts("/generate")[0].headers["content-type"] == "audio/wav"


def test_an_empty_reply_is_empty_bytes(service):
    service.routes["/generate"] = lambda _: Reply()
    assert fabric.request("/generate", {}, model="pool") == b""


@pytest.mark.parametrize("kind", STREAMS)
def test_a_stream_arrives_unchanged_and_before_its_end(service, kind):
    content_type, pieces = STREAMS[kind]
    heard = threading.Event()

    def produce():
        yield pieces[0]
        if heard.wait(PATIENCE):
            yield from pieces[1:]

    service.routes["/generate"] = lambda _: Reply(produce(), content_type)
    with fabric.request_stream("/generate", {}, model="pool") as stream:
        first = next(stream)
        heard.set()
        assert first + b"".join(stream) == b"".join(pieces)
        assert stream.content_type == content_type


@pytest.mark.parametrize("kind", STREAMS)
def test_a_stream_read_whole_is_unchanged(service, kind):
    content_type, pieces = STREAMS[kind]
    service.routes["/generate"] = lambda _: Reply(pieces, content_type)
    assert fabric.request("/generate", {}, model="pool") == b"".join(pieces)


@pytest.mark.parametrize("kind", ["sse", "bytes"])
def test_a_broken_stream_is_neither_repeated_nor_passed_as_whole(service, kind):
    content_type, pieces = STREAMS[kind]
    heard = threading.Event()

    def produce():
        yield pieces[0]
        heard.wait(PATIENCE)
        raise ConnectionError

    service.routes["/generate"] = lambda _: Reply(produce(), content_type)
    with fabric.request_stream("/generate", {}, model="pool") as stream:
        assert next(stream) == pieces[0]
        heard.set()
        with pytest.raises(fabric.StreamInterrupted):
            next(stream)
    assert len(service.posts("/generate")) == 1


def test_leaving_a_stream_hangs_up_on_the_service(service):
    dropped = threading.Event()

    def produce():
        try:
            while not dropped.wait(0.01):
                yield b"more\n"
        finally:
            dropped.set()

    service.routes["/generate"] = lambda _: Reply(produce(), "text/plain")
    with fabric.request_stream("/generate", {}, model="pool") as stream:
        next(stream)
    assert dropped.wait(PATIENCE)


def test_a_refusal_comes_back_as_it_came_and_a_failure_is_tried_again(service):
    replies = iter([Reply([b"busy"], "text/plain", 503), Reply([b"k must be > 0"], "text/plain", 422)])
    service.routes["/generate"] = lambda _: next(replies)
    with pytest.raises(fabric.EngineError) as caught:
        fabric.request("/generate", {}, model="pool")
    assert (caught.value.status, caught.value.body) == (422, "k must be > 0")
    assert len(service.posts("/generate")) == 2


@pytest.mark.parametrize(
    "route",
    ["/admin", "/alive", "/generate/../admin", "/generate/", "/generate?x=1", "//generate", "/Generate"],
)
def test_an_undeclared_route_is_refused_before_the_service_sees_it(service, route):
    with pytest.raises(fabric.InvalidRequest, match="/generate"):
        fabric.request(route, {}, model="pool")
    with pytest.raises(fabric.InvalidRequest):
        list(fabric.request_stream(route, {}, model="pool"))
    assert [request for request in service.received if request.method == "POST"] == []


def test_its_own_health_path_takes_it_out_and_brings_it_back(rig):
    service = rig.own(HttpService({"/v1/health_check": lambda _: {}, "/health": lambda _: {}}))
    flags = "--health-path", "/v1/health_check", "--health-interval", "0.05"
    rig.worker(service, "--model", "pool", "--route", "/generate", *flags)
    with fabric.Client(rig.url) as client:
        service.routes["/v1/health_check"] = lambda _: Reply(status=503)
        until(lambda: not client.available("pool"))
        service.routes["/v1/health_check"] = lambda _: {}
        until(lambda: client.available("pool"))


def test_one_config_file_runs_several_pools(rig):
    tables = []
    for name in "retriever", "reranker":
        service = rig.own(HttpService({"/up": lambda _: {}, f"/{name}": lambda _, name=name: {"from": name}}))
        tables.append(
            f'[[worker]]\nengine = "{service.url}"\nmodel = ["{name}"]\nroute = ["/{name}"]\n'
            'health-path = "/up"\n'
        )
    (config := rig.folder / "pools.toml").write_text("\n".join(tables))
    worker = rig.spawn("worker", "--config", config)
    with fabric.Client(rig.url) as client:
        for name in "retriever", "reranker":
            worker.until(lambda name=name: client.available(name))
            assert client.request(f"/{name}", {}, model=name) == {"from": name}
        with pytest.raises(fabric.InvalidRequest):
            client.request("/reranker", {}, model="retriever")
