"""Jobs that outlive their connection, and their gateway."""

import pytest

from fabric.testing import read
from tests import captures
from tests.gateway.web import (
    ASYNC,
    CHAT,
    DETACH,
    DONE,
    ONCE,
    SSE,
    chat,
    delta,
    events,
    payloads,
    streamed,
    text,
    typed,
)
from tests.support import until

ORIGIN = "https://app.example"
SITE = {"gateway": ["--cors-origin", f"{ORIGIN.upper()}/", "--keep-alive", 0.1]}


def event_source(web, url):
    """What a browser's EventSource hears. It reconnects after every 200, with the last id."""
    heard, headers = [], {"Accept": SSE}
    for _ in range(3):
        reply = web.get(url, headers)
        if reply.status != 200:
            return heard, reply.status
        assert reply.headers["Content-Type"] == SSE
        heard += reply.events
        headers["Last-Event-ID"] = [event.id for event in heard if event.id][-1]
    raise AssertionError("it would reconnect forever")


def test_a_detached_job_outlives_its_connection_and_resumes_after_any_event(web, engine):
    engine.inject("hold", after=3)
    call = web.start(streamed(), DETACH)
    seen = call.take(4)
    call.close()
    assert web.state(call.job) == "running"
    rest = web.follow(call.job, seen[-1].id)
    engine.release()
    seen += rest.events
    assert read(text(seen)).tokens == 8
    assert seen[-1].data == "[DONE]"
    assert len({event.id for event in seen} - {None}) == len(seen)

    assert payloads(web.follow(call.job).events) == payloads(seen)
    for place, event in enumerate(seen[:-1], 1):
        assert payloads(web.follow(call.job, event.id).events) == payloads(seen[place:])
    assert web.follow(call.job, seen[-1].id).status == 204


def test_a_stream_resumed_in_a_silence_gets_its_status_line_and_comments(web, engine):
    engine.inject("hold", after=3)
    call = web.start(streamed(), DETACH)
    seen = call.take(4)
    rest = web.follow(call.job, seen[-1].id)
    assert (rest.status, rest.headers["Content-Type"]) == (200, SSE)
    assert [rest.line() for _ in range(2)] == [b": keep-alive\n"] * 2
    engine.release()
    assert read(text(seen + rest.events)).tokens == 8


def test_a_detached_request_gets_its_answer_even_if_that_is_not_to_be_kept(web, engine):
    engine.configure(pace=0)
    calls = [web.post(chat(stream=n % 2 == 0), DETACH | {"X-Fabric-Keep": "0"}) for n in range(30)]
    assert {call.status for call in calls} == {200}
    until(lambda: web.get(f"/v1/jobs/{calls[-1].job}").status == 404)


def test_a_client_can_reconnect_after_every_event_while_the_answer_flows(web, engine):
    engine.configure(pace=0.005)
    job = web.post(streamed(100), ASYNC).job
    seen = []
    while not seen or seen[-1].data != "[DONE]":
        call = web.follow(job, seen[-1].id if seen else None)
        seen += call.take(1)
        assert seen[-1].id and call.headers["Content-Type"] == SSE
        call.close()
    assert read(text(seen)).tokens == 100


def test_a_client_whose_gateway_is_killed_carries_on_through_another(site, web, engine):
    doomed, first = site.another_gateway()
    engine.inject("hold", after=3)
    call = first.start(streamed(), DETACH)
    seen = call.take(4)
    doomed.kill()
    engine.release()
    assert read(text(seen + web.follow(call.job, seen[-1].id).events)).tokens == 8


def test_a_repeated_request_resumes_too(web, engine):
    headers = DETACH | {"Idempotency-Key": "resume"}
    first = web.post(streamed(), headers)
    requests = engine.stats().requests
    again = web.post(streamed(), headers | {"Last-Event-ID": first.events[2].id})
    assert (again.job, payloads(again.events)) == (first.job, payloads(first.events[3:]))
    assert engine.stats().requests == requests
    assert web.post(streamed(9), headers).problem == (400, "invalid_request")


def test_respond_async_answers_before_the_job_does(site, web, engine):
    engine.inject("hold")
    accepted = web.post(chat(max_tokens=5), {"Prefer": "wait=5, Respond-Async"})
    job = accepted.json["id"]
    assert (accepted.status, accepted.job, accepted.headers["Location"]) == (202, job, f"/v1/jobs/{job}")
    site.held()
    shown = web.get(f"/v1/jobs/{job}").json
    assert (shown["id"], shown["state"], "result" in shown) == (job, "running", False)

    engine.release()
    until(lambda: web.state(job) == "done")
    result = web.get(f"/v1/jobs/{job}").json["result"]
    assert read(result["choices"][0]["message"]["content"]).tokens == 5
    assert web.get(accepted.json["stream_url"]).json == result


@pytest.mark.parametrize(
    ("headers", "origin"),
    [
        ({}, None),
        ({"Host": "llm.example", "X-Forwarded-Proto": "HTTPS, http"}, "https://llm.example"),
        ({"Host": "[::1]:81", "X-Forwarded-Proto": "javascript"}, "http://[::1]:81"),
        *(({"Host": host}, None) for host in ["", "a@b.example", "a.example/?", 'a"<b>', "é", "a" * 300]),
    ],
)
def test_a_stream_url_has_the_address_by_which_the_client_came(web, headers, origin):
    accepted = web.post(chat(), ASYNC | headers)
    assert accepted.json["stream_url"].startswith(f"{origin or web.url}/v1/jobs/{accepted.job}/stream?")


def test_a_detached_request_that_is_not_streamed_waits_for_its_reply(site, web, engine):
    assert web.post(chat(), DETACH).json["choices"]
    engine.inject("hold")
    call = web.start(chat(), DETACH | {"Idempotency-Key": "whole"})
    site.held()
    call.close()
    requests = engine.stats().requests
    engine.release()
    assert web.post(chat(), DETACH | {"Idempotency-Key": "whole"}).json["choices"]
    assert engine.stats().requests == requests


def test_binary_output_is_read_from_the_stream_route(web, engine):
    engine.reply(b"\xff\n\n\x00", content_type="audio/wav")
    accepted = web.post({"model": "m"}, ASYNC, path="/v1/audio/speech")
    audio = web.get(accepted.json["stream_url"])
    assert (audio.headers["Content-Type"], audio.body) == ("audio/wav", b"\xff\n\n\x00")
    shown = web.get(f"/v1/jobs/{accepted.job}").json
    assert (shown["content_type"], shown["result"]) == ("audio/wav", None)


def result_of(web, engine, route, *said):
    engine.reply(*said, content_type=SSE)
    return web.get(f"/v1/jobs/{web.post(streamed(), DETACH, path=route).job}").json["result"]


@pytest.mark.parametrize("server", ["llama-server", "ollama"])
def test_a_streamed_jobs_result_has_the_unstreamed_shape(web, engine, server):
    def result(name):
        capture = captures.load(f"{server}/{name}_stream")
        return result_of(web, engine, capture.route, capture.body)

    [choice] = result("chat")["choices"]
    said = text(events(captures.load(f"{server}/chat_stream").body))
    assert (choice["message"], choice["finish_reason"]) == ({"role": "assistant", "content": said}, "length")
    assert result("completions")["choices"][0]["text"]
    assert result("responses")["output"][0]["content"][0]["text"]
    message = result("messages")
    assert message["content"][0]["text"] and message["stop_reason"] and message["usage"]["output_tokens"]


def test_tool_calls_are_joined_in_a_result(web, engine):
    def piece(**function):
        return delta(tool_calls=[{"index": 0, "function": function}])

    said = piece(name="f", arguments='{"a"'), piece(arguments=":1}"), delta("tool_calls"), DONE
    [call] = result_of(web, engine, CHAT, *said)["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "f", "arguments": '{"a":1}'}

    said = [
        typed("message_start", message={}),
        typed("content_block_start", index=0, content_block={"type": "tool_use", "input": {}}),
        *(typed("content_block_delta", index=0, delta={"partial_json": p}) for p in ('{"a"', ":1}")),
        typed("message_stop"),
    ]
    assert result_of(web, engine, "/v1/messages", *said)["content"] == [
        {"type": "tool_use", "input": {"a": 1}}
    ]


def test_delete_cancels_a_job_and_leaving_its_stream_does_not(site, web, engine):
    engine.inject("hold", after=2)
    job = web.post(streamed(), ASYNC).job
    leaving, staying = web.follow(job), web.follow(job)
    assert payloads(leaving.take(3)) == payloads(staying.take(3))
    leaving.close()
    engine.release(tokens=1)
    assert text(staying.take(1))

    assert web.delete(f"/v1/jobs/{job}").json["state"] == "cancelled"
    assert [event.json["error"]["code"] for event in staying.events] == ["job_cancelled"]
    assert web.get(f"/v1/jobs/{job}").json["error"]["code"] == "job_cancelled"
    assert web.delete(f"/v1/jobs/{job}").status == 200
    site.idle()


def test_linger_cancels_a_job_whose_page_has_gone(web, engine):
    engine.inject("hold")
    job = web.post(streamed(), ASYNC | {"X-Fabric-Linger": "0.2"}).job
    until(lambda: web.state(job) == "cancelled")


def test_an_event_source_stops_reconnecting_however_the_job_ends(web, engine):
    def heard(body):
        return event_source(web, web.post(body, ASYNC | ONCE).json["stream_url"])

    seen, status = heard(streamed())
    assert (read(text(seen)).tokens, seen[-1].data, status) == (8, "[DONE]", 204)

    [whole], status = heard(chat())
    assert (whole.json["object"], status) == ("chat.completion", 204)

    engine.inject("cut", after=2)
    seen, status = heard(streamed())
    assert (seen[-1].json["error"]["code"], status) == ("stream_interrupted", 204)

    engine.inject("status", status=400)
    assert heard(streamed()) == ([], 400)


def test_openais_client_reads_a_detached_stream_through_a_silence(web, engine):
    engine.inject("hold", after=2)
    stream = web.openai().chat.completions.create(**streamed(), extra_headers=DETACH)
    clock = web.follow(stream.response.headers["X-Fabric-Job-Id"])
    for _ in range(3):
        until(lambda: clock.line().startswith(b": keep-alive"))
    engine.release()
    assert read("".join(chunk.choices[0].delta.content or "" for chunk in stream)).tokens == 8


def test_what_is_not_a_job_or_an_event_id_is_refused(web):
    for job in ["nonsense", f"job-0-{'0' * 32}", f"job-7-{'0' * 32}", f"job-9999-{'0' * 32}", "%00*"]:
        for reply in web.get(f"/v1/jobs/{job}"), web.follow(job), web.delete(f"/v1/jobs/{job}"):
            assert reply.problem == (404, "job_not_found")
    job = web.post(streamed(), DETACH).job
    for after in ["7", "é", "x" * 5000]:
        refused = web.follow(job, after)
        assert refused.problem == (400, "invalid_request") and b"Last-Event-ID" in refused.body
    other = web.post(streamed(), DETACH).events[1].id
    assert web.follow(job, other).problem == (502, "stream_interrupted")


def test_only_a_chosen_origin_may_read_replies(web):
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,prefer",
    }
    allowed = web.post(None, {"Origin": ORIGIN} | asking, method="OPTIONS")
    assert (allowed.status, allowed.headers["Access-Control-Allow-Origin"]) == (204, ORIGIN)
    assert allowed.headers["Access-Control-Allow-Headers"] == "authorization,prefer"
    assert "DELETE" in allowed.headers["Access-Control-Allow-Methods"]
    for body in streamed(), chat(), chat(model="nothing"):
        headers = web.post(body, {"Origin": ORIGIN}).headers
        assert (headers["Access-Control-Allow-Origin"], headers["Vary"]) == (ORIGIN, "Origin")
        assert "X-Fabric-Job-Id" in headers["Access-Control-Expose-Headers"]

    other = {"Origin": f"{ORIGIN}.example"}
    for reply in web.post(None, other | asking, method="OPTIONS"), web.post(chat(), other):
        assert "Access-Control-Allow-Origin" not in reply.headers


@pytest.mark.parametrize(("flags", "allowed"), [([], None), (["--cors-origin", "*"], "*")])
def test_no_origin_is_allowed_unless_told(site, flags, allowed):
    gateway, web = site.another_gateway(*flags)
    assert web.get("/v1/models", {"Origin": ORIGIN}).headers["Access-Control-Allow-Origin"] == allowed
    gateway.close()
