"""What each kind of engine does when it is asked to go on from a cut, traps included."""

import json

import pytest

from fabric.protocol.routes import COMPLETIONS
from fabric.testing import read

FLAGS = {"continue_final_message": True, "add_generation_prompt": False}
TOOLS = {"tools": [{"type": "function", "function": {"name": name}} for name in ("lookup", "fetch")]}
SCHEMA = {"response_format": {"type": "json_object"}}
IDS = {"return_token_ids": True}
QUESTION = "Repeat exactly: The quick brown fox jumps over the hippopotamus."
PREFIX = "The quick brown fox jumps over the hippopot"


def chunks(reply):
    return [json.loads(payload) for payload in reply.payloads[:-1]]


def steps(reply):
    """The choices that carry a token."""
    return [choice for chunk in chunks(reply) for choice in chunk["choices"] if "token_ids" in choice]


def ids_of(choices):
    return [token for choice in choices for token in choice["token_ids"]]


def said(choices, field):
    return "".join(choice["delta"].get(field) or "" for choice in choices)


def from_ids(reply, cut):
    ids = chunks(reply)[0]["prompt_token_ids"] + ids_of(steps(reply)[:cut])
    return {"kv_transfer_params": {"prompt_token_ids": ids}, **IDS}


def arguments(reply):
    return "".join(json.loads(call["function"]["arguments"])["text"] for call in reply.tool_calls)


@pytest.fixture(params=["word", "subword"])
def tokenizer(request):
    return request.param


@pytest.mark.parametrize("shape", [{}, SCHEMA], ids=["text", "JSON"])
async def test_vllm_goes_on_from_the_ids_at_any_cut(rig, ask, tokenizer, shape):
    a, b = (rig.engine(name=name, reasoning=2, length=13, pace=0, tokenizer=tokenizer) for name in "ab")
    whole = await ask(a, **shape, **IDS)
    for cut in range(len(steps(whole)) + 1):
        begun = steps(whole)[:cut]
        request = from_ids(whole, cut)
        rest = await ask(b, **request, **({} if said(begun, "content") else shape))
        assert chunks(rest)[0]["prompt_token_ids"] == request["kv_transfer_params"]["prompt_token_ids"]
        text, reasoning = said(begun, "content") + rest.text, said(begun, "reasoning") + rest.reasoning
        assert read(json.loads(text)["text"] if shape else text, reasoning=reasoning).tokens == 13
        assert (read(reasoning).tokens, cut + len(steps(rest))) == (2, len(steps(whole)))


async def test_word_ids_go_on_in_a_long_answer_and_count_against_the_limit(rig, ask):
    engine = rig.engine(pace=0, reasoning=2048)
    whole = await ask(engine, max_tokens=5000, **IDS)
    rest = await ask(engine, max_tokens=10, **from_ids(whole, 4990))
    assert said(steps(whole)[:4990], "content") + rest.text == whole.text

    request = from_ids(whole, 9)
    del request["kv_transfer_params"]["prompt_token_ids"][-3]
    assert (await ask(engine, **request)).status == 400


@pytest.mark.parametrize("shape", [{}, SCHEMA], ids=["text", "JSON"])
@pytest.mark.parametrize("cut", [2, 7, 16])
async def test_tokenizing_a_partial_answer_gives_its_word_ids_again(rig, ask, http, shape, cut):
    engine = rig.engine(pace=0, reasoning=4)
    begun = steps(await ask(engine, **shape, **IDS))[:cut]
    text = said(begun, "content")
    prompt = "<think>\n" + said(begun, "reasoning") + (text and f"\n</think>\n\n{text}")
    reply = await http.post(f"{engine.url}/tokenize", json={"prompt": prompt})
    assert (await reply.json())["tokens"] == ids_of(begun)


async def test_vllm_parses_a_tool_call_only_from_its_start(rig, ask, tokenizer):
    engine = rig.engine(reasoning=2, preamble=2, tool_calls=2, pace=0, tokenizer=tokenizer)
    whole = await ask(engine, **TOOLS, **IDS)
    assert [call["function"]["name"] for call in whole.tool_calls] == ["lookup", "fetch"]
    assert read(whole.text + arguments(whole), reasoning=whole.reasoning).tokens == 16

    last_text = max(n for n, choice in enumerate(steps(whole)) if choice["delta"].get("content"))
    rest = await ask(engine, **TOOLS, **from_ids(whole, last_text + 1))
    assert (arguments(rest), rest.text, rest.finish_reason) == (arguments(whole), "", "tool_calls")

    inside = await ask(engine, **TOOLS, **from_ids(whole, last_text + 2))
    assert inside.text.endswith("</tool_call>")
    assert [call["function"]["name"] for call in inside.tool_calls] == ["fetch"]


@pytest.mark.parametrize(("settings", "fields"), [({"takes_token_ids": False}, {}), ({}, {"echo": True})])
async def test_vllm_may_ignore_the_ids_without_a_word(rig, ask, settings, fields):
    engine = rig.engine(**settings)
    whole = await ask(engine, **IDS)
    again = await ask(engine, **from_ids(whole, 5), **fields)
    assert chunks(again)[0]["prompt_token_ids"] == chunks(whole)[0]["prompt_token_ids"]
    assert read(again.text).tokens == 16


async def test_hiding_the_reasoning_hides_the_ids(rig, ask):
    reply = await ask(rig.engine(reasoning=4), include_reasoning=False, **IDS)
    assert (reply.reasoning, steps(reply), read(reply.text).tokens) == ("", [], 12)


async def test_the_tokenizer_routes_agree_with_the_stream(rig, ask, http):
    engine, other = rig.engine(tokenizer="subword", reasoning=1), rig.engine(process=True)

    async def post(route, **body):
        return await (await http.post(other.url + route, json=body)).json()

    question = "é\0 <think> 🙂"
    reply = await ask(engine, question, **IDS)
    prompt = chunks(reply)[0]["prompt_token_ids"]
    assert (await post("/tokenize", messages=[{"role": "user", "content": question}]))["tokens"] == prompt
    assert (await post("/detokenize", tokens=prompt + ids_of(steps(reply))))["prompt"] == (
        f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        f"<think>\n{reply.reasoning}\n</think>\n\n{reply.text}"
    )
    assert (await post("/tokenize", prompt="</think>"))["count"] == 1
    assert (other.stats().tokenizations, other.stats().requests) == (3, 0)


@pytest.mark.parametrize(("kind", "first"), [("vllm", " any"), ("sglang", " any.")])
async def test_a_stop_string_ends_the_answer_and_vllm_lags_behind_its_ids(rig, ask, kind, first):
    engine = rig.engine(kind=kind)
    whole = (await ask(engine, temperature=0)).text
    stop = whole[whole.index(".3 ") :][:12]
    reply = await ask(engine, temperature=0, stop=[stop])
    assert (reply.text, reply.finish_reason) == (whole.partition(stop)[0], "stop")
    delivered = chunks(reply)[1]["choices"][0]["delta"]["content"]
    assert delivered == (first if kind == "vllm" else whole[: whole.index(" ", 1)])


@pytest.mark.parametrize("route", [None, COMPLETIONS])
async def test_a_prefix_may_end_inside_a_word(rig, ask, route):
    a, b = (rig.engine(name=name, length=12, pace=0) for name in "ab")
    how = {"route": route} if route else FLAGS
    whole = (await ask(a, **how)).text
    for cut in [*range(4, 30), len(whole) - 1]:
        assert read(whole[:cut] + (await ask(b, partial=whole[:cut], **how)).text).tokens == 12


@pytest.mark.parametrize(
    ("kind", "valid"), [("vllm", False), ("sglang", False), ("ollama", False), ("llama.cpp", True)]
)
async def test_only_llama_cpp_keeps_its_grammar_inside_json(rig, ask, kind, valid):
    engine = rig.engine(kind=kind)
    whole = (await ask(engine, temperature=0, **SCHEMA)).text
    begun = whole[: whole.index(" ", 40)]
    rest = (await ask(engine, partial=begun, temperature=0, **SCHEMA, **FLAGS)).text
    assert (begun + rest == whole, rest.startswith("{")) == (valid, not valid)
    assert begun + (await ask(engine, partial=begun, temperature=0, **FLAGS)).text == whole


async def test_sglang_reads_the_tags_in_a_prefix(rig, ask):
    engine = rig.engine(kind="sglang", reasoning=4)
    begun = await ask(engine, max_tokens=2, **IDS)
    assert b"token_ids" not in begun.content and b'"reasoning_content"' in begun.content
    rest = await ask(engine, partial=f"<think>\n{begun.reasoning}", **FLAGS, **SCHEMA)
    reasoning = begun.reasoning + rest.reasoning
    assert read(json.loads(rest.text)["text"], reasoning=reasoning).tokens == 16
    unenforced = await ask(engine, partial=f"<think>\n{reasoning}</think>\n\n", **FLAGS, **SCHEMA)
    assert read(unenforced.text, reasoning=reasoning).tokens == 16


@pytest.mark.parametrize(
    ("settings", "message", "flag", "field"),
    [
        ({"kind": "vllm"}, {"content": PREFIX}, True, "text"),
        ({"kind": "vllm", "continues": False}, {"content": PREFIX}, True, None),
        ({"kind": "vllm"}, {"content": "", "reasoning": PREFIX}, True, None),
        ({"kind": "vllm"}, {"content": f"<think>\n{PREFIX}"}, True, "text"),
        ({"kind": "sglang"}, {"content": PREFIX}, True, "reasoning"),
        ({"kind": "sglang"}, {"content": f"<think>\n{PREFIX}"}, True, "reasoning"),
        ({"kind": "sglang"}, {"content": f"<think>\nhm</think>\n\n{PREFIX}"}, True, "text"),
        ({"kind": "sglang"}, {"content": "", "reasoning_content": PREFIX}, True, None),
        (
            {"kind": "llama.cpp"},
            {"content": "", "reasoning_content": PREFIX},
            "reasoning_content",
            "reasoning",
        ),
        ({"kind": "llama.cpp"}, {"content": PREFIX, "reasoning_content": "hm"}, "content", "text"),
        ({"kind": "ollama"}, {"content": "", "reasoning_content": PREFIX}, True, None),
    ],
)
async def test_the_probe_is_answered_in_the_field_that_goes_on(rig, ask, settings, message, flag, field):
    engine = rig.engine(reasoning=4, **settings)
    messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", **message}]
    reply = await ask(engine, messages=messages, continue_final_message=flag, add_generation_prompt=False)
    continued = [name for name in ("text", "reasoning") if getattr(reply, name).startswith("am")]
    assert (reply.status, continued) == (200, [field] if field else [])
    assert (engine.stats().probes, engine.stats().tokens, engine.requests()) == (1, 0, [])


@pytest.mark.parametrize(("kind", "start"), [("llama.cpp", "Z"), ("vllm", "{")])
async def test_a_probe_shows_whether_the_grammar_goes_on(rig, ask, kind, start):
    schema = {"schema": {"properties": {"text": {"const": f"{PREFIX}Z"}}}}
    shape = {"response_format": {"type": "json_schema", "json_schema": schema}}
    reply = await ask(rig.engine(kind=kind), QUESTION, partial=f'{{"text": "{PREFIX}', **shape, **FLAGS)
    assert reply.text.startswith(start)


async def test_ollama_sends_a_tool_call_whole(rig, ask):
    reply = await ask(rig.engine(kind="ollama"), **TOOLS)
    assert (reply.content.count(b'"arguments"'), read(arguments(reply)).tokens) == (1, 16)


@pytest.mark.parametrize(
    ("kind", "route"),
    [("vllm", "/v1/models"), ("sglang", "/model_info"), ("llama.cpp", "/v1/models"), ("ollama", "/api/tags")],
)
async def test_each_kind_tells_its_weights(rig, http, kind, route):
    engines = [rig.engine(kind=kind, weights=weights) for weights in ("x", "x", "y")]
    first, same, other = [await (await http.get(engine.url + route)).json() for engine in engines]
    assert first == same != other
