"""What the simulated engine says, and whether `read` can tell when it was tampered with."""

import json

import openai
import pytest

from fabric.protocol.routes import CHAT, COMPLETIONS
from fabric.testing import read

FLAGS = {"continue_final_message": True, "add_generation_prompt": False}
TOOLS = [{"type": "function", "function": {"name": "lookup"}}]


def tokens(text):
    return [f" {word}" for word in text.split()]


def test_the_openai_client_understands_it(rig):
    engine = rig.engine(name="gpu-1", models=["m", "e"])
    question = {"model": "m", "messages": [{"role": "user", "content": "Why?"}]}
    with openai.OpenAI(base_url=f"{engine.url}/v1", api_key="any") as client:
        assert [model.id for model in client.models.list()] == ["m", "e"]

        whole = client.chat.completions.create(**question)
        reading = read(whole.choices[0].message.content)
        assert (reading.tokens, reading.engines, whole.choices[0].finish_reason) == (16, ("gpu-1",), "stop")
        assert reading.answers("Why?") and not reading.answers("How?")

        options = {"stream": True, "max_tokens": 5, "stream_options": {"include_usage": True}}
        *chunks, last = client.chat.completions.create(**question, **options)
        assert read("".join(chunk.choices[0].delta.content or "" for chunk in chunks)).tokens == 5
        assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("length", 5)

        packed = client.embeddings.create(model="e", input=["x", "y"]).data
        plain = client.embeddings.create(model="e", input="x", encoding_format="float").data
        assert plain[0].embedding == packed[0].embedding != packed[1].embedding


@pytest.mark.parametrize(
    "tamper",
    [
        lambda ours, theirs: ours[1:],
        lambda ours, theirs: ours[:2] + ours[3:],
        lambda ours, theirs: ours[:3] + ours[2:],
        lambda ours, theirs: ours[:3] + theirs[3:],
        lambda ours, theirs: ours + ours,
        lambda ours, theirs: [*ours, " "],
    ],
    ids=["no start", "gap", "repeat", "splice", "twice", "stray space"],
)
async def test_read_catches_damage(rig, ask, tamper):
    engine = rig.engine()
    ours, theirs = tokens((await ask(engine, seed=1)).text), tokens((await ask(engine, seed=2)).text)
    assert read("".join(ours)).tokens == 16
    with pytest.raises(ValueError, match="token"):
        read("".join(tamper(ours, theirs)))


def test_read_catches_text_after_another_answers_reasoning():
    assert read(" b.00000000.0", reasoning=" a.00000000.0")[:2] == (2, ("a", "b"))
    with pytest.raises(ValueError, match="spliced"):
        read(" b.00000001.0", reasoning=" a.00000000.0")


async def test_only_greedy_and_seeded_answers_repeat(rig, ask):
    a, b, other = rig.engine(name="a"), rig.engine(name="b"), rig.engine(weights="other")
    assert len({(await ask(a)).text for _ in range(4)}) > 1
    for sampling in ({"temperature": 0}, {"seed": 7}):
        first, second, third = [(await ask(engine, **sampling)).text for engine in (a, b, other)]
        assert first == second != third


@pytest.mark.parametrize(
    ("settings", "route", "flags", "continues"),
    [
        ({"kind": "vllm"}, CHAT, FLAGS, True),
        ({"kind": "vllm"}, CHAT, {}, False),
        ({"kind": "sglang"}, CHAT, {"continue_final_message": True}, True),
        ({"kind": "llama.cpp"}, CHAT, {}, True),
        ({"kind": "ollama"}, CHAT, {}, True),
        ({"kind": "ollama", "continues": False}, CHAT, FLAGS, False),
        ({"kind": "ollama", "continues": False}, COMPLETIONS, {}, False),
        ({"kind": "fastdeploy"}, CHAT, FLAGS, False),
        ({"kind": "fastdeploy"}, COMPLETIONS, {}, True),
    ],
)
async def test_continuation_and_its_probe_agree(rig, ask, settings, route, flags, continues):
    first, second = rig.engine(name="a"), rig.engine(name="b", **settings)
    begun = (await ask(first, route=route, max_tokens=5)).text
    rest = (await ask(second, route=route, partial=begun, **flags)).text
    if continues:
        assert read(begun + rest)[:2] == (16, ("a", "b"))
    else:
        assert read(rest).tokens == 16

    probe = await ask(second, route=route, partial="The quick brown fox jumps over the hippopot", **flags)
    assert probe.text.startswith("am") == continues
    assert (second.stats().probes, len(second.requests())) == (1, 1)


async def test_llama_cpp_echoes_the_prefix_in_a_plain_reply(rig, ask):
    engine = rig.engine(kind="llama.cpp")
    begun = (await ask(engine, max_tokens=3)).text
    assert read((await ask(engine, partial=begun, stream=False, max_tokens=2)).text).tokens == 5


@pytest.mark.parametrize("stream", [True, False])
async def test_reasoning_tool_calls_and_json(rig, ask, stream):
    engine = rig.engine(reasoning=4)
    called = await ask(engine, tools=TOOLS, stream=stream)
    (call,) = called.tool_calls
    assert (call["function"]["name"], called.finish_reason) == ("lookup", "tool_calls")
    assert read(called.reasoning).tokens == 4
    assert read(json.loads(call["function"]["arguments"])["text"]).tokens == 12

    as_json = await ask(engine, response_format={"type": "json_object"}, max_tokens=5, stream=stream)
    assert read(json.loads(as_json.text)["text"]).tokens == 1


async def test_several_choices(rig, ask):
    reply = (await ask(rig.engine(), n=2, seed=1, stream=False)).json
    first, second = (read(choice["message"]["content"]) for choice in reply["choices"])
    assert first.mark != second.mark
    assert reply["usage"]["completion_tokens"] == first.tokens + second.tokens == 32


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"model": "other"}, 404),
        ({"route": "/v1/nothing"}, 404),
        ({"messages": []}, 400),
        ({"messages": "hi"}, 400),
        ({"max_tokens": 0}, 400),
        ({"max_tokens": 2, "min_tokens": 3}, 400),
        ({"partial": "So", "continue_final_message": True}, 400),
        ({"partial": " a.00000000.0 a.00000000.2", **FLAGS}, 400),
    ],
)
async def test_bad_requests_are_refused(rig, ask, fields, status):
    reply = await ask(rig.engine(), **fields)
    assert reply.status == reply.json["error"]["code"] == status
