"""The request that goes on from half an answer, and the seam between the two replies."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabric.protocol import routes
from fabric.worker.engine.faults import EndAttempt
from fabric.worker.resume.stitch import Repeat
from tests.engines.scripted import (
    ASKS_USAGE,
    CLOSE,
    DONE,
    HANG,
    answer_in,
    attempt,
    call_piece,
    chat,
    chunk,
    document,
    event,
    payloads,
    reply,
    says,
    usage,
)

HALF = says("One", " two", finish=None)
REST = says(" three", id="second")
GREEDY = chat(temperature=0)
FLAGS = {"continue_final_message": True, "add_generation_prompt": False}


def assistant(text):
    return {"role": "assistant", "content": text}


def text(words, finish=None, **more):
    return event({"id": "first", "choices": [{"index": 0, "text": words, "finish_reason": finish, **more}]})


async def test_a_chat_goes_on_as_one_answer(server, engine):
    server.replies.append(reply(REST.removesuffix(DONE), usage(12, 1), DONE))
    output = await attempt(engine, chat(zeta=1), delivered=HALF)
    assert server.requests[0].json == chat(zeta=1, **FLAGS, **ASKS_USAGE) | {
        "messages": [*chat()["messages"], assistant("One two")]
    }
    assert payloads(HALF + output.data) == payloads(says("One", " two", " three"))
    assert (output.result.input_tokens, output.result.output_tokens) == (10, 3)


@pytest.mark.parametrize(
    ("kind", "given", "sent"),
    [
        ("vllm", {}, {}),
        ("vllm", {"max_tokens": None}, {"max_tokens": None}),
        ("vllm", {"max_tokens": 3}, {"max_tokens": 1}),
        ("vllm", {"max_completion_tokens": 9}, {"max_completion_tokens": 7}),
        (
            "vllm",
            {"max_tokens": 2, "max_completion_tokens": 9},
            {"max_tokens": 1, "max_completion_tokens": 7},
        ),
        ("vllm", {"max_tokens": 9, "min_tokens": 9}, {"max_tokens": 7, "min_tokens": 7}),
        ("vllm", {"min_tokens": 1}, {"min_tokens": 0}),
        ("llamacpp", {"n_predict": 9}, {"n_predict": 7}),
        ("llamacpp", {"max_tokens": -1}, {"max_tokens": -1}),
        ("ollama", {"max_completion_tokens": 9}, {"max_tokens": 7, "max_completion_tokens": 7}),
    ],
)
async def test_token_limits_are_carried_over(server, connect, kind, given, sent):
    await attempt(await connect(kind, continuation="on"), chat(**given), delivered=HALF)
    assert {k: v for k, v in server.requests[0].json.items() if k not in chat(**FLAGS, **ASKS_USAGE)} == sent


async def test_the_engines_running_count_is_preferred_to_counting_events(server, engine):
    delivered = event(payloads(usage(4, 6))[0] | payloads(chunk("Six tokens in one event"))[0])
    await attempt(engine, chat(max_tokens=10), delivered=delivered)
    assert server.requests[0].json["max_tokens"] == 4


@pytest.mark.parametrize(
    ("body", "delivered", "finish"),
    [
        (chat(max_tokens=2), HALF, "length"),
        (chat(), HALF + chunk(finish="stop"), "stop"),
        (chat(), says("a"), "stop"),
    ],
)
async def test_an_answer_that_was_all_delivered_needs_no_engine(server, engine, body, delivered, finish):
    output = await attempt(engine, body, delivered=delivered)
    stream = delivered + output.data
    assert (output.kind, server.requests, answer_in(stream).finish_reason) == ("done", [], finish)
    assert stream.count(DONE) == stream.count(b'"%b"' % finish.encode()) == 1


@pytest.mark.parametrize(
    ("kind", "flags", "tail"),
    [
        ("vllm", FLAGS, [assistant("Count: One two")]),
        ("llamacpp", {}, [assistant("Count: One two")]),
        ("vllm", {}, [assistant("Count: "), assistant("One two")]),
        ("sglang", {}, [{"role": "user", "content": "Count: "}, assistant("One two")]),
    ],
)
async def test_a_callers_last_assistant_message_keeps_its_meaning(server, connect, kind, flags, tail):
    body = chat(messages=[*chat()["messages"], assistant("Count: ")], **flags)
    await attempt(await connect(kind, continuation="on"), body, delivered=HALF)
    assert server.requests[0].json["messages"][1:] == tail


@pytest.mark.parametrize(
    ("fields", "echo", "limit"),
    [
        ({"max_tokens": 9}, b"", 7),
        ({}, b"", 14),
        ({"prompt": ["Go:"]}, b"", 14),
        ({"echo": True}, text("Go:"), 14),
    ],
)
async def test_a_completion_goes_on_from_a_longer_prompt(server, engine, fields, echo, limit):
    body, delivered = {"model": "m", "prompt": "Go:", "stream": True}, echo + text(" a") + text(" b")
    server.replies.append(reply(text(" c", "stop"), DONE))
    output = await attempt(engine, body | fields, routes.COMPLETIONS, delivered=delivered)
    assert server.requests[0].json == body | ASKS_USAGE | {"prompt": "Go: a b", "max_tokens": limit}
    assert (output.kind, answer_in(output.data).text) == ("done", " c")


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
async def test_text_after_an_empty_think_block_goes_on_as_text(server, engine, field):
    server.replies += [reply(chunk(**{field: "\n\n"}), chunk("One"), chunk(" two"), CLOSE), reply(REST)]
    first = await attempt(engine)
    rest = await attempt(engine, delivered=first.delivered)
    assert first.needs == ("text",)
    assert (rest.kind, answer_in(first.data + rest.data).text) == ("done", "One two three")
    assert server.requests[1].json["messages"][-1] == assistant("One two")


@pytest.mark.parametrize("said", ["<think>\nOne two", "<think>\nHm\n</think>\n\nOne two"])
@pytest.mark.parametrize(("kind", "raw"), [("sglang", True), ("vllm", False), ("llamacpp", False)])
async def test_reasoning_that_no_parser_took_out_is_never_given_to_a_template(
    server, connect, kind, raw, said
):
    """A template would close the think block or drop it, and the model would begin its answer again."""
    server.replies.append(reply(REST))
    output = await attempt(await connect(kind, continuation="on"), delivered=says(said, finish=None))
    assert (output.kind, answer_in(output.data).text) == (("done", " three") if raw else ("interrupted", ""))
    assert [request.json["messages"][-1] for request in server.requests] == [assistant(said)] * raw


async def test_logprob_offsets_go_on_counting(server, engine):
    server.replies.append(reply(text(" c", "stop", logprobs={"text_offset": [0]}), DONE))
    body = {"model": "m", "prompt": "Go:", "stream": True, "logprobs": 1}
    output = await attempt(
        engine, body, routes.COMPLETIONS, delivered=text(" ab", logprobs={"text_offset": [0]})
    )
    assert payloads(output.data)[0]["choices"][0]["logprobs"] == {"text_offset": [3]}


async def test_a_stop_string_across_the_seam_still_stops(server, engine):
    server.replies.append(reply(says(" th", "ree four", id="second", finish=None), HANG))
    output = await attempt(engine, chat(stop=["two three"]), delivered=HALF)
    answer = answer_in(HALF + output.data)
    assert (output.kind, answer.finish_reason, output.data.endswith(DONE)) == ("done", "stop", True)
    assert "ree" not in answer.text


@pytest.mark.parametrize(
    ("padded", "whole"), [(20, "One\ntwo"), (24, "One\n\ntwo")], ids=["trims", "does not"]
)
async def test_whitespace_that_a_template_trims_is_not_said_twice(server, engine, padded, whole):
    server.answers_probes = False
    server.replies += [reply(chunk("am", finish="length"), usage(size, 1), DONE) for size in (20, 20, padded)]
    server.replies.append(reply(says("\n", "two")))
    delivered = says("One", "\n", finish=None)
    assert answer_in(delivered + (await attempt(engine, delivered=delivered)).data).text == whole


@pytest.mark.parametrize(
    ("fields", "output", "sampled", "greedy"),
    [
        ({}, chunk("a"), "continue", "either"),
        (
            {"tools": [{}], "tool_choice": "auto", "response_format": {"type": "text"}},
            chunk("a"),
            "continue",
            "either",
        ),
        ({}, chunk("a", token_ids=[1]), "continue", "either"),
        ({}, chunk(reasoning_content="a") + chunk("b") + chunk("c"), "never", "replay"),
        ({}, chunk("a") + call_piece(0, "{", "f"), "never", "replay"),
        ({"user": "half a character: \ud83d"}, chunk("a"), "continue", "either"),
        ({"n": 2}, chunk("a"), "never", "replay"),
        ({"input_ids": [1]}, chunk("a"), "never", "replay"),
        ({"prompt_token_ids": [1]}, chunk("a"), "never", "replay"),
        ({"include_reasoning": False}, chunk("a"), "never", "replay"),
        ({"response_format": {"type": "json_object"}}, chunk("{"), "never", "replay"),
        ({"guided_regex": "a+"}, chunk("a"), "never", "replay"),
        ({"grammar": "root ::= x"}, chunk("a"), "never", "replay"),
        ({"tool_choice": "required"}, chunk("a"), "never", "replay"),
        ({}, chunk(audio={"data": "AA"}), "never", "never"),
        ({}, chunk("a") + event({"choices": "unheard of"}), "never", "never"),
    ],
)
async def test_the_way_on_depends_on_the_request_and_the_output(
    server, engine, fields, output, sampled, greedy
):
    samplings = [({}, sampled), ({"seed": -1}, sampled), ({"temperature": 0}, greedy), ({"seed": 0}, greedy)]
    for sampling, resume in samplings:
        server.replies.append(reply(output, CLOSE))
        first = await attempt(engine, chat(**fields, **sampling), hold=False)
        assert (first.data, first.resume) == (output, resume)
        if resume == "never" and not first.needs:
            assert (await attempt(engine, chat(**fields, **sampling), delivered=output)).kind == "interrupted"


@pytest.fixture
async def replayer(connect):
    return await connect("vllm", continuation="off")


async def test_a_replay_may_cut_its_text_elsewhere(server, replayer):
    server.replies.append(
        reply(says("O", "ne tw", "o th", "ree", id="second").removesuffix(DONE), usage(5, 4), DONE)
    )
    output = await attempt(replayer, GREEDY, delivered=HALF)
    assert server.requests[0].json == GREEDY | ASKS_USAGE
    assert payloads(HALF + output.data) == payloads(says("One", " two", " th", "ree"))


@pytest.mark.parametrize(
    "again",
    [
        says("Uno", " two", " three"),
        says("One", " twin", " three"),
        says("One"),
        chunk(reasoning="hm") + says("One", " two"),
        chunk("One") + call_piece(0, "{}", "f") + chunk(finish="tool_calls"),
        event({"choices": [{"delta": "One"}]}) + says("One", " two"),
    ],
    ids=["at once", "in the last word", "shorter", "reasoning", "a call", "unreadable"],
)
async def test_a_replay_that_differs_delivers_nothing(server, replayer, again):
    server.replies.append(reply(again))
    output = await attempt(replayer, GREEDY, delivered=HALF)
    assert (output.kind, output.data) == ("interrupted", b"")


@settings(derandomize=True, deadline=None, database=None)
@given(st.text("ab", max_size=5), st.lists(st.text("ab", max_size=3), max_size=5))
def test_a_repeat_lets_through_exactly_what_follows_the_same_text(said, pieces):
    repeat, again = Repeat(said), "".join(pieces)
    if again.startswith(said) or said.startswith(again):
        assert "".join(map(repeat.strip, pieces)) == again[len(said) :]
        assert repeat.due == (len(again) < len(said))
    else:
        with pytest.raises(EndAttempt):
            assert not any(map(repeat.strip, pieces))


async def test_a_replayed_tool_call_keeps_its_first_id(server, replayer):
    delivered = call_piece(0, '{"x"', "f")
    again = [call_piece(0, "{", "f", id="new"), call_piece(0, '"x":1}'), call_piece(1, "{}", "g")]
    server.replies.append(reply(*again, chunk(finish="tool_calls"), DONE))
    output = await attempt(replayer, GREEDY, delivered=delivered)
    assert [(call["id"], call["function"]) for call in answer_in(delivered + output.data).tool_calls] == [
        ("call-f", {"name": "f", "arguments": '{"x":1}'}),
        ("call-g", {"name": "g", "arguments": "{}"}),
    ]
    assert b'"f"' not in output.data


async def test_a_replayed_choice_that_had_finished_does_not_finish_again(server, replayer):
    delivered = chunk("a") + chunk("x", index=1) + chunk(finish="stop")
    rest = chunk("y", index=1) + chunk(index=1, finish="stop") + DONE
    server.replies.append(reply(delivered, rest))
    output = await attempt(replayer, GREEDY | {"n": 2}, delivered=delivered)
    assert (output.kind, payloads(output.data)) == ("done", payloads(rest))


async def test_a_refused_continuation_is_replayed_or_interrupted_but_not_the_callers_error(server, engine):
    server.replies += [document({}, 400), document({}, 400), reply(says("One two", " three"))]
    sampled = await attempt(engine, delivered=HALF)
    assert (sampled.kind, sampled.result.upstream_error) == ("interrupted", None)
    assert answer_in((await attempt(engine, GREEDY, delivered=HALF)).data).text == " three"


async def test_a_rest_that_is_not_streamed_is_not_delivered(server, engine):
    server.replies.append(document({"choices": [{"message": assistant(" three"), "finish_reason": "stop"}]}))
    output = await attempt(engine, delivered=HALF)
    assert (output.kind, output.data) == ("failed", b"")


@pytest.mark.parametrize("held", [call_piece(0, '{"x"', "f"), chunk(reasoning="hm") + chunk(" three")])
async def test_hold_lets_text_through_until_the_first_chunk_that_cannot_be_continued(server, engine, held):
    end = chunk(finish="stop") + DONE
    server.replies += [reply(HALF, held, CLOSE), reply(HALF, held, end)]
    broken, whole = await attempt(engine, hold=True), await attempt(engine, hold=True)
    assert (broken.data, broken.resume) == (HALF, "continue")
    assert (whole.data, whole.writes[-1][0]) == (HALF + held + end, held + end)


async def test_hold_keeps_everything_back_on_an_engine_that_does_not_continue(server, replayer):
    server.replies.append(reply(HALF, CLOSE))
    assert (await attempt(replayer, hold=True)).data == b""


async def test_half_a_character_survives_the_seam(server, engine):
    server.replies.append(reply(chunk("?", finish="stop").replace(b"?", b"\\ude00"), DONE))
    output = await attempt(engine, delivered=chunk("?").replace(b"?", b"\\ud83d"))
    assert json.loads(server.requests[0].body)["messages"][-1] == assistant("\ud83d")
    assert (output.kind, b"\\ude00" in output.data) == ("done", True)
