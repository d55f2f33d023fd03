"""Chat chunks as Responses and Messages streams: from the start, and in a stream that broke off."""

import anthropic
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabric.protocol.apis import api_for
from fabric.protocol.json import dumps
from fabric.protocol.routes import MESSAGES, RESPONSES
from tests import captures
from tests.protocol.clients import (
    REQUESTS,
    TYPED,
    USAGE,
    anthropic_client,
    call,
    chunk,
    ending,
    events_in,
    follow,
    new_stream,
    openai_client,
    read,
    read_unary,
    serve,
    translate,
    translated,
)

both = pytest.mark.parametrize("route", TYPED)
seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)

AGENT_TURN = [
    chunk(role="assistant", content=""),
    chunk(reasoning="Let me ", reasoning_content="Let me "),
    chunk(reasoning_content="see.", content="It is "),
    chunk(content="é\u2028😀"),
    call(0, "a", name="f", arguments=""),
    call(0, arguments='{"x"'),
    call(0, arguments=":1}"),
    chunk(content="\n"),
    call(1, "b", name="g"),
    *ending("tool_calls"),
]
AGENT_OUTPUT = [
    ("reasoning", "Let me see."),
    ("text", "It is é\u2028😀"),
    ("a", "f", {"x": 1}),
    ("b", "g", {}),
]


def typed(event_type, **fields):
    return {"type": event_type, **fields}


@both
def test_the_official_client_builds_an_agent_turn(route):
    final = read(route, translated(route, AGENT_TURN))
    assert final == (AGENT_OUTPUT, "tool_use" if route == MESSAGES else "completed", (40, 32, 9))


@both
def test_a_unary_reply_equals_the_streamed_one(route):
    chat_reply = api_for("/v1/chat/completions").fold(
        b"".join(b"data: %s\n\n" % dumps(c) for c in AGENT_TURN)
    )
    chat_reply["choices"][0]["message"]["content"] = "It is é\u2028😀"
    reply = api_for(route).translation.reply(REQUESTS[route], chat_reply)
    assert read_unary(route, reply) == read(route, translated(route, AGENT_TURN))
    assert list(reply["usage"]["output_tokens_details"].values()) == [3]


@both
def test_everything_from_a_calls_opening_is_marked_as_the_call(route):
    stream = new_stream(route)
    kinds = [kind for _, kind in translate(route, AGENT_TURN, stream)]
    assert [kind for kind in kinds if kind in ("reasoning", "text")] == ["reasoning"] * 2 + ["text"] * 2
    assert set(kinds[kinds.index("call") : -2]) == {"call"} and kinds[-1] == "end"
    assert (stream.resumable, stream.ended, stream.usage, stream.finish()) == (False, True, (40, 9), [])


@both
@pytest.mark.parametrize(
    "chunks",
    [
        [call(0, "a", name="f", arguments='{"x"'), call(1, "b", name="g"), call(0, arguments=":1}")],
        [call(0, "a", name="f", arguments='{"x":1}'), call(0, "b", name="g", arguments="{}")],
        [call(None, "a", name="f"), call(None, arguments={"x": 1}), call(None, "b", name="g")],
        [call(0, "a", arguments='{"x"'), call(0, name="f", arguments=":1}"), call(1, "b", name="g")],
    ],
    ids=["interleaved", "one index", "no index", "late name"],
)
def test_tool_calls_come_one_after_another_however_chat_sends_them(route, chunks):
    events = translated(route, [*chunks, chunk(content="Done"), *ending()])
    assert read(route, events).output == [*AGENT_OUTPUT[2:], ("text", "Done")]


@pytest.mark.parametrize(
    ("finish_reason", "responses", "messages"),
    [
        ("stop", "completed", "end_turn"),
        ("length", "max_output_tokens", "max_tokens"),
        ("content_filter", "content_filter", "refusal"),
    ],
)
def test_finish_reasons(finish_reason, responses, messages):
    chunks = [chunk(content="a"), *ending(finish_reason)]
    assert [read(route, translated(route, chunks)).stop for route in TYPED] == [responses, messages]


def test_the_token_limit_ends_a_response_as_the_engine_would():
    stream = new_stream(RESPONSES)
    stream.completes_at_limit = True
    assert translated(RESPONSES, ending("length"))[-1]["type"] == "response.incomplete"
    assert translated(RESPONSES, ending("length"), stream)[-1]["type"] == "response.completed"


@pytest.mark.parametrize("field", ["stop_reason", "matched_stop"])
@pytest.mark.parametrize(("matched", "expected"), [("END", "END"), (2, None), ("<|im_end|>", None)])
def test_only_the_clients_own_stop_sequence_is_reported(field, matched, expected):
    chunks = [{"choices": [{"delta": {}, "finish_reason": "stop", field: matched}]}]
    delta = translated(MESSAGES, chunks, new_stream(MESSAGES, stop_sequences=["END"]))[-2]["delta"]
    assert delta == {"stop_reason": "stop_sequence" if expected else "end_turn", "stop_sequence": expected}


def test_a_refusal_is_kept():
    chunks = [chunk(refusal="No"), chunk(refusal="."), *ending()]
    assert read(RESPONSES, translated(RESPONSES, chunks)).output == [("refusal", "No.")]
    assert read(MESSAGES, translated(MESSAGES, chunks))[:2] == ([("text", "No.")], "refusal")


def test_a_call_gets_its_namespace_back():
    tools = [{"type": "namespace", "name": "n", "description": "", "tools": [typed("function", name="f")]}]
    events = translated(RESPONSES, [call(0, "a", name="n__f")], new_stream(RESPONSES, tools=tools))
    [item] = events[-1]["response"]["output"]
    assert (item["namespace"], item["name"]) == ("n", "f")


@pytest.mark.parametrize("engine", ["llama-server", "ollama"])
@pytest.mark.parametrize("api", ["responses", "messages"])
def test_a_captured_stream_cut_after_any_delta_is_continued(engine, api):
    capture = captures.load(f"{engine}/{api}_stream")
    route, native, whole = capture.route, events_in(capture.body), new_stream(capture.route)
    cuts = [i + 1 for i, event in enumerate(native) if whole.follow(event) == "text"]
    # OpenAI's stream helper needs indexes, so it cannot read even llama.cpp's unbroken stream.
    helper = engine == "ollama"
    unbroken = read(route, native, helper)
    assert (whole.ended, whole.resumable, whole.usage) == (True, True, unbroken.usage[::2])
    assert len(cuts) >= 8
    inputs, cached, outputs = unbroken.usage
    usage = {
        "prompt_tokens": inputs,
        "completion_tokens": outputs,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
    for cut in cuts:
        stream = follow(route, native[:cut])
        assert (stream.id, stream.resumable, stream.ended) == (whole.id, True, False)
        rest = [chunk(content=whole.delta_text(native[later - 1])) for later in cuts if later > cut]
        end = chunk("length" if route == MESSAGES else "stop") | {"usage": usage}
        events = native[:cut] + translated(route, [*rest, end], stream)
        assert read(route, events, helper) == unbroken
        for name in ("type", "item_id", "index"):
            assert [event.get(name) for event in events] == [event.get(name) for event in native]
        if route == RESPONSES and helper:
            assert [event["sequence_number"] for event in events] == list(range(len(events)))


OPENING = typed("response.created", response={"id": "r", "output": []})
REASONING_ITEM = typed(
    "response.output_item.added", output_index=0, item=typed("reasoning", id="rs", summary=[])
)


@pytest.mark.parametrize(
    ("style", "part_added", "closing"),
    [
        ("reasoning_text", [], []),
        ("reasoning_summary_text", [], []),
        (
            "reasoning_summary_text",
            [
                typed(
                    "response.reasoning_summary_part.added",
                    summary_index=0,
                    part=typed("summary_text", text=""),
                )
            ],
            ["response.reasoning_summary_part.done"],
        ),
    ],
)
def test_reasoning_is_continued_in_the_style_that_it_began_in(style, part_added, closing):
    native = [
        OPENING,
        REASONING_ITEM,
        *part_added,
        typed(f"response.{style}.delta", item_id="rs", delta="Hm"),
    ]
    stream = follow(RESPONSES, native)
    rest = translated(RESPONSES, [chunk(reasoning="m."), chunk(content="Yes"), *ending()], stream)
    expected = [f"response.{style}.delta", f"response.{style}.done", *closing, "response.output_item.done"]
    assert [event["type"] for event in rest[: len(expected)]] == expected
    assert (rest[0]["item_id"], rest[1]["text"]) == ("rs", "Hmm.")
    assert read(RESPONSES, native + rest).output == [("reasoning", "Hmm."), ("text", "Yes")]


def test_items_that_the_engine_left_open_are_all_closed():
    """llama.cpp opens its text while the reasoning is still open."""
    responses = [
        OPENING,
        REASONING_ITEM,
        typed("response.reasoning_text.delta", item_id="rs", delta="Hm"),
        typed("response.output_item.added", item=typed("message", id="msg", role="assistant", content=[])),
        typed("response.output_text.delta", item_id="msg", delta="Ye"),
    ]
    messages = [
        typed("message_start", message={"id": "m", "content": [], "usage": {"input_tokens": 1}}),
        typed("content_block_start", index=0, content_block=typed("thinking", thinking="")),
        typed("content_block_delta", index=0, delta=typed("thinking_delta", thinking="Hm")),
        typed("content_block_start", index=1, content_block=typed("text", text="")),
        typed("content_block_delta", index=1, delta=typed("text_delta", text="Ye")),
    ]
    for route, native in (RESPONSES, responses), (MESSAGES, messages):
        rest = translated(route, [chunk(content="s"), *ending()], follow(route, native))
        assert read(route, native + rest, helper=False).output == [("reasoning", "Hm"), ("text", "Yes")]
        closed = [e for e in rest if e["type"] in ("response.output_item.done", "content_block_stop")]
        assert [event.get("index", event.get("output_index")) for event in closed] == [0, 1]


@pytest.mark.parametrize(
    ("route", "event", "kind"),
    [
        (RESPONSES, typed("response.output_item.added", item=typed("function_call")), "call"),
        (RESPONSES, typed("response.output_item.added", item=typed("web_search_call")), "other_output"),
        (RESPONSES, typed("response.output_item.done", item=typed("reasoning", summary=[{}])), "structure"),
        (RESPONSES, typed("response.refusal.delta", delta="No"), "other_output"),
        (RESPONSES, typed("response.audio.delta", delta="AA"), "other_output"),
        (RESPONSES, typed("response.reasoning_text.delta", delta="But"), "reasoning"),
        (MESSAGES, typed("content_block_start", content_block=typed("tool_use")), "call"),
        (MESSAGES, typed("content_block_start", content_block=typed("redacted_thinking")), "other_output"),
        (MESSAGES, typed("content_block_delta", delta=typed("citations_delta")), "other_output"),
        (MESSAGES, typed("content_block_delta", delta=typed("thinking_delta", thinking="But")), "reasoning"),
    ],
)
def test_output_that_no_chat_prefix_stands_for_is_not_resumable(route, event, kind):
    stream = new_stream(route)
    stream.translate(chunk(reasoning="Hm", content="Yes"))
    assert (stream.follow(typed("ping")), stream.resumable) == ("ping", True)
    assert (stream.follow(event), stream.resumable) == (kind, False)


@both
@seeded
@given(data=st.data())
def test_a_stream_cut_several_times_ends_as_the_unbroken_one(route, data):
    texts = st.lists(st.text(min_size=1, max_size=4), max_size=6)
    deltas = [chunk(reasoning=t) for t in data.draw(texts)] + [chunk(content=t) for t in data.draw(texts)]
    tail = data.draw(st.sampled_from([ending(), ending("length"), AGENT_TURN[4:]]))
    cuts = sorted(data.draw(st.sets(st.integers(1, len(deltas)), max_size=4))) if deltas else []
    delivered, start = [], 0
    for cut in cuts:
        stream = follow(route, delivered)
        assert stream.resumable
        delivered += [event for delta in deltas[start:cut] for event, _ in stream.translate(delta)]
        start = cut
    delivered += translated(route, deltas[start:] + tail, follow(route, delivered))
    unbroken = translated(route, deltas + tail)
    assert read(route, delivered) == read(route, unbroken)
    for name in ("type", "sequence_number", "index", "output_index", "content_index"):
        assert [event.get(name) for event in delivered] == [event.get(name) for event in unbroken]


@both
@seeded
@given(data=st.data())
def test_events_of_odd_shapes_never_raise(route, data):
    events = translated(route, AGENT_TURN)
    odd = st.sampled_from([None, True, -1, 1.5, "", "x", [], [[]], {}, {"type": []}, {"type": "text"}])
    stream = new_stream(route)
    for event in data.draw(st.lists(st.sampled_from(events[:-1]), max_size=20)):
        stream.follow(event | {data.draw(st.sampled_from(sorted(event))): data.draw(odd)})
    for name in ("choices", "usage"):
        stream.translate({name: data.draw(odd)})
    stream.translate(
        chunk(content="a", reasoning=data.draw(odd), tool_calls=data.draw(odd)) | {"usage": USAGE}
    )
    assert stream.finish()[-1][1] == "end" and stream.text.endswith("a")


@both
def test_an_error_event_makes_the_official_client_raise(route):
    error = {"message": "Gone", "type": "api_error", "param": None, "code": "stream_interrupted"}
    events = [event for event, _ in new_stream(route).translate(chunk(content="a"))]
    tail = api_for(route).error_event(error, dumps(events[-1]))
    serve(events, tail)
    create = anthropic_client.messages.create if route == MESSAGES else openai_client.responses.create
    with pytest.raises((openai.APIError, anthropic.APIError), match="Gone"):
        list(create(**REQUESTS[route], stream=True))
    assert api_for(route).is_error_event(tail)
    assert events_in(tail)[0].get("sequence_number") == (len(events) if route == RESPONSES else None)
