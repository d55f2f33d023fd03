"""Model steps, through a real Redis and a real worker."""

import json

import pytest

import fabric
from fabric import EngineError, Pipeline, StepFailed, UnknownModel
from fabric.pipeline import Model
from fabric.testing import read
from tests.support import eventually, until


def chat(**keywords):
    return Pipeline().add("llm", Model("m", **keywords))


def last_body(engine):
    return [request for request in engine.requests() if request.method == "POST"][-1].json


@pytest.mark.parametrize(
    "inputs",
    [
        {"text": "hi"},
        {"prompt": "hi", "text": "no"},
        {"messages": [{"role": "user", "content": "hi"}], "prompt": "no"},
    ],
)
def test_a_model_answers_messages_or_a_prompt_or_text(client, inputs):
    outputs = chat(max_tokens=5).run(inputs, client=client)
    assert read(outputs.text).answers("hi")
    assert outputs["llm"] == {"text": outputs.text, "finish_reason": "length"}
    assert outputs.usage.output_tokens == 5


async def test_with_no_client_a_run_finds_the_fabric_itself(shared, monkeypatch):
    monkeypatch.setenv("FABRIC_REDIS_URL", shared.url)
    pipeline, inputs = Pipeline().add("llm", Model(temperature=0)), {"text": "hi"}
    expected = fabric.generate("hi", temperature=0).text
    assert pipeline.run(inputs).text == (await pipeline.arun(inputs)).text == expected
    assert "".join(part.text for part in pipeline.stream(inputs)) == expected
    assert "".join([part.text async for part in pipeline.astream(inputs)]) == expected


def test_generation_parameters_reach_model_steps_that_are_not_fixed(client, engine):
    own = {"max_tokens": 2, "top_p": 0.5, "extra_body": {"own": 1}}
    pipeline = Pipeline().add("rewrite", Model("m", fixed=True, **own)).add("llm", Model("m", **own))
    pipeline.flow_to("rewrite", "llm")
    outputs = pipeline.run({"text": "hi"}, client=client, max_tokens=7, priority=3, extra_body={"top_k": 4})
    assert [read(output["text"]).tokens for output in outputs.values()] == [2, 7]
    assert outputs.usage.output_tokens == 9
    body = last_body(engine)
    assert (body["top_p"], body["top_k"], body["own"]) == (0.5, 4, 1)
    assert "priority" not in body


@pytest.mark.parametrize(
    ("own", "given", "tokens"),
    [
        ({"max_tokens": 2}, {"max_tokens": None}, 2),
        ({"max_tokens": 2}, {"extra_body": {"max_tokens": None}}, 2),
        ({"extra_body": {"max_tokens": 2}}, {"max_tokens": 7}, 7),
    ],
)
def test_a_runs_parameter_replaces_a_steps_own_unless_it_is_none(client, own, given, tokens):
    assert chat(**own).run({"text": "hi"}, client=client, **given).usage.output_tokens == tokens


@pytest.mark.parametrize("streamed", [False, True])
def test_reasoning_and_tool_calls_are_in_the_output(client, engine, streamed):
    engine.configure(reasoning=3)
    pipeline = chat(tools=[{"type": "function", "function": {"name": "f"}}])
    run = pipeline.stream if streamed else pipeline.run
    outputs = run({"text": "hi"}, client=client)
    output = (outputs.result() if streamed else outputs)["llm"]
    assert read(output["reasoning"]).tokens == 3
    assert "text" in json.loads(output["tool_calls"][0]["function"]["arguments"])
    assert output["text"] == ""


def test_a_follower_speaks_while_the_engine_is_still_generating(client, engine):
    engine.inject("hold", after=2)
    pipeline = Pipeline().add("llm", Model("m"), each=lambda part: {"text": part["text"] + "!"})
    pipeline.add("say", dict).flow_to("llm", "say", by_sentence=True)
    with pipeline.stream({"text": "hi"}, client=client, max_tokens=6) as parts:
        first = next(part.text for part in parts if part.final)
        until(lambda: engine.stats().held == 1)
        engine.release()
        rest = [part.text for part in parts if part.final]
        assert len(rest) == 5
        assert first + "".join(rest) == parts.result()["llm"]["text"]


def test_a_reader_that_leaves_frees_the_engine(client, engine):
    aborted = engine.stats().aborted
    engine.inject("hold", after=2)
    with chat().stream({"text": "hi"}, client=client) as parts:
        next(parts)
    until(lambda: engine.stats().aborted == aborted + 1)


async def test_a_failing_step_frees_the_engine_also_when_the_run_owns_its_client(shared, engine, monkeypatch):
    async def fail(_):
        await eventually(lambda: engine.stats().held == 1)
        raise RuntimeError("no")

    monkeypatch.setenv("FABRIC_REDIS_URL", shared.url)
    aborted = engine.stats().aborted
    engine.inject("hold", after=2)
    with pytest.raises(StepFailed, match="'bad'"):
        await chat().add("bad", fail).arun({"text": "hi"})
    await eventually(lambda: engine.stats().aborted == aborted + 1, timeout=20)  # sooner than if abandoned


def test_a_step_timeout_frees_the_engine(client, engine):
    engine.inject("hold", after=2)
    with pytest.raises(StepFailed, match="'llm' failed: it timed out"):
        Pipeline().add("llm", Model("m"), timeout=0.3).run({"text": "hi"}, client=client)
    until(lambda: engine.stats().running == 0)


def test_a_stream_outlives_a_fault_of_its_engine(client, engine):
    engine.inject("cut", after=4)
    reading = read("".join(part.text for part in chat(max_tokens=9).stream({"text": "hi"}, client=client)))
    assert reading.tokens == 9


def test_errors_of_the_fabric_are_the_cause(client, engine):
    with pytest.raises(StepFailed, match="'llm'") as caught:
        Pipeline().add("llm", Model("absent")).run({"text": "hi"}, client=client)
    assert isinstance(caught.value.__cause__, UnknownModel)

    engine.inject("status", status=400)
    with pytest.raises(StepFailed) as caught:
        chat().run({"text": "hi"}, client=client)
    assert isinstance(caught.value.__cause__, EngineError)
    assert caught.value.job_id == caught.value.__cause__.job_id is not None

    with pytest.raises(StepFailed, match=r"needs `messages`.*'question'"):
        chat().run({"question": "hi"}, client=client)
