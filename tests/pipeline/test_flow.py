"""Streams, failures, timeouts and metrics, with generators in place of models."""

import asyncio
import contextlib
import itertools
import sys
import threading

import pytest
from prometheus_client import REGISTRY

from fabric import InvalidRequest, JobCancelled, JobTimeout, Pipeline, StepFailed
from fabric.pipeline.streams import READ_AHEAD
from tests.support import eventually
from tests.support.waiting import PATIENCE


def talk(inputs):
    for word in inputs["words"]:
        yield {"text": word}


def shout(inputs):
    return {"text": inputs["text"].upper()}


class Stuck:
    """A step that says one word and then waits to be cancelled."""

    def __init__(self):
        self.began, self.cancelled = threading.Event(), threading.Event()

    async def step(self, _):
        try:
            self.began.set()
            yield {"text": "One. "}
            await asyncio.Future()
        finally:
            self.cancelled.set()


def sentences(*names_and_steps):
    pipeline = Pipeline()
    for name, step in names_and_steps:
        pipeline.add(name, step)
    for (source, _), (target, _) in itertools.pairwise(names_and_steps):
        pipeline.flow_to(source, target, by_sentence=True)
    return pipeline


async def test_sentences_reach_every_follower_in_order_while_the_source_goes_on():
    heard = {"a": [], "b": []}
    written = asyncio.Event()

    async def source(_):
        yield {"text": "Pi is 3."}
        yield {"text": "14. 好"}
        await eventually(lambda: heard["a"] and heard["b"])
        yield {"text": "。Last"}
        written.set()

    async def quick(inputs):
        heard["a"].append(inputs["text"])
        return {"length": len(inputs["text"])}

    async def slow(inputs):
        heard["b"].append(inputs["text"])
        await written.wait()
        return shout(inputs)

    pipeline = sentences(("llm", source), ("a", quick)).add("b", slow).flow_to("llm", "b", by_sentence=True)
    outputs = await pipeline.add("whole", dict).flow_to("llm", "whole").arun({})
    assert heard["a"] == heard["b"] == ["Pi is 3.14.", "好。", "Last"]
    assert outputs.final == {
        "a": {"length": [11, 2, 4]},
        "b": {"text": "PI IS 3.14. 好。LAST"},
        "whole": {"text": "Pi is 3.14. 好。Last"},
    }


def test_a_sentence_goes_down_a_chain_without_waiting_for_the_next():
    stuck = Stuck()
    with sentences(("llm", stuck.step), ("shout", shout), ("last", dict)).stream({}) as parts:
        assert next(part.text for part in parts if part.final) == "ONE."


def test_a_follower_also_gets_its_other_predecessors_even_one_that_waits_for_the_stream():
    pipeline = sentences(("llm", talk), ("say", lambda x: {"said": (x["text"], x["size"])}))
    pipeline.add("count", lambda x: {"size": len(x["text"])}).flow_to("llm", "count").flow_to("count", "say")
    assert pipeline.run({"words": ["Go. "] * 200})["say"] == {"said": [("Go.", 800)] * 200}


def test_a_step_follows_at_most_one_stream():
    with pytest.raises(InvalidRequest, match="only one stream"):
        sentences(("a", talk), ("b", dict)).add("c", talk).flow_to("c", "b", by_sentence=True)


def test_a_source_with_no_sentence_skips_its_follower_and_one_with_no_text_fails():
    pipeline = sentences(("a", dict), ("b", shout))
    assert pipeline.run({"text": "Hi. Ho."}).text == "HI. HO."
    assert pipeline.run({"text": " \n"}).final == {"a": {"text": " \n"}}
    with pytest.raises(StepFailed, match=r"'a'.*no `text`.*'answer'"):
        pipeline.run({"answer": "Hi."})


@pytest.mark.parametrize(("said", "heard"), [({"text": "No."}, "NO."), ({"voice": "low"}, "")])
def test_a_follower_whose_stream_is_pruned_runs_on_the_text_that_remains(said, heard):
    pipeline = sentences(("llm", talk), ("say", shout))
    pipeline.add("guard", lambda _: {**said, "downstream_black_list": ["llm"]})
    pipeline.flow_to("guard", "llm").flow_to("guard", "say")
    assert "".join(part.text for part in pipeline.stream({})) == heard
    assert list(pipeline.run({})) == (["say", "guard"] if heard else ["guard"])


def test_a_guard_on_sentences_stops_the_rest():
    def guard(inputs):
        return {"text": "Stopped.", "downstream_black_list": [".*"]} if "bad" in inputs["text"] else inputs

    pipeline = sentences(("llm", talk), ("guard", guard), ("say", shout))
    with pipeline.stream({"words": ["Good. ", "So bad. ", "Good again."]}) as parts:
        assert [part.text for part in parts if part.step == "guard"] == ["", " Stopped.", " Good again."]
        assert parts.result()["say"] == {"text": "GOOD."}


def test_the_each_hook_shapes_the_stream_the_output_and_the_sentences_alike():
    pipeline = Pipeline().add("llm", talk, each=lambda part: None if "key" in part["text"] else shout(part))
    inputs = {"words": ["a. ", "key ", "b"]}
    assert [part.text for part in pipeline.stream(inputs)] == ["A. ", "B"]
    assert pipeline.run(inputs).text == "A. B"
    assert pipeline.add("say", dict).flow_to("llm", "say", by_sentence=True).run(inputs).text == "A. B"


def test_nothing_gets_past_an_after_hook():
    pipeline = Pipeline().add("llm", talk, after=lambda _: {"text": "No.", "downstream_black_list": ["say"]})
    pipeline.add("say", shout).flow_to("llm", "say", by_sentence=True)
    with pipeline.stream({"words": ["A secret. ", "More."]}) as parts:
        assert [part.text for part in parts] == ["", "", "No."]
        assert list(parts.result()) == ["llm"]


async def test_a_stalled_reader_holds_the_step_back_and_stops_its_clock():
    made = 0

    async def endless(_):
        nonlocal made
        for made in itertools.count(1):  # noqa: B007
            yield {"text": "x"}

    async with Pipeline().add("llm", endless, timeout=1).astream({}) as parts:
        await anext(parts)
        await asyncio.sleep(1.1)  # the timeout has to pass
        assert made <= READ_AHEAD + 2
        for _ in range(3 * READ_AHEAD):
            await anext(parts)


async def cancelled_future(_):
    future = asyncio.Future()
    future.cancel()
    await future


@pytest.mark.parametrize(
    ("step", "hooks", "cause", "message"),
    [
        (lambda _: 1 / 0, {}, ZeroDivisionError, "division by zero"),
        (lambda _: None, {}, TypeError, "must give a dict, not NoneType"),
        (lambda _: (word for word in "ab"), {}, TypeError, "must give a dict, not str"),
        (lambda _: next(iter([])), {}, RuntimeError, "StopIteration"),
        (dict, {"before": lambda _: []}, TypeError, "`before` hook"),
        (dict, {"after": lambda x: x["absent"]}, KeyError, "absent"),
        (cancelled_future, {}, asyncio.CancelledError, "CancelledError"),
        (lambda _: asyncio.sleep(PATIENCE), {"timeout": 0.05}, JobTimeout, "timed out after 0.05 s"),
    ],
)
def test_a_failure_names_its_step_and_cancels_the_others(step, hooks, cause, message):
    stuck, reached = Stuck(), []
    pipeline = Pipeline().add("other", stuck.step).add("bad", step, **hooks).add("next", reached.append)
    with pytest.raises(StepFailed, match=f"^Step 'bad' failed: .*{message}") as caught:
        pipeline.flow_to("bad", "next").run({})
    assert (caught.value.step, type(caught.value.__cause__)) == ("bad", cause)
    assert stuck.cancelled.is_set()
    assert not reached


def test_a_step_that_exits_fails_its_run_and_no_other():
    with pytest.raises(StepFailed, match="SystemExit"):
        Pipeline().add("a", lambda _: sys.exit(3)).run({})
    assert Pipeline().add("a", dict).run({"x": 1}) == {"a": {"x": 1}}


def test_a_stream_gives_what_came_before_the_failure():
    parts = Pipeline().add("a", talk).add("b", lambda _: 1 / 0).flow_to("a", "b").stream({"words": "xy"})
    assert [next(parts).data, next(parts).data] == [{"text": "x"}, {"text": "y"}]
    with pytest.raises(StepFailed):
        next(parts)
    with pytest.raises(StepFailed):
        parts.result()


def test_a_timeout_does_not_wait_for_a_blocked_thread():
    free, returned = threading.Event(), []
    with pytest.raises(StepFailed, match="timed out"):
        Pipeline().add("a", lambda _: returned.append(free.wait(PATIENCE)), timeout=0.05).run({})
    assert not returned
    free.set()


async def test_waiting_for_a_predecessor_or_a_sentence_is_not_on_the_clock():
    async def slow(_):
        yield {"text": "One. "}
        await asyncio.sleep(0.3)
        yield {"text": "Two."}

    async def echo(inputs):
        return inputs

    pipeline = Pipeline().add("llm", slow).add("each", echo, timeout=0.1).add("all", echo, timeout=0.1)
    outputs = await pipeline.flow_to("llm", "each", by_sentence=True).flow_to("llm", "all").arun({})
    assert outputs["each"] == outputs["all"] == {"text": "One. Two."}


def test_a_whole_run_can_time_out():
    stuck = Stuck()
    with pytest.raises(JobTimeout, match=r"after 0\.05 s.*'llm'"):
        Pipeline().add("llm", stuck.step).run({}, timeout=0.05)
    assert stuck.cancelled.is_set()


@pytest.mark.parametrize("way", ["block", "break", "drop"])
def test_a_blocking_reader_that_leaves_cancels_the_run(way):
    stuck = Stuck()
    parts = Pipeline().add("llm", stuck.step).stream({})
    if way == "drop":
        next(parts)
        del parts
    else:
        with parts if way == "block" else contextlib.nullcontext():
            for _ in parts:
                break
        with pytest.raises(JobCancelled):
            parts.result()
    assert stuck.cancelled.wait(PATIENCE)


@pytest.mark.parametrize("way", ["block", "break", "drop", "cancel"])
async def test_an_async_caller_that_leaves_cancels_the_run_and_leaves_no_task(way):
    stuck, tasks = Stuck(), asyncio.all_tasks()
    pipeline = Pipeline().add("llm", stuck.step)
    if way == "cancel":
        run = asyncio.create_task(pipeline.arun({}))
        await eventually(stuck.began.is_set)
        run.cancel()
    elif way == "drop":
        await anext(pipeline.astream({}))
    else:
        parts = pipeline.astream({})
        async with parts if way == "block" else contextlib.nullcontext():
            async for _ in parts:
                break
    await eventually(lambda: stuck.cancelled.is_set() and asyncio.all_tasks() <= tasks)


def sample(name, pipeline, **labels):
    return REGISTRY.get_sample_value(f"fabric_pipeline_{name}", {"pipeline": pipeline, **labels})


def test_metrics_count_parts_of_steps_and_the_answer_of_runs():
    pipeline = sentences(("llm", talk), ("say", shout))
    pipeline.name = name = 'counted "\n'
    pipeline.run({"words": ["One", ". ", "Two", ". ", "Three"]})
    for labels, subject, parts in ({"step": "llm"}, "step", 5), ({"step": "say"}, "step", 3), ({}, "run", 3):
        assert sample(f"{subject}_first_token_seconds_count", name, **labels) == 1
        assert sample(f"{subject}_inter_token_seconds_count", name, **labels) == parts - 1
        assert sample(f"{subject}s_total", name, state="done", **labels) == 1
        waits = (sample(f"{subject}_{wait}_token_seconds_sum", name, **labels) for wait in ("first", "inter"))
        assert 0 < sum(waits) <= sample(f"{subject}_latency_seconds_sum", name, **labels)


async def test_metrics_show_what_is_pending_and_how_it_ended():
    fail = asyncio.Event()
    pipeline = Pipeline("ended").add("stuck", Stuck().step).add("bad", lambda _: fail.wait())
    run = asyncio.create_task(pipeline.arun({}))
    await eventually(lambda: sample("steps_pending", "ended", step="stuck") == 1)
    assert sample("runs_pending", "ended") == 1
    fail.set()
    with pytest.raises(StepFailed):
        await run
    assert sample("runs_pending", "ended") == sample("steps_pending", "ended", step="stuck") == 0
    assert sample("runs_total", "ended", state="failed") == 1
    assert sample("steps_total", "ended", step="bad", state="failed") == 1
    assert sample("steps_total", "ended", step="stuck", state="cancelled") == 1
