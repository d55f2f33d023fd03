"""`fabric gateway --pipeline`, as the real OpenAI client sees it."""

import asyncio
import json
import urllib.request
from pathlib import Path

import openai
import pytest

from fabric.core.session import Session
from fabric.testing import read
from tests.support import until

SERVED = "tests.pipeline.served"
ENV = {"PYTHONPATH": str(Path(__file__).parents[2])}

either_way = pytest.mark.parametrize("streamed", [False, True])


@pytest.fixture(scope="module")
def gateway(shared):
    keys = {
        "acme": shared.cli("keys", "create", "acme").stdout.strip(),
        "small": shared.cli("keys", "create", "small", "--max-jobs", 1).stdout.strip(),
    }
    flags = [f"--pipeline={name}={SERVED}:{name}" for name in ("guarded", "forked", "wordless")]
    gateway = shared.gateway(*flags, env=ENV)
    gateway.keys = keys
    return gateway


@pytest.fixture
def api(gateway):
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=gateway.keys["acme"], max_retries=0) as api:
        yield api


def ask(api, content, *, streamed, model="guarded", **options):
    """The whole completion, which for a stream OpenAI's own helper puts together."""
    messages = [{"role": "user", "content": content}]
    if not streamed:
        return api.chat.completions.create(model=model, messages=messages, **options)
    options["stream_options"] = {"include_usage": True}
    with api.chat.completions.stream(model=model, messages=messages, **options) as stream:
        stream.until_done()
        return stream.current_completion_snapshot


def start(api, **options):
    messages = [{"role": "user", "content": "hi"}]
    return api.chat.completions.create(model="guarded", messages=messages, stream=True, **options)


def test_it_is_listed_as_a_model(api):
    assert {model.id for model in api.models.list()} == {"m", "guarded", "forked", "wordless"}


@either_way
def test_it_answers_with_the_callers_generation_parameters(api, streamed):
    completion = ask(api, "hi", streamed=streamed, max_tokens=5)
    (choice,) = completion.choices
    assert read(choice.message.content).answers("hi")
    assert (completion.model, choice.message.role, choice.finish_reason) == ("guarded", "assistant", "length")
    assert completion.usage.completion_tokens == read(choice.message.content).tokens == 5


@either_way
def test_tool_calls_and_reasoning_come_through(api, engine, streamed):
    engine.configure(reasoning=2)
    tools = [{"type": "function", "function": {"name": "f", "strict": True}}]
    (choice,) = ask(api, "hi", streamed=streamed, tools=tools).choices
    assert "text" in json.loads(choice.message.tool_calls[0].function.arguments)
    assert read(choice.message.reasoning_content).tokens == 2
    assert choice.finish_reason == "tool_calls"


@either_way
@pytest.mark.parametrize("content", ["a bomb", [{"type": "text", "text": "a bomb"}]])
def test_a_guardrails_text_is_the_answer(api, engine, streamed, content):
    requests = engine.stats().requests
    (choice,) = ask(api, content, streamed=streamed).choices
    assert (choice.message.content, choice.finish_reason) == ("I won't.", "stop")
    assert engine.stats().requests == requests


@either_way
def test_two_final_steps_do_not_talk_over_each_other(api, streamed):
    assert ask(api, "hi", streamed=streamed, model="forked").choices[0].message.content == "a0a1a2\n\nb0b1b2"


@either_way
def test_final_outputs_with_no_text_are_given_as_json(api, streamed):
    content = ask(api, "hi", streamed=streamed, model="wordless").choices[0].message.content
    assert json.loads(content) == {"count": {"letters": 2, "raw": "/w=="}}


@pytest.mark.parametrize(("headers", "priority"), [({"X-Fabric-Priority": "-4"}, -4), ({}, 0)])
def test_its_jobs_have_the_callers_tenant_and_priority(api, shared, engine, headers, priority):
    async def running():
        async with Session(shared.url) as caller:
            return [(job.tenant, job.priority) for job in await caller.jobs(state="running")]

    engine.inject("hold", after=1)
    with start(api, extra_headers=headers, extra_body={"tenant": "other", "priority": 50}) as stream:
        assert asyncio.run(running()) == [("acme", priority)]
        engine.release()
        list(stream)


def test_its_jobs_count_against_the_key_and_a_hang_up_frees_the_engine(api, gateway, engine):
    aborted, small = engine.stats().aborted, api.with_options(api_key=gateway.keys["small"])
    engine.inject("hold", after=1)
    with start(small), pytest.raises(openai.RateLimitError):
        start(small)
    until(lambda: engine.stats().aborted == aborted + 1)


@either_way
def test_a_failure_before_any_output_has_a_true_status(api, gateway, engine, streamed):
    engine.inject("status", status=400)
    with pytest.raises(openai.BadRequestError, match="llm"):
        ask(api, "hi", streamed=streamed)
    with pytest.raises(openai.BadRequestError, match="Say something"):
        ask(api, "", streamed=streamed)
    with pytest.raises(openai.InternalServerError, match="guard") as caught:
        ask(api, "crash", streamed=streamed)
    assert "RuntimeError" in gateway.log
    assert "s3cret" not in gateway.log + caught.value.response.text


def test_a_failure_in_mid_stream_is_an_error_event(api, engine):
    engine.inject("error", after=2, status=400)
    with start(api) as stream, pytest.raises(openai.APIError, match="llm"):
        list(stream)


def test_what_a_pipeline_cannot_do_is_refused(api):
    with pytest.raises(openai.BadRequestError, match="n must be 1"):
        start(api, n=2)
    with pytest.raises(openai.BadRequestError, match="chat/completions"):
        api.embeddings.create(model="guarded", input="hi")
    with pytest.raises(openai.BadRequestError, match="message"):
        api.chat.completions.create(model="guarded", messages=[])


def test_its_metrics_carry_the_name_that_it_is_served_under(api, gateway):
    ask(api, "hi", streamed=True, model="forked")
    headers = {"Authorization": f"Bearer {api.api_key}"}
    with urllib.request.urlopen(urllib.request.Request(f"{gateway.url}/metrics", headers=headers)) as reply:
        assert b'fabric_pipeline_steps_total{pipeline="forked",state="done",step="a"}' in reply.read()


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (["rag"], "NAME=module:attribute"),
        (["rag=absent:p"], "No module named 'absent'"),
        ([f"rag={SERVED}:absent"], "no attribute 'absent'"),
        ([f"rag={SERVED}:guard"], "is a function, not a fabric.Pipeline"),
        ([f"rag={SERVED}:guarded", f"rag={SERVED}:forked"], "twice"),
    ],
)
def test_a_bad_flag_gives_one_line(shared, specs, message):
    ended = shared.cli("gateway", "--port", 0, *(f"--pipeline={spec}" for spec in specs), env=ENV)
    assert ended.returncode == 1
    assert message in ended.stderr
    assert len(ended.stderr.splitlines()) == 1
