"""Every way to write a stream, and every way for a reply to go wrong."""

import base64
import json
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabric.jobs import Request
from fabric.protocol import routes, sse
from fabric.protocol.chat import ChatAccumulator
from tests.engines.scripted import (
    CLOSE,
    DONE,
    HANG,
    JSON,
    answer_in,
    attempt,
    call_piece,
    chat,
    chunk,
    cut,
    document,
    event,
    payloads,
    reply,
    run,
    says,
    usage,
)

WORDS = [
    "naïve ",
    "日本語🦊",
    "\u2028\u2029\x85",
    "\n\ndata: [DONE]\n\n",
    '{"error": {"code": 500}}',
    "[DONE]",
    "\r",
]
TIDY = says(*WORDS)
SPELLINGS = {
    "tidy": TIDY,
    "CRLF": TIDY.replace(b"\n", b"\r\n"),
    "CR": TIDY.replace(b"\n", b"\r"),
    "BOM": b"\xef\xbb\xbf" + chunk(WORDS[0]) + says(*WORDS[1:]),
    "comments": b":\n\n" + TIDY.replace(b"}\n\n", b'}\n: "error"\n\n: ping\n\n'),
    "other fields": TIDY.replace(b"data: {", b"event: message\nid: 7\nretry: 9\ndata: {"),
    "no space": (b"\n" + TIDY).replace(b"\ndata: ", b"\ndata:")[1:],
    "several data lines": TIDY.replace(b'"choices":', b'\ndata: "choices":\ndata:'),
    "spare blank lines": TIDY.replace(b"\n\n", b"\n\n\n"),
    "no last blank line": TIDY.rstrip(),
    "no [DONE]": TIDY.removesuffix(DONE),
    "words as keep-alive": TIDY.replace(b"}\n\n", b"}\n\ndata: ping\n\n"),
}


def read(data):
    """As the SDK does."""
    answer = ChatAccumulator()
    for _, piece in sse.split(data):
        answer.add(sse.payload(piece))
    return answer


@pytest.mark.parametrize("spelling", SPELLINGS)
async def test_any_spelling_in_any_pieces_gives_the_same_text(server, engine, spelling):
    stream, random = SPELLINGS[spelling], Random(spelling)
    for pieces in (1, 3, 30, len(stream)):
        server.replies.append(reply(*cut(stream, random, pieces)))
        output = await attempt(engine)
        answer = read(output.data)
        assert (output.kind, answer.text, answer.finish_reason) == ("done", "".join(WORDS), "stop")
        assert output.tokens == len(WORDS)
        assert sse.payload([*sse.split(output.data)][-1][1]) == b"[DONE]"


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\n")), min_size=1)),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.randoms(use_true_random=False),
)
def test_the_splitter_finds_the_same_payloads_wherever_reads_end(events, newline, random):
    stream = "".join("".join(f"data: {line}{newline}" for line in lines) + newline for lines in events)
    splitter = sse.Splitter()
    found = [e for piece in cut(stream.encode() + b":", random) for e in splitter.feed(piece)]
    assert [sse.payload(e).decode() for e in found] == ["\n".join(lines) for lines in events]


async def test_an_event_of_megabytes(server, engine):
    stream = says("é" * 2_000_000, "end")
    server.replies.append(reply(*cut(stream, Random(1), 200)))
    output = await attempt(engine)
    assert output.kind == "done"
    assert output.data == stream


@pytest.mark.parametrize("odd", [b'"logprobs": -Infinity', b'"note": "\\ud83d"', b'"note": "\xff"'])
async def test_json_that_is_not_quite_json_passes(server, engine, odd):
    stream = says("a", "b").replace(b'"delta": {', b'%b, "delta": {' % odd)
    server.replies.append(reply(stream))
    output = await attempt(engine)
    assert (output.kind, output.data, read(output.data).text) == ("done", stream, "ab")


async def test_interleaved_tool_calls_stay_apart(server, engine):
    pieces = [
        call_piece(0, "", "f"),
        call_piece(1, '{"y"', "g"),
        call_piece(0, '{"x":1}'),
        call_piece(1, ":2}"),
    ]
    server.replies.append(reply(*pieces, chunk(finish="tool_calls"), DONE))
    output = await attempt(engine)
    assert output.data.startswith(b"".join(pieces))
    assert [(call["id"], call["function"]) for call in read(output.data).tool_calls] == [
        ("call-f", {"name": "f", "arguments": '{"x":1}'}),
        ("call-g", {"name": "g", "arguments": '{"y":2}'}),
    ]


async def test_choices_that_finish_apart_are_done_only_with_the_last(server, engine):
    early = chunk("a") + chunk("x", index=1) + chunk(finish="stop") + chunk("y", index=1)
    server.replies += [reply(early, DONE), reply(early, chunk(finish="length", index=1), DONE)]
    assert (await attempt(engine, chat(n=2))).kind == "failed"
    output = await attempt(engine, chat(n=2))
    answers = [answer_in(output.data, index) for index in (0, 1)]
    assert output.kind == "done"
    assert [(a.text, a.finish_reason) for a in answers] == [("a", "stop"), ("xy", "length")]


@pytest.mark.parametrize("beside_text", [False, True])
async def test_usage_arrives_alone_or_beside_the_last_text(server, engine, beside_text):
    last, counts = chunk("b", finish="stop"), usage(5, 7)
    end = event(payloads(counts)[0] | payloads(last)[0]) if beside_text else last + counts
    server.replies.append(reply(chunk("a"), end, DONE))
    output = await attempt(engine, chat(stream_options={"include_usage": True}))
    assert output.data == chunk("a") + end + DONE
    assert (output.result.input_tokens, output.result.output_tokens) == (5, 7)
    assert (read(output.data).text, read(output.data).usage.completion_tokens) == ("ab", 7)


async def test_unheard_of_fields_pass_both_ways_to_the_byte(server, engine):
    body = b'{ "model":"m",\n"stream":true, "messages":[{"reasoning":"\\u00e9"}], "zeta":1.10, "big":1e999 }'
    logprobs = event({"choices": [{"delta": {"content": "a"}, "logprobs": {"content": []}}], "zeta": [1]})
    stream = chunk(reasoning="r") + chunk(reasoning_content="s") + logprobs + chunk(sparkle={"x": 1})
    stream += event({"choices": "unheard of"}) + chunk(finish="eos_token") + DONE
    server.replies.append(reply(stream))
    output = await run(engine, Request(routes.CHAT, body, "m", streamed=True))
    sent = body[:-1] + b',"stream_options":{"include_usage":true}}'
    assert (server.requests[0].body, output.data, output.kind) == (sent, stream, "done")
    assert (read(stream).reasoning, read(stream).finish_reason) == ("rs", "eos_token")


ERRORS = {
    "vLLM": lambda code: event({"error": {"message": "no", "type": "x", "param": None, "code": code}}),
    "code as text": lambda code: event({"error": {"message": "no", "code": str(code)}}),
    "no wrapper": lambda code: event({"object": "error", "message": "no", "code": code}),
    "named event": lambda code: b"event: error\n" + event({"message": "no", "code": code}),
    "own field": lambda code: b'error: {"code": %d, "message": "no"}\n\n' % code,
    "beside choices": lambda code: event({"choices": [{"delta": {}}], "error": {"code": code}}),
}


@pytest.mark.parametrize("shape", ERRORS)
@pytest.mark.parametrize("before", [b"", says("a", finish=None)], ids=["at once", "after text"])
async def test_an_error_event_fails_the_attempt_and_is_the_callers_if_4xx(server, engine, shape, before):
    for code, kind in {400: "rejected", 422: "rejected", 408: "failed", 429: "failed", 500: "failed"}.items():
        for end in ([], [DONE], [HANG]):
            server.replies.append(reply(before, ERRORS[shape](code), *end))
            output = await attempt(engine)
            assert (output.kind, output.data) == (kind, before)
            assert (output.result.upstream_error.status, output.result.upstream_error.body) == (
                code,
                ERRORS[shape](code),
            )


@pytest.mark.parametrize(
    "end",
    [
        b"",
        DONE,
        b": ping\n\n",
        chunk("") + DONE,
        usage(5, 1) + DONE,
        event({"error": "out of memory"}) + DONE,
        event({"error": {"message": "TGI says 422 for anything", "http_status_code": 422}}) + DONE,
        b"event: error\ndata: oops\n\n",
        b'data: {"choices": [\n\n' + chunk(finish="stop") + DONE,
        chunk(finish="abort") + DONE,
        chunk(finish="recover_stop") + DONE,
        chunk(finish="pd_reschedule") + DONE,
    ],
)
@pytest.mark.parametrize("before", [b"", says("a", finish=None)], ids=["at once", "after text"])
async def test_an_end_with_no_true_finish_reason_is_a_failed_attempt(server, engine, before, end):
    server.replies.append(reply(before, end))
    output = await attempt(engine)
    assert (output.kind, output.resume) == ("failed", "continue" if before else "restart")
    assert b"[DONE]" not in output.data
    assert read(output.data).finish_reason is None


async def test_nothing_is_delivered_before_the_first_output(server, engine):
    server.replies.append(reply(b": ping\n\n", chunk("", role="assistant"), CLOSE))
    output = await attempt(engine)
    assert (output.kind, output.head, output.data) == ("crashed", None, b"")


@pytest.mark.parametrize(("sent", "finish"), [(chunk("b"), "length"), (chunk("b", finish="stop"), "stop")])
async def test_an_engine_that_dies_with_all_said_leaves_a_whole_answer(server, engine, sent, finish):
    server.replies.append(reply(chunk("a"), sent, CLOSE))
    output = await attempt(engine, chat(max_tokens=2, stream_options={"include_usage": True}))
    answer = read(output.data)
    assert (output.kind, answer.text, answer.finish_reason) == ("done", "ab", finish)
    assert answer.usage.completion_tokens == 2
    # Had the worker died too, Redis would have added the same.
    (_, resume, foreseen), (trailer, _, _) = output.writes[-2:]
    assert (resume, foreseen) == ("finished", trailer)
    assert trailer.endswith(DONE)


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ({"choices": [{"message": {"content": '"error":'}, "finish_reason": "stop"}], "error": None}, "done"),
        ({"choices": [{"finish_reason": "stop"}, {"finish_reason": None}]}, "failed"),
        ({"choices": [{"finish_reason": "abort"}]}, "failed"),
        ({"choices": []}, "failed"),
        ([], "failed"),
        ({"error": {"code": 500}}, "failed"),
        ({"error": {"type": "invalid_request_error"}}, "rejected"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_whole_reply_is_judged_by_the_same_rules(server, engine, body, kind, stream):
    server.replies.append(document(body))
    output = await attempt(engine, chat(stream=stream))
    assert (output.kind, output.data) == (kind, json.dumps(body).encode() if kind == "done" else b"")


@pytest.mark.parametrize(
    "vector",
    [[0.25] * 500_000, base64.b64encode(bytes(4 << 20)).decode(), [1, float("nan")]],
    ids=["floats", "base64", "NaN"],
)
async def test_embeddings_pass_unchanged(server, engine, vector):
    body = {"data": [{"embedding": vector}], "usage": {"prompt_tokens": 3}}
    server.replies.append(document(body))
    output = await attempt(engine, {"model": "m", "input": "x" * (4 << 20)}, routes.EMBEDDINGS)
    assert (output.kind, output.result.input_tokens) == ("done", 3)
    assert output.data == json.dumps(body).encode()
    assert len(server.requests[0].json["input"]) == 4 << 20


@pytest.mark.parametrize(
    "data", [None, [], [{}], *([{"embedding": [1]}, {"embedding": v}] for v in ([], "", None))]
)
async def test_an_empty_embedding_is_an_error(server, engine, data):
    server.replies.append(document({"data": data}))
    output = await attempt(engine, {"model": "m", "input": "x"}, routes.EMBEDDINGS)
    assert (output.kind, output.data) == ("failed", b"")
    assert "empty embedding" in output.result.reason


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_binary_reply_passes_unchanged_and_half_of_one_fails(server, engine, streamed):
    audio, request = Random(1).randbytes(3 << 20), Request(routes.SPEECH, b'{"model":"m"}', "m", streamed)
    server.replies += [reply(audio, *end, content_type="audio/wav") for end in ([], [CLOSE])]
    whole, half = await run(engine, request), await run(engine, request)
    assert (whole.kind, whole.head.content_type) == ("done", "audio/wav")
    assert whole.data == audio
    assert (half.kind, half.resume) == ("crashed", "never" if streamed else "restart")


async def test_output_past_the_limit_is_not_retried(server, connect):
    server.replies.append(reply(b"x" * 600, b"x" * 600, HANG, content_type=JSON))
    output = await attempt(await connect(max_output=1000), chat(stream=False))
    assert (output.kind, output.data) == ("rejected", b"")
