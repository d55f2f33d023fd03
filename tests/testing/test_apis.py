"""Responses and Messages, as the official clients read them."""

import json

import anthropic
import openai
import pytest

from fabric.protocol.routes import MESSAGES, RESPONSES
from fabric.testing import read

PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}}}
USER = {"role": "user", "content": "Why?"}
GREEDY = {"model": "m", "extra_body": {"temperature": 0}}
BODIES = {RESPONSES: {"input": "hi"}, MESSAGES: {"messages": [USER], "max_tokens": 16}}


@pytest.fixture
def engine(rig):
    """With subwords, a greedy answer depends on the whole prompt."""
    return rig.engine(tokenizer="subword", reasoning=3, preamble=2, tool_calls=2, pace=0)


@pytest.fixture
def client(engine):
    with openai.OpenAI(base_url=f"{engine.url}/v1", api_key="any") as client:
        yield client


@pytest.fixture
def chat_turns(client):
    """An answer with two tool calls, and the answer to their results."""
    tools = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]
    messages = [{"role": "system", "content": "Be brief."}, USER]
    first = client.chat.completions.create(**GREEDY, messages=messages, tools=tools).choices[0].message
    messages += [first, *({"role": "tool", "tool_call_id": c.id, "content": "42"} for c in first.tool_calls)]
    return first, client.chat.completions.create(**GREEDY, messages=messages, tools=tools).choices[0].message


@pytest.mark.parametrize("streamed", [True, False])
def test_responses_say_what_chat_says(engine, client, chat_turns, streamed):
    def create(**fields):
        tools = [{"type": "function", "name": "f", "parameters": PARAMETERS}]
        fields |= GREEDY | {"instructions": "Be brief.", "tools": tools}
        if not streamed:
            return client.responses.create(**fields)
        with client.responses.stream(**fields) as stream:
            numbers = [event.sequence_number for event in stream]
            assert numbers == list(range(len(numbers)))
            return stream.get_final_response()

    first, second = chat_turns
    response = create(input="Why?")
    thought, _, *calls = response.output
    assert (thought.content[0].text, response.output_text) == (first.reasoning, first.content)
    assert [call.arguments for call in calls] == [call.function.arguments for call in first.tool_calls]

    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "42"} for call in calls]
    assert create(input=results, previous_response_id=response.id).output_text == second.content
    engine.start()
    with pytest.raises(openai.NotFoundError):
        create(input=results, previous_response_id=response.id)


@pytest.mark.parametrize("streamed", [True, False])
def test_messages_say_what_chat_says(engine, chat_turns, streamed):
    def create(*messages):
        tools = [{"name": "f", "input_schema": PARAMETERS}]
        fields = GREEDY | {"system": "Be brief.", "tools": tools, "max_tokens": 500, "messages": messages}
        with anthropic.Anthropic(base_url=engine.url, api_key="any") as client:
            if not streamed:
                return client.messages.create(**fields)
            with client.messages.stream(**fields) as stream:
                return stream.get_final_message()

    first, second = chat_turns
    message = create(USER)
    thought, text, *calls = message.content
    assert (thought.thinking, text.text, message.stop_reason) == (first.reasoning, first.content, "tool_use")
    assert [call.input for call in calls] == [json.loads(c.function.arguments) for c in first.tool_calls]

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "42"} for call in calls]
    last = create(
        USER, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}
    )
    assert (last.content[1].text, last.stop_reason) == (second.content, "end_turn")


def test_a_response_is_json_on_request_and_incomplete_at_its_limit(client):
    response = client.responses.create(model="m", input="hi", text={"format": {"type": "json_object"}})
    assert read(json.loads(response.output_text)["text"]).tokens == 13
    short = client.responses.create(model="m", input="hi", max_output_tokens=7)
    assert (short.status, short.usage.output_tokens) == ("incomplete", 7)


@pytest.mark.parametrize("route", [RESPONSES, MESSAGES])
@pytest.mark.parametrize("fault", ["cut", "end", "error"])
async def test_faults_count_tokens_on_every_api(rig, ask, route, fault):
    engine = rig.engine()
    engine.inject(fault, after=5)
    reply = await ask(engine, route=route, **BODIES[route])
    events = [json.loads(payload) for payload in reply.payloads]
    deltas = [event["delta"] for event in events if "delta" in event]
    assert read("".join(delta if route == RESPONSES else delta["text"] for delta in deltas)).tokens == 5
    assert (reply.cut, events[-1]["type"] == "error") == (fault == "cut", fault == "error")


@pytest.mark.parametrize("route", [RESPONSES, MESSAGES])
async def test_an_engine_may_have_only_chat(rig, ask, http, route):
    assert (await http.post(rig.engine().url + route, json={})).status == 400
    assert (await ask(rig.engine(chat_only=True), route=route, **BODIES[route])).status == 404
