"""vLLM, SGLang and llama-server answer through a worker, with their own reasoning and tool parsers."""

import json

import openai
import pytest

import fabric

pytestmark = pytest.mark.real

PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
TOOLS = [{"type": "function", "function": {"name": "note", "parameters": PARAMETERS}}]


@pytest.fixture
def ask(rig):
    """The message with which an engine answers through the gateway and a worker."""

    def ask(engine, *messages, **body):
        rig.worker(engine)
        with openai.OpenAI(base_url=f"{rig.gateway().url}/v1", api_key="-", max_retries=0) as client:
            reply = client.chat.completions.create(
                model=engine.model, messages=messages, temperature=0, extra_body=body
            )
        return reply.choices[0].message

    return ask


def test_vllm_parses_scripted_reasoning_and_a_tool_call(rig, ask, vllm):
    message = ask(vllm, {"role": "user", "content": "SCRIPT-tool"}, tools=TOOLS)
    [call] = message.tool_calls
    assert message.reasoning.strip() == "So red 0 red 1 red 2"
    assert json.loads(call.function.arguments) == {"text": "Go" + "".join(f" red {i}" for i in range(40))}
    assert [worker.provider for worker in rig.fleet().workers] == ["vllm"]


@pytest.mark.parametrize("provider", ["vllm", "sglang"])
def test_the_model_streams_what_it_answers_directly(request, rig, provider):
    engine = request.getfixturevalue(provider)
    messages = [{"role": "user", "content": "Describe a lighthouse."}]
    body = {"model": engine.model, "temperature": 0, "max_tokens": 8}
    with openai.OpenAI(base_url=f"{engine.url}/v1", api_key="-") as direct:
        expected = direct.chat.completions.create(messages=messages, **body)

    rig.worker(engine)
    with fabric.Client(rig.url) as client, client.stream(messages, **body) as chunks:
        result = chunks.result()
    # Which of the two fields gets untagged text is up to the engine's reasoning parser.
    message = expected.choices[0].message.model_dump()
    parts = [message.get(field) or "" for field in ("reasoning", "reasoning_content", "content")]
    assert result.reasoning + result.text == "".join(parts) != ""
    assert (result.provider, result.usage.output_tokens) == (provider, expected.usage.completion_tokens)


def test_llama_server_parses_reasoning_and_a_tool_call(ask, reasoning_llama_server):
    # The model does not write the tags by itself, so it is given them as the start of its answer.
    start = '<tool_call>\n{"name": "note", "arguments": {"text": "Go"}}\n</tool_call>'
    message = ask(
        reasoning_llama_server,
        {"role": "user", "content": "Take a note."},
        {"role": "assistant", "reasoning_content": "So be it.", "content": start},
        tools=TOOLS,
        max_tokens=1,
    )
    [call] = message.tool_calls
    assert message.reasoning_content.strip() == "So be it."
    assert (call.function.name, json.loads(call.function.arguments)) == ("note", {"text": "Go"})
