"""What proxies need: bytes during a long silence, and a cut answer that looks cut."""

import http.client
import re
import shutil
from pathlib import Path

import anthropic
import pytest

from fabric.local.server import listening
from fabric.testing import read
from tests.gateway.web import ASYNC, DETACH, DONE, ONCE, SSE, Web, chat, data, delta, streamed, text
from tests.support import free_port, until

FLAGS = ["--keep-alive", 0.1, "--keep-alive-after", 0.2]
SITE = {"gateway": FLAGS}
COMMENT = b": keep-alive\n"
NO_WORKER = {"X-Fabric-Requires": "nobody-has-this"}

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
DOCUMENTED = re.search(
    r"```nginx\n(.*?)```", (Path(__file__).parents[2] / "docs/gateway.md").read_text(), re.S
)[1]
DEFAULT = "location / { proxy_pass http://127.0.0.1:8080; proxy_http_version 1.0; }"


@pytest.mark.parametrize("headers", [{}, DETACH], ids=["attached", "detached"])
def test_a_running_job_that_is_silent_gets_its_status_line_and_comments(web, engine, headers):
    engine.inject("hold")
    call = web.start(streamed(), headers)
    assert (call.status, call.headers["Content-Type"], call.job[:4]) == (200, SSE, "job-")
    for _ in range(3):
        until(lambda: call.line() == COMMENT)
    engine.release()
    assert read(text(call.events)).tokens == 8


def test_a_held_answer_gets_comments_until_it_is_whole(site, web, engine):
    engine.reply(data({"delta": "hi"}), data({"text": "hi"}), content_type=SSE)
    engine.inject("hold", after=1)
    call = web.start(streamed(), {"X-Fabric-Hold": "true"}, path="/v1/audio/transcriptions")
    site.held()
    assert [call.line() for _ in range(6)] == [COMMENT, b"\n"] * 3
    engine.release()
    assert [event.json for event in call.events] == [{"delta": "hi"}, {"text": "hi"}]


def test_a_tool_call_is_held_behind_comments_unless_the_header_says_false(site, web, engine):
    calls = [{"name": "f", "arguments": '{"a"'}, {"arguments": ":1}"}]
    said = [delta(tool_calls=[{"index": 0, "function": part}]) for part in calls]
    for headers in {}, {"X-Fabric-Hold": "false"}:
        engine.reply(*said, delta("tool_calls"), DONE)
        engine.inject("hold", after=1)
        call = web.start(streamed(), headers)
        site.held()
        lines = [call.line() for _ in range(8)]
        assert COMMENT in lines
        assert any(b"tool_calls" in line for line in lines) == bool(headers)
        engine.release()
        assert call.body.endswith(DONE)


def test_an_error_after_an_early_status_line_is_an_event_of_the_api(site, web, engine):
    engine.inject("hold")
    client = site.rig.own(anthropic.Anthropic(base_url=web.url, api_key="-", max_retries=0))
    stream = client.messages.create(**streamed())
    web.delete(f"/v1/jobs/{stream.response.headers['X-Fabric-Job-Id']}")
    with pytest.raises(anthropic.APIStatusError) as raised:
        list(stream)
    assert raised.value.body["error"]["code"] == "job_cancelled"


def test_a_reply_that_is_not_events_after_an_early_status_line_is_an_error_event(web, engine):
    engine.reply(b"not events", content_type="text/plain")
    engine.inject("hold")
    call = web.start({"model": "m", "stream": True}, path="/v1/audio/transcriptions")
    assert call.status == 200
    engine.release()
    assert b"not events" not in call.body
    assert [event.json["error"]["code"] for event in call.events] == ["engine_error"]


def test_a_queued_job_keeps_its_true_status_unless_the_flag_says_otherwise(site, web):
    assert web.post(streamed(), NO_WORKER | {"X-Fabric-Queue-Timeout": "1"}).problem == (504, "job_timeout")

    gateway, eager = site.another_gateway(*FLAGS, "--keep-alive-queued")
    call = eager.start(streamed(), NO_WORKER)
    assert (call.status, call.line()) == (200, COMMENT)
    assert web.state(call.job) == "queued"
    web.delete(f"/v1/jobs/{call.job}")
    assert [event.json["error"]["code"] for event in call.events] == ["job_cancelled"]
    gateway.close()


def test_what_may_not_be_events_waits_for_its_status_line(web, engine):
    engine.inject("hold", times=2)
    engine.reply(b"abc", content_type="audio/pcm", times=2)
    timeout = {"X-Fabric-Timeout": "1"}
    for call in web.start(chat(), timeout), web.start({"model": "m"}, timeout, path="/v1/audio/speech"):
        assert call.problem == (504, "job_timeout")


def behind_nginx(rig, folder, location, gateway):
    port = free_port()
    temporary = [f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")]
    (folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            access_log off; {" ".join(temporary)}
            server {{ listen 127.0.0.1:{port}; {location.replace(":8080", f":{gateway.port}")} }}
        }}""")
    nginx = rig.process(NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr", name="nginx")
    nginx.until(lambda: listening("127.0.0.1", port))
    return nginx, Web(rig, port)


@pytest.mark.skipif(not NGINX, reason="nginx is not installed")
@pytest.mark.parametrize("location", [DOCUMENTED, DEFAULT], ids=["documented", "HTTP/1.0"])
def test_behind_nginx_a_whole_answer_ends_and_a_cut_one_does_not(site, engine, tmp_path, location):
    gateway, _ = site.another_gateway()
    nginx, web = behind_nginx(site.rig, tmp_path, location, gateway)
    assert web.post(streamed()).body.endswith(DONE)
    engine.inject("cut", after=2)
    assert web.post(streamed(), ONCE).events[-1].json["error"]["code"] == "stream_interrupted"
    if location == DOCUMENTED:
        stream_url = web.post(streamed(padding="x" * 2**21), ASYNC).json["stream_url"]
        assert stream_url.startswith(web.url)
        # Read to its end, or this job could take the reply that is set up next.
        assert DONE in web.get(stream_url.removeprefix(web.url)).body

    engine.reply(b"abc", b"def", content_type="audio/pcm")
    engine.inject("hold", after=1)
    audio = web.start({"model": "m"}, path="/v1/audio/speech")
    assert audio.response.read(3) == b"abc"
    web.delete(f"/v1/jobs/{audio.job}")
    with pytest.raises(http.client.IncompleteRead):
        audio.response.read()

    engine.inject("hold", after=2)
    orphan = web.start(streamed())
    orphan.take(3)
    gateway.kill()
    with pytest.raises(http.client.IncompleteRead):
        orphan.response.read()
    site.web.delete(f"/v1/jobs/{orphan.job}")
    nginx.close()
