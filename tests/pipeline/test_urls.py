"""Steps that call a plain URL, which need no Redis."""

import threading

import pytest

from fabric import InvalidRequest, Pipeline, StepFailed, StreamInterrupted
from fabric.pipeline import Url
from tests.services.server import Reply
from tests.support import free_port
from tests.support.waiting import PATIENCE

HELLO = b'data: {"choices": [{"delta": {"content": "Hello"}}]}\n\n'
STOP = b'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}\n\n'
DONE = b"data: [DONE]\n\n"


def calling(url, **options):
    return Pipeline().add("call", Url(url, **options))


def test_the_input_is_posted_with_the_token(service):
    service.routes["/a"] = lambda request: {"echo": request.json}
    assert calling(f"{service.url}/a", token="s3cret").run({"q": "é"})["call"] == {"echo": {"q": "é"}}
    calling(f"{service.url}/a").run({})
    assert [request.headers.get("authorization") for request in service.received] == ["Bearer s3cret", None]


@pytest.mark.parametrize(
    ("content_type", "pieces", "output"),
    [
        ("application/json", [b"[1,", b" 2]"], {"content": [1, 2]}),
        ("audio/wav", [b"RIFF", b"\xff"], {"content": b"RIFF\xff"}),
        (None, [b"\x00"], {"content": b"\x00"}),
        ("text/event-stream", [HELLO[:9], HELLO[9:], STOP], {"text": "Hello", "finish_reason": "stop"}),
        ("text/event-stream", [HELLO, b": ping\n\n", DONE], {"text": "Hello"}),
        ("text/event-stream", [b'data: {"n": 1}\r\n\r\n', b'data: {"n": 2}\r\n\r\n'], {"n": [1, 2]}),
        ("text/event-stream", [b"data: It is\n\n", b"data:  42\n\n"], {"text": "It is 42"}),
    ],
)
def test_replies_become_outputs(service, content_type, pieces, output):
    service.routes["/a"] = lambda _: Reply(pieces, content_type)
    assert calling(f"{service.url}/a").run({})["call"] == output


def test_events_are_passed_on_as_they_come(service):
    heard = threading.Event()

    def produce():
        yield HELLO
        if heard.wait(PATIENCE):
            yield STOP

    service.routes["/a"] = lambda _: Reply(produce(), "text/event-stream")
    with calling(f"{service.url}/a").stream({}) as parts:
        assert next(parts).text == "Hello"
        heard.set()
        assert parts.result()["call"]["finish_reason"] == "stop"


@pytest.mark.parametrize("pieces", [[HELLO], [HELLO, STOP[:20]], [b"data: a\n\ndata: b"]])
def test_a_cut_stream_never_passes_as_whole(service, pieces):
    service.routes["/a"] = lambda _: Reply(pieces, "text/event-stream")
    with pytest.raises(StepFailed) as caught:
        calling(f"{service.url}/a").run({})
    assert isinstance(caught.value.__cause__, StreamInterrupted)


@pytest.mark.parametrize(
    ("reply", "status", "message"),
    [
        (Reply([b"who are you"], status=401), 401, "401: who are you"),
        (Reply(status=307, location="/elsewhere"), 502, "answered 307"),
        (Reply([HELLO, b'data: {"error": "no memory"}\n\n', DONE], "text/event-stream"), 502, "no memory"),
    ],
)
def test_an_error_is_told_without_the_secrets(service, reply, status, message):
    service.routes["/a?key=s3cret"] = lambda _: reply
    with pytest.raises(StepFailed, match=message) as caught:
        calling(f"{service.url}/a?key=s3cret", token="s3cret").run({})
    assert caught.value.__cause__.status == status
    assert "s3cret" not in str(caught.value)
    assert len(service.received) == 1


def test_a_server_that_is_down_is_named_without_its_password():
    address = f"127.0.0.1:{free_port()}/a"
    with pytest.raises(StepFailed, match=address) as caught:
        calling(f"http://me:s3cret@{address}").run({})
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "token"),
    [
        ("host/path", None),
        ("ftp://host", None),
        ("http://", None),
        ("http://me:s3cret@host:port", None),
        (7, None),
        ("http://host", "s3cret\n"),
        ("http://host", ""),
    ],
)
def test_a_bad_url_or_token_is_refused_at_once(url, token):
    with pytest.raises(InvalidRequest) as caught:
        Url(url, token=token)
    assert "s3cret" not in str(caught.value)
