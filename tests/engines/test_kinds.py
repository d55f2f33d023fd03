"""Every kind of answer, on every API, is cut and resumed on each kind of simulated engine."""

import contextlib
import json
import re
from random import Random

import pytest

from fabric.protocol import routes
from fabric.testing import SimulatedEngine
from fabric.worker.engine import output
from fabric.worker.engine.engine import Engine
from tests.engines.finals import ROUTES, final_message, request_for, words_of
from tests.engines.scripted import answer_in, attempt, payloads, says

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}


@pytest.fixture
async def start():
    """Starts a simulated engine, and gives it with the worker's probed view of it."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(kind="vllm", *, options=None, **settings):
            settings = {"tokenizer": "subword", "reasoning": 4, "length": 10, "pace": 0} | settings
            simulated = stack.enter_context(SimulatedEngine(kind=kind, **settings))
            engine = stack.enter_context(contextlib.closing(Engine(simulated.url, **options or {})))
            await engine.describe()
            await engine.probe("m")
            return simulated, engine

        yield start


async def through_cuts(pairs, route, body, cuts, **call):
    """Runs attempts on the engines in turn, each but the last cut after so many tokens."""
    stream, delivered = b"", b""
    for number, after in enumerate([*cuts, None]):
        simulated, engine = pairs[number % len(pairs)]
        await engine.describe()
        await engine.probe("m")
        if after is not None:
            # Not the one-token request by which a continuation learns its prompt's ids.
            simulated.inject("cut", after=max(after, 2))
        last = await attempt(engine, body, route, delivered=delivered, **call)
        simulated.clear()
        stream, delivered = stream + last.data, last.delivered
        if last.kind != "crashed" or (last.resume == "never" and not last.needs):  # Redis would end the job
            break
    return stream, last


@pytest.mark.parametrize("kind", ["text", "tools", "json"])
@pytest.mark.parametrize("api", ROUTES)
@pytest.mark.parametrize("provider", ["vllm", "sglang", "llama.cpp"])
async def test_a_sampled_answer_goes_on_from_wherever_it_is_cut(start, monkeypatch, provider, api, kind):
    monkeypatch.setattr(output, "CHECKPOINT_EVERY", 1500)
    pairs = [await start(provider, name=name, tool_calls=2) for name in "ab"]
    body, random = request_for(api, kind), Random(f"{provider} {api} {kind}")
    unbroken = final_message(api, (await through_cuts(pairs, ROUTES[api], body, []))[0])
    for cuts in (
        [random.randint(9, 14)],
        [random.randint(25, 35)],
        [random.randint(5, 15) for _ in range(3)],
    ):
        stream, last = await through_cuts(pairs, ROUTES[api], body, cuts)
        assert last.kind == "done", (cuts, last.result)
        final = final_message(api, stream)
        reading = words_of(final, kind)
        assert (reading.tokens, final.finish) == (words_of(unbroken, kind).tokens, unbroken.finish)
        assert len(final.calls) == len(unbroken.calls)
        assert "b" in reading.engines


@pytest.mark.parametrize("api", ["responses", "messages"])
@pytest.mark.parametrize("chat_only", [False, True])
async def test_a_translated_answer_goes_on_from_a_cut_in_its_text_or_its_call(start, api, chat_only):
    pair = await start("sglang", tokenizer="word", reasoning=0, preamble=5, chat_only=chat_only)
    body = request_for(api, "tools", limit=12)
    for second in range(2, 10):
        stream, last = await through_cuts([pair], ROUTES[api], body, [2, second])
        assert last.kind == "done", (second, last.result)
        final = final_message(api, stream)
        assert (words_of(final, "tools").tokens, len(final.calls)) == (12, 1)


@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ({}, {"stop": ["never said in an answer"]}),
        ({"reasoning": 0}, {"stop": ".6"}),
        ({"continues": False}, {}),
        ({"reasoning": 0, "continues": False}, {"max_tokens": 25}),
    ],
    ids=["held back for a stop string", "ended by one", "a template that ignores a prefix", "at the limit"],
)
async def test_by_token_ids_every_cut_gives_exactly_the_unbroken_answer(start, settings, fields):
    pair, body = await start(**settings), request_for("chat", temperature=0) | fields
    unbroken, _ = await through_cuts([pair], routes.CHAT, body, [])
    assert b'token_ids":[' not in unbroken
    [usage] = [chunk["usage"] for chunk in payloads(unbroken) if chunk.get("usage")]
    for after in range(2, usage["completion_tokens"], 2):
        tokens = pair[0].stats().tokens
        stream, last = await through_cuts([pair], routes.CHAT, body, [after])
        assert final_message("chat", stream) == final_message("chat", unbroken), after
        assert last.result.output_tokens == usage["completion_tokens"], after
        assert pair[0].stats().tokens - tokens < usage["completion_tokens"] + 12, "it was replayed"


async def test_a_completion_goes_on_by_token_ids(start):
    pair = await start(reasoning=0)
    body = {
        "model": "m",
        "prompt": "hi",
        "stream": True,
        "max_tokens": 30,
        "temperature": 0,
        "stop": "never said",
    }
    unbroken, _ = await through_cuts([pair], routes.COMPLETIONS, body, [])
    for after in (7, 8, 9):
        stream, _ = await through_cuts([pair], routes.COMPLETIONS, body, [after])
        assert answer_in(stream).text == answer_in(unbroken).text
        assert isinstance(pair[0].requests()[-1].json["prompt"], list)


async def test_a_caller_who_asks_for_token_ids_gets_each_once(start):
    pair, body = await start(), request_for("chat", temperature=0, return_token_ids=True)
    streams = [(await through_cuts([pair], routes.CHAT, body, cuts))[0] for cuts in ([], [30])]
    ids = [
        [id for chunk in payloads(s) for c in chunk["choices"] for id in c.get("token_ids") or ()]
        for s in streams
    ]
    assert ids[0] == ids[1] != []
    assert sum(bool(chunk.get("prompt_token_ids")) for chunk in payloads(streams[1])) == 1


@pytest.mark.parametrize(
    ("provider", "settings", "expected"),
    [
        ("vllm", {}, {"text": "yes", "reasoning": "yes", "json": "best-effort", "token_ids": "yes"}),
        ("vllm", {"continues": False}, {"text": "no", "reasoning": "yes", "token_ids": "yes"}),
        ("vllm", {"takes_token_ids": False}, {"text": "yes", "reasoning": "no", "token_ids": "no"}),
        ("sglang", {}, {"text": "yes", "reasoning": "yes", "json": "best-effort", "token_ids": "no"}),
        ("sglang", {"continues": False}, {"text": "no", "reasoning": "no", "json": "no"}),
        ("llama.cpp", {}, {"text": "yes", "reasoning": "yes", "json": "yes", "token_ids": "no"}),
        ("ollama", {}, {"text": "yes", "reasoning": "no", "json": "best-effort"}),
    ],
)
async def test_a_probe_says_what_each_engine_can_resume(start, provider, settings, expected):
    _, engine = await start(provider, **settings)
    assert engine.resumes("m").items() >= expected.items()


@pytest.mark.parametrize(
    ("provider", "settings", "content"),
    [("ollama", {}, "hi"), ("vllm", {"takes_token_ids": False}, "hi"), ("vllm", {}, [IMAGE])],
    ids=["ollama", "an older vllm", "vllm with an image"],
)
async def test_reasoning_that_cannot_be_continued_is_replayed_or_interrupted(
    start, provider, settings, content
):
    pair = await start(provider, **settings)
    body = request_for("chat", prompt=content)
    _, sampled = await through_cuts([pair], routes.CHAT, body, [10])
    assert (sampled.kind, sampled.data) == ("interrupted", b"")
    for api in ROUTES if content == "hi" else ["chat"]:
        body = request_for(api, prompt=content, temperature=0)
        streams = [(await through_cuts([pair], ROUTES[api], body, cuts))[0] for cuts in ([], [10])]
        assert final_message(api, streams[0]) == final_message(api, streams[1])


async def test_reasoning_that_no_parser_took_out_goes_on_by_token_ids_with_its_tags(start):
    (simulated, engine), body = await start(reasoning=0), request_for("chat")
    said = "<think>\nHm\n</think>\n\n"
    said += answer_in((await through_cuts([(simulated, engine)], routes.CHAT, body, []))[0]).text[:30]
    rest = await attempt(engine, body, delivered=says(said, finish=None))
    ids = simulated.requests()[-1].json["kv_transfer_params"]["prompt_token_ids"]
    prompt = await attempt(engine, {"model": "m", "tokens": ids}, "/detokenize")
    assert json.loads(prompt.data)["prompt"].endswith(f"assistant\n{said}")
    assert rest.kind == "done"


async def test_reasoning_keeps_its_first_field_name_on_another_kind_of_engine(start):
    same = {"weights": {"": "the same"}}
    pairs = [await start(kind, name=kind[0], options=same) for kind in ("vllm", "sglang")]
    stream, _ = await through_cuts(pairs, routes.CHAT, request_for("chat"), [10])
    assert not any(
        choice["delta"].get("reasoning_content") for c in payloads(stream) for choice in c["choices"]
    )
    assert words_of(final_message("chat", stream), "text").engines == ("v", "s")


@pytest.mark.parametrize("temperature", [0, 1])
async def test_other_weights_under_the_same_name_are_never_spliced_on(start, temperature):
    pairs = [await start(weights=weights, reasoning=0) for weights in ("v1", "v2")]
    _, last = await through_cuts(pairs, routes.CHAT, request_for("chat", temperature=temperature), [10])
    assert (last.kind, last.data, pairs[1][0].stats().requests) == ("interrupted", b"", 0)


@pytest.mark.parametrize("kind", ["text", "tools", "json"])
@pytest.mark.parametrize("api", ["responses", "messages"])
async def test_an_engine_with_only_chat_serves_the_other_apis_and_resumes_them(start, api, kind):
    native, chat_only = await start(), await start(chat_only=True)
    body = request_for(api, kind, temperature=0)
    expected = final_message(api, (await through_cuts([native], ROUTES[api], body, []))[0])
    for cuts in ([], [10], [28]):
        stream, _ = await through_cuts([chat_only], ROUTES[api], body, cuts)
        assert final_message(api, stream) == expected

    unary = [
        await attempt(engine, body | {"stream": False}, ROUTES[api]) for _, engine in (native, chat_only)
    ]
    items = [json.loads(reply.data)["output" if api == "responses" else "content"] for reply in unary]
    kinds = [[item["type"] for item in found if item.get("text", "-").strip()] for found in items]
    assert (kinds[1], unary[1].result.output_tokens) == (kinds[0], unary[0].result.output_tokens)


async def test_what_chat_cannot_express_is_refused_by_name(start):
    _, engine = await start(chat_only=True)
    refused = await attempt(engine, request_for("responses", previous_response_id="resp_1"), routes.RESPONSES)
    assert (refused.kind, refused.result.upstream_error.status) == ("rejected", 400)
    assert "previous_response_id" in json.loads(refused.result.upstream_error.body)["error"]["message"]


async def test_a_404_about_the_request_does_not_pass_for_a_missing_route(start):
    _, engine = await start()
    refused = await attempt(engine, request_for("responses", previous_response_id="resp_1"), routes.RESPONSES)
    assert refused.result.upstream_error.status == 404
    assert (await attempt(engine, request_for("responses"), routes.RESPONSES)).response_id


@pytest.mark.parametrize("api", ROUTES)
async def test_a_long_answer_is_resumed_from_checkpoints_and_a_short_tail(start, api):
    pairs = [await start(name=name, reasoning=300, length=600) for name in "ab"]
    body = request_for(api, limit=10_000)
    pairs[0][0].inject("cut", after=2000)
    first = await attempt(pairs[0][1], body, ROUTES[api])
    delivered = first.delivered
    to_read = len(delivered.tail) + sum(len(checkpoint.events) for checkpoint in delivered.checkpoints)
    assert to_read < len(first.data) / 4
    rest = await attempt(pairs[1][1], body, ROUTES[api], delivered=delivered)
    assert words_of(final_message(api, first.data + rest.data), "text").engines == ("a", "b")


@pytest.mark.parametrize("api", ROUTES)
async def test_a_reply_to_an_alias_names_the_alias_also_after_a_cut(start, api):
    pair, body = await start(), request_for(api, model="alias")
    stream, _ = await through_cuts([pair], ROUTES[api], body, [10], engine_model="m")
    unary = await attempt(pair[1], body | {"stream": False}, ROUTES[api], engine_model="m")
    assert words_of(final_message(api, stream), "text").tokens == 10
    assert set(re.findall(rb'"model": ?"(\w+)"', stream + unary.data)) == {b"alias"}
