"""What goes to an engine, and what becomes of the connection."""

import asyncio
import json
import ssl

import pytest
import trustme

from fabric.errors import InvalidRequest
from fabric.jobs import Request
from fabric.protocol import routes
from fabric.worker.engine.engine import Engine
from tests.engines.scripted import (
    ASKS_USAGE,
    CLOSE,
    DONE,
    HANG,
    ScriptedEngine,
    answer_in,
    attempt,
    call_piece,
    chat,
    chunk,
    document,
    head,
    reply,
    run,
    says,
)
from tests.support import eventually

HELLO = says("hello")


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        *((s, "rejected") for s in (400, 413, 422, 501)),
        (404, "not_found"),
        *((s, "failed") for s in (408, 429, 500, 503)),
    ],
)
async def test_a_status_says_whose_fault_it_is(server, engine, status, kind):
    server.replies.append(reply(b"<p>\xff", b"no</p>", content_type="text/html", status=status))
    output = await attempt(engine)
    upstream_error = output.result.upstream_error
    assert (output.kind, output.head) == (kind, None)
    assert (upstream_error.status, upstream_error.content_type, upstream_error.body) == (
        status,
        "text/html",
        b"<p>\xffno</p>",
    )


@pytest.mark.parametrize(
    ("status", "message", "shown"),
    [(401, "Bad key sk-1", None), (403, "Forbidden", 502), (404, "The model `m` does not exist.", 502)],
)
async def test_a_refused_key_or_model_is_the_engines_fault(server, engine, status, message, shown):
    server.replies.append(document({"error": {"message": message}}, status))
    result = (await attempt(engine)).result
    assert (result.kind, result.upstream_error and result.upstream_error.status) == ("denied", shown)
    assert message not in result.reason


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("12", 12), ("Fri, 31 Dec 2100 23:59:59 GMT", 86_400), ("-1", 0), ("nan", 0), ("soon", 0)],
)
async def test_retry_after_is_a_number_or_a_date(server, engine, header, seconds):
    server.replies.append([head(status=429, framing=f"Retry-After: {header}\r\nContent-Length: 0")])
    assert (await attempt(engine)).result.upstream_error.retry_after == seconds


async def test_an_endless_error_body_is_cut_off(server, engine):
    server.replies.append(reply(bytes(3 << 20), HANG, status=500))
    assert len((await attempt(engine)).result.upstream_error.body) == 1 << 20


@pytest.mark.parametrize(
    "steps",
    [
        [head(framing=f"Content-Length: {len(HELLO)}"), HELLO],
        [head(framing="Connection: close"), HELLO.removesuffix(DONE), CLOSE],
        [b"HTTP/1.1 100 Continue\r\n\r\n", *reply(HELLO)],
        reply(HELLO, content_type="Text/Event-Stream; charset=utf-8"),
        reply(HELLO, b"data: more\n\n"),
    ],
    ids=["length", "until close", "100 first", "letter case", "more after the end"],
)
async def test_any_framing_will_do(server, engine, steps):
    server.replies += [steps, steps]
    for _ in range(2):
        output = await attempt(engine)
        assert (output.kind, output.data) == ("done", HELLO)


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ([b"SSH-2.0\r\n"], "not plain"),
        ([head(), b"zz\r\n"], "not plain"),
        ([head(framing="Content-Encoding: gzip\r\nContent-Length: 1"), b"x"], "uncompressed"),
        (document({}, 307), "redirects"),
    ],
)
async def test_a_reply_that_cannot_be_read_is_a_failed_attempt(server, engine, steps, reason):
    server.replies.append(steps)
    output = await attempt(engine)
    assert (output.kind, output.data) == ("failed", b"")
    assert reason in output.result.reason


async def test_one_connection_serves_calls_of_every_outcome(server, engine):
    server.replies += [reply(HELLO), document({}, 400), document({}, 500), reply(chunk("a"))]
    for kind in ("done", "rejected", "failed", "failed"):
        assert (await attempt(engine)).kind == kind
        await eventually(lambda: engine._client.pool._idle)
    assert server.connections == 1


@pytest.mark.parametrize("how", ["while idle", "with a 408", "as the request arrives"])
async def test_closing_an_idle_connection_fails_no_attempt(server, engine, how):
    if how == "as the request arrives":
        server.replies.append([CLOSE])
    elif how == "with a 408":
        [connection] = server.open
        connection.write(head(status=408, framing="Content-Length: 0"))
        await eventually(lambda: not server.open)
    else:
        await server.hang_up()
    server.replies.append(reply(HELLO))
    assert (await attempt(engine)).data == HELLO


async def test_a_request_that_a_new_connection_drops_is_not_sent_again(server, connect):
    server.replies += [[CLOSE], reply(HELLO)]
    assert ((await attempt(await connect())).kind, len(server.requests)) == ("crashed", 1)


async def test_a_job_with_one_attempt_is_not_sent_again_when_a_reused_connection_closes(server, engine):
    server.replies += [[CLOSE], reply(HELLO)]
    assert ((await attempt(engine, at_most_once=True)).kind, len(server.requests)) == ("crashed", 1)


async def test_idle_connections_are_let_go(server, engine):
    assert server.open
    await eventually(lambda: not server.open)


async def test_an_engine_that_is_down_never_saw_the_request(server, connect):
    await server.die()
    assert (await attempt(await connect())).kind == "unreachable"


@pytest.mark.parametrize(
    "steps", [[HANG], reply(HANG), reply(chunk("a"), HANG)], ids=["queued", "prefill", "decode"]
)
@pytest.mark.parametrize("stream", [False, True])
async def test_cancelling_hangs_up(server, connect, steps, stream):
    server.replies.append(steps)
    task = asyncio.create_task(attempt(await connect(), chat(stream=stream)))
    await eventually(lambda: server.requests)
    task.cancel()
    await eventually(lambda: not server.open)
    assert task.cancelled()


PINGS = [0.02, b": ping\n\n"] * 60


@pytest.mark.parametrize(
    ("limit", "steps", "reason"),
    [
        ("first_token_timeout", [HANG], "No first token"),
        ("first_token_timeout", reply(chunk("", role="assistant"), HANG), "No first token"),
        ("token_timeout", reply(chunk("a"), HANG), "stalled"),
        ("token_timeout", reply(chunk("a"), b'data: {"cho', HANG), "stalled"),
    ],
)
async def test_a_stall_fails_the_attempt_and_hangs_up(server, connect, limit, steps, reason):
    server.replies.append(steps)
    output = await attempt(await connect(**{limit: 0.2}))
    assert output.kind == "failed"
    assert reason in output.result.reason
    await eventually(lambda: not server.open)


async def test_pings_are_a_sign_of_life_before_and_after_the_first_token(server, connect):
    server.replies.append(reply(*PINGS, chunk("a"), *PINGS, HELLO))
    assert (await attempt(await connect(first_token_timeout=1, token_timeout=1))).kind == "done"


async def test_ollama_may_write_a_tool_call_in_silence(server, connect):
    engine = await connect("ollama", token_timeout=0.3)
    steps = reply(chunk("a"), 0.6, call_piece(0, "{}", "f"), chunk(finish="tool_calls"), DONE)
    server.replies += [steps, reply(chunk("a"), HANG)]
    assert (await attempt(engine, chat(tools=[{"type": "function"}]))).kind == "done"
    assert "stalled for 0.3 s" in (await attempt(engine)).result.reason


async def test_the_held_pieces_of_a_tool_call_are_a_sign_of_life(server, connect):
    pieces = [0.02, call_piece(0, " ")] * 60
    server.replies.append(reply(call_piece(0, "{}", "f"), *pieces, chunk(finish="tool_calls"), DONE))
    output = await attempt(await connect(first_token_timeout=1, token_timeout=1))
    assert (output.kind, len(output.writes)) == ("done", 1)


async def test_each_timeout_keeps_to_its_own_part_of_a_stream(server, connect):
    whole = {"choices": [{"finish_reason": "stop"}]}
    server.replies += [[0.3, *reply(HELLO)], [0.3, *document(whole)], reply(*[chunk("a"), 0.02] * 100, HELLO)]
    assert (await attempt(await connect(token_timeout=0.1))).kind == "done"
    hasty = await connect(first_token_timeout=0.1, token_timeout=0.1)
    assert (await attempt(hasty, chat(stream=False))).kind == "done"
    steady = await attempt(await connect(first_token_timeout=1.5, token_timeout=1.5))
    assert answer_in(steady.data).text == "a" * 100 + "hello"


async def test_a_jobs_headers_go_along_but_never_replace_the_engines(server, connect):
    engine = await connect(headers={"Authorization": "Bearer key", "X-Team": "é: a, b"})
    await attempt(engine, headers={"traceparent": "00-1", "authorization": "theirs", "Content-Length": "1"})
    [request] = server.requests
    assert request.json == chat(**ASKS_USAGE)
    assert (
        request.headers.items()
        >= {"authorization": "Bearer key", "x-team": "é: a, b", "traceparent": "00-1"}.items()
    )


async def test_a_line_break_in_a_jobs_header_is_the_callers_error(server, engine):
    output = await attempt(engine, headers={"X-Note": "a\r\nX-Other: b"})
    assert (output.kind, server.requests) == ("rejected", [])


@pytest.mark.parametrize(
    ("tail", "prefix"), [("", ""), ("/", ""), ("/v1", ""), ("/v1/ ", ""), ("/llm 1/v1", "/llm%201")]
)
async def test_the_url_may_have_credentials_and_a_path(server, connect, tail, prefix):
    engine = await connect(url=server.url.replace("//", "//me:p%40ss@") + tail)
    await attempt(engine)
    [request] = server.requests
    assert (request.route, request.headers["authorization"]) == (prefix + routes.CHAT, "Basic bWU6cEBzcw==")
    assert engine.address == server.url + prefix


@pytest.mark.parametrize(
    ("url", "headers"),
    [
        *(
            (url, {})
            for url in ("", "localhost:80", "ftp://a", "http://", "http://a:secret", "http://a/?key=secret")
        ),
        *(("http://a", h) for h in ({"A B": "secret"}, {"A": "secret\nB: c"}, {"content-length": "secret"})),
    ],
)
def test_a_bad_url_or_header_is_refused_without_being_quoted(url, headers):
    with pytest.raises(InvalidRequest) as error:
        Engine(url, headers=headers)
    assert "secret" not in str(error.value)


async def test_https_checks_the_certificate(connect, tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    async with ScriptedEngine(context) as server:
        server.replies.append(reply(HELLO))
        refused = await attempt(await connect(url=server.url))
        assert (refused.kind, "certificate" in refused.result.reason) == ("unreachable", True)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert (await attempt(await connect(url=server.url))).data == HELLO


@pytest.mark.parametrize("name", ["llama3:latest", "org/model 7B", '{a}"\\', "模型-é"])
@pytest.mark.parametrize("named", [b'"model":"alias",', b""])
@pytest.mark.parametrize("rest", [b'"zeta":[1.10, 1e999, {"model": "alias"}]', b'"zeta":["\\ud83d",NaN]'])
async def test_the_model_gets_the_engines_name_and_the_rest_is_left(server, engine, name, named, rest):
    await run(engine, Request(routes.CHAT, b"{%b%b}" % (named, rest), "alias"), engine_model=name)
    assert json.loads(server.requests[0].body)["model"] == name
    assert rest in server.requests[0].body


@pytest.mark.parametrize(("named", "sent"), [("pool", "there"), ("large-v3", "large-v3"), (None, None)])
async def test_to_another_service_model_may_be_a_parameter_of_its_own(server, engine, named, sent):
    await run(engine, Request("/speak", json.dumps({"model": named}).encode(), "pool"), engine_model="there")
    assert server.requests[0].json == {"model": sent}


def form(**fields):
    part = '--b\r\nContent-Disposition: form-data; name="{}"\r\n\r\n{}\r\n'
    return ("".join(part.format(*field) for field in fields.items()) + "--b--\r\n").encode()


UPLOAD = 'Content-Disposition: form-data; name="model"\r\n\r\nalias'


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        (form(file=UPLOAD, model="alias"), form(file=UPLOAD, model="é/1")),
        (form(file=UPLOAD), form(model="é/1", file=UPLOAD)),
    ],
)
async def test_a_form_gets_the_engines_name_too(server, engine, given, sent):
    request = Request(routes.TRANSCRIPTIONS, given, "alias", content_type='multipart/form-data; boundary="b"')
    await run(engine, request, engine_model="é/1")
    assert server.requests[0].body == sent
