"""Reasoning, the text after it, tool calls and JSON are cut on real vLLM, SGLang and llama-server.

The answers are sampled, so that a replay cannot save them, but with so small a top_p that the unbroken
answer is there to compare with.
"""

import contextlib
import json
import re

import pytest

from fabric.protocol import routes
from fabric.worker.engine.engine import Engine
from tests.engines.finals import ROUTES, final_message, request_for
from tests.engines.scripted import answer_in, attempt, chunk, payloads
from tests.support.cutter import Cutter
from tests.support.model import chat_tuned, skip_unless_chat_tuned

pytestmark = pytest.mark.real

SAMPLED = {"temperature": 0.01, "top_p": 0.01}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
COUNTING = "one, two, three, four, five, six, seven, eight, nine, ten, eleven, twelve, thirteen, fourteen"
PROMPT = f"Repeat exactly: {COUNTING}"


@pytest.fixture
async def connect(request):
    """Gives the worker's probed view of a real engine, and the proxy that cuts its streams."""
    async with contextlib.AsyncExitStack() as stack:

        async def connect(fixture):
            cutter = await stack.enter_async_context(Cutter(request.getfixturevalue(fixture).url))
            engine = stack.enter_context(contextlib.closing(Engine(cutter.url)))
            await engine.describe()
            await engine.probe("small")
            return engine, cutter

        yield connect


async def cut_and_resumed(engine, cutter, api, body, count, marker, delivered=b""):
    """The first attempt and the second."""
    cutter.cut_after(count, marker)
    first = await attempt(engine, body, ROUTES[api], delivered=delivered)
    assert first.kind == "crashed"
    return first, await attempt(engine, body, ROUTES[api], delivered=first.delivered)


@pytest.mark.parametrize(
    ("fixture", "expected"),
    [
        ("vllm", {"text": "yes", "reasoning": "yes", "json": "best-effort", "token_ids": "yes"}),
        ("sglang", {"text": "yes", "reasoning": "yes", "json": "best-effort", "token_ids": "no"}),
        ("reasoning_llama_server", {"text": "yes", "reasoning": "yes", "json": "yes", "token_ids": "no"}),
        ("llama_server", {"text": "yes", "json": "yes", "token_ids": "no"}),
    ],
)
async def test_the_probe_finds_what_the_docs_say(connect, fixture, expected):
    engine, _ = await connect(fixture)
    assert engine.resumes("small").items() >= expected.items()


@pytest.mark.parametrize("script", ["text", "reasoning", "answer", "tools", "json"])
@pytest.mark.parametrize("api", ROUTES)
async def test_vllm_goes_on_from_every_kind_of_output(connect, api, script):
    engine, cutter = await connect("vllm")
    kind = script if script in ("tools", "json") else "text"
    body = request_for(api, kind, f"SCRIPT-{script}", model="small", limit=400)
    unbroken = await attempt(engine, body, ROUTES[api])
    first, rest = await cut_and_resumed(engine, cutter, api, body, 12, b"red")
    assert (rest.kind, b"red" in first.data) == ("done", True)
    assert final_message(api, first.data + rest.data) == final_message(api, unbroken.data)


@pytest.mark.parametrize("route", [routes.CHAT, routes.COMPLETIONS])
async def test_on_vllm_a_stop_string_leaves_no_mark(connect, route):
    """With `stop`, vLLM's text ends inside a token, from which a text prefix would go on garbled."""
    engine, cutter = await connect("vllm")
    body = request_for("chat", prompt=PROMPT, model="small", limit=24, stop=["never said"], **SAMPLED)
    if route == routes.COMPLETIONS:
        del body["messages"]
        body["prompt"] = f"{PROMPT}\none, two,"
    unbroken = await attempt(engine, body, route)
    for count in (4, 5, 6, 7):
        cutter.cut_after(count, b'"token_ids"')
        first = await attempt(engine, body, route)
        rest = await attempt(engine, body, route, delivered=first.delivered)
        answers = [answer_in(stream) for stream in (first.data + rest.data, unbroken.data)]
        assert len({(a.reasoning, a.text, a.usage.completion_tokens) for a in answers}) == 1


def begun(reasoning, text=""):
    """The start of an answer. These models never write the think tags themselves, so it is given to them."""
    return chunk("", role="assistant") + chunk(reasoning_content=reasoning) + (chunk(text) if text else b"")


@pytest.mark.parametrize("fixture", ["sglang", "reasoning_llama_server"])
class TestByPrefix:
    @pytest.mark.parametrize(
        ("start", "field"),
        [(begun("one, two, three,"), "reasoning"), (begun("I will count.", "one, two, three,"), "text")],
        ids=["in its reasoning", "in the text after it"],
    )
    async def test_an_answer_goes_on_in_the_same_field(self, connect, fixture, start, field):
        engine, cutter = await connect(fixture)
        body = request_for("chat", prompt=PROMPT, model="small", limit=10, **SAMPLED)
        unbroken = await attempt(engine, body, delivered=start)
        expected = answer_in(start + unbroken.data)
        assert getattr(expected, field).startswith("one, two, three, four, five, six")

        marker = b'_content":"' if field == "reasoning" else b'"content":"'
        await engine.probe("small")
        first, rest = await cut_and_resumed(engine, cutter, "chat", body, 5, marker, delivered=start)
        answer = answer_in(start + first.data + rest.data)
        assert getattr(answer_in(first.data), field) and getattr(answer_in(rest.data), field)
        assert (answer.reasoning, answer.text) == (expected.reasoning, expected.text)
        assert len({event["id"] for event in payloads(start + first.data + rest.data)}) == 1

    async def test_a_tool_call_arrives_whole_and_once(self, connect, fixture):
        # llama-server's grammar lets the model talk first, so it is shown what to write.
        if fixture != "sglang":
            skip_unless_chat_tuned()
        engine, cutter = await connect(fixture)
        prompt = 'Repeat exactly: <tool_call>\n{"name": "note", "arguments": {"text": "one"}}\n</tool_call>'
        body = request_for("chat", "tools", prompt, model="small", limit=200, **SAMPLED, **NO_THINKING)
        body["tools"][0]["function"] |= {"parameters": fixed_object(), "strict": True}
        body |= {"tool_choice": "required", "parallel_tool_calls": False}
        first, rest = await cut_and_resumed(engine, cutter, "chat", body, 3, b'"arguments"')
        assert not answer_in(first.data).tool_calls
        [call] = answer_in(first.data + rest.data).tool_calls
        assert (rest.kind, json.loads(call["function"]["arguments"])) == ("done", {"text": COUNTING})

    async def test_json_is_valid_or_interrupted(self, connect, fixture):
        engine, cutter = await connect(fixture)
        example = json.dumps({"text": COUNTING})
        body = request_for(
            "chat", "json", f"Repeat exactly: {example}", model="small", limit=200, **SAMPLED, **NO_THINKING
        )
        body["response_format"]["json_schema"]["schema"] = fixed_object()
        first, rest = await cut_and_resumed(engine, cutter, "chat", body, 12, b'"content":"')
        assert re.match(r'\s*\{\s*"text"\s*:\s*"one', answer_in(first.data).text)
        if rest.kind == "interrupted":  # with no grammar, it is up to the model
            assert (engine.resumes("small")["json"], rest.data) in (("best-effort", b""), ("unknown", b""))
            assert fixture == "sglang"
        elif answer_in(first.data + rest.data).finish_reason == "length":
            assert (fixture, chat_tuned()) == ("sglang", False)  # that model counts on until its limit
        else:
            assert json.loads(answer_in(first.data + rest.data).text) == {"text": COUNTING}


@pytest.mark.parametrize("api", ["responses", "messages"])
async def test_llama_server_keeps_to_a_schema_that_its_own_route_would_ignore(connect, api):
    engine, cutter = await connect("llama_server")
    body = request_for(api, "json", model="small", limit=300, **SAMPLED)
    (body.get("text") or body["output_config"])["format"]["schema"] = fixed_object()
    first, rest = await cut_and_resumed(engine, cutter, api, body, 12, b'"content":"')
    assert first.data
    assert json.loads(final_message(api, first.data + rest.data).text) == {"text": COUNTING}


def fixed_object():
    """A schema with one valid value, so that the test does not depend on the model's skill."""
    properties = {"text": {"type": "string", "enum": [COUNTING]}}
    return {"type": "object", "properties": properties, "required": ["text"], "additionalProperties": False}


@pytest.mark.parametrize("fixture", ["vllm", "sglang", "reasoning_llama_server", "ollama"])
async def test_a_stream_that_asks_for_no_usage_is_counted_exactly_and_shows_none(connect, fixture):
    engine, _ = await connect(fixture)
    body = {"model": "small", "messages": [{"role": "user", "content": PROMPT}], "max_tokens": 6} | SAMPLED
    told = json.loads((await attempt(engine, body)).data)["usage"]
    streamed = await attempt(engine, body | {"stream": True})
    assert all(each["choices"] and not each.get("usage") for each in payloads(streamed.data))
    counted = streamed.result.input_tokens, streamed.result.output_tokens
    assert counted == (told["prompt_tokens"], told["completion_tokens"])
