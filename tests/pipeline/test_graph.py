"""Pipelines of plain functions, which need no Redis."""

import asyncio
import pickle
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fabric import AsyncClient, Client, InvalidRequest, Pipeline, StepFailed
from fabric.pipeline import Model
from tests.support.waiting import PATIENCE


def build(edges, **steps):
    """`edges` is like "a>b a>c"."""
    pipeline = Pipeline()
    for name, step in steps.items():
        assert pipeline.add(name, step) is pipeline
    for edge in edges.split():
        assert pipeline.flow_to(*edge.split(">")) is pipeline
    return pipeline


def gives(**output):
    return lambda _: output


async def double(inputs):
    return {"n": inputs["n"] * 2}


class Callable:
    async def __call__(self, inputs):
        return {"n": inputs["n"] + 100}


def test_outputs_are_by_step_and_the_last_are_final():
    pipeline = build("a>b b>c b>d", a=lambda x: {"n": x["n"] + 1}, b=double, c=Callable(), d=dict)
    outputs = pipeline.run({"n": 1})
    assert outputs == {"a": {"n": 2}, "b": {"n": 4}, "c": {"n": 104}, "d": {"n": 4}}
    assert outputs.final == {"c": {"n": 104}, "d": {"n": 4}}


async def test_the_four_ways_to_run_agree_even_inside_an_event_loop():
    pipeline = build("a>b", a=double, b=double)
    expected = [("a", {"n": 2}, False), ("b", {"n": 4}, True)]
    assert [(p.step, p.data, p.final) for p in pipeline.stream({"n": 1})] == expected
    assert [(p.step, p.data, p.final) async for p in pipeline.astream({"n": 1})] == expected
    assert pipeline.run({"n": 1}) == await pipeline.arun({"n": 1}) == {"a": {"n": 2}, "b": {"n": 4}}
    assert pipeline.stream({"n": 1}).result().final == (await pipeline.astream({"n": 1}).result()).final


def test_independent_branches_run_at_once_however_many():
    together = threading.Barrier(60, timeout=PATIENCE)
    pipeline = Pipeline().add("join", dict)
    for name in map(str, range(60)):
        pipeline.add(name, lambda _, name=name: {name: together.wait()}).flow_to(name, "join")
    assert sorted(pipeline.run({})["join"].values()) == list(range(60))


def test_a_step_gets_only_its_predecessors_outputs_and_its_own_copy():
    def greedy(inputs):
        return {"b": inputs.pop("a")}

    inputs = {"question": 0}
    outputs = build("a>b a>c b>c", a=lambda x: {"a": x.pop("question")}, b=greedy, c=dict).run(inputs)
    assert outputs == {"a": {"a": 0}, "b": {"b": 0}, "c": {"a": 0, "b": 0}}
    assert inputs == {"question": 0}


def test_a_clash_names_the_key_and_all_three_steps():
    with pytest.raises(StepFailed, match=r"'join'.*'left' and 'right' clash.*'text'"):
        build("left>join right>join", left=gives(text="a"), right=gives(text="b"), join=dict).run({})


def test_a_value_that_both_branches_pass_on_is_no_clash():
    pipeline = build("a>c b>c", a=lambda x: {**x, "a": 1}, b=lambda x: {"q": [*x["q"]]}, c=dict)
    assert pipeline.run({"q": [1]})["c"] == {"q": [1], "a": 1}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda p: p.add("a", dict), "Duplicate step name 'a'"),
        (lambda p: p.flow_to("a", "z"), "Unknown step 'z'.*'a', 'b', 'c'"),
        (lambda p: p.flow_to(["a"], "b"), "Unknown step"),
        (lambda p: p.flow_to("c", "a"), "cycle: ('[abc]' -> ){3}'[abc]'"),
        (lambda p: p.flow_to("a", "a"), "cycle: 'a' -> 'a'"),
        (lambda p: p.flow_to("a", "b"), "already flows"),
        (lambda p: p.add("", dict), "name must be"),
        (lambda p: p.add("\ud800", dict), "name must be"),
        (lambda p: p.add(dict, "d"), "name must be"),
        (lambda p: p.add("d", "m"), "must be a function"),
        (lambda p: p.add("d", Model), "must be a function"),
        (lambda p: p.add("d", dict, timeout=0), "more than 0"),
        (lambda p: p.add("d", dict, timeout=float("nan")), "more than 0"),
        (lambda p: p.add("d", dict, after={}), "hooks"),
        (lambda p: p.run("hello"), "inputs must be a dict"),
        (lambda p: p.stream({}, priority="high"), "priority"),
        (lambda p: p.run({}, idempotency_key="k"), "idempotency"),
        (lambda p: p.run({}, client=AsyncClient()), "take a Client"),
        (lambda p: p.astream({}, client=Client()), "take an AsyncClient"),
        (lambda p: Pipeline().run({}), "no steps"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(mistake, message):
    pipeline = build("a>b b>c", a=dict, b=dict, c=dict)
    with pytest.raises(InvalidRequest, match=message):
        mistake(pipeline)
    assert pipeline.run({"n": 1}) == {name: {"n": 1} for name in "abc"}


@pytest.mark.parametrize(
    ("patterns", "ran", "final"),
    [
        ([], "guard llm/a llm/b log join", "log join"),
        (None, "guard llm/a llm/b log join", "log join"),
        ([".*"], "guard", "guard"),
        (["llm/a"], "guard llm/b log join", "log join"),
        (["lm"], "guard log", "log"),
        (["^lm", "join"], "guard llm/a llm/b log join", "log join"),
        (["b$", "log"], "guard llm/a join", "join"),
    ],
)
def test_black_list_patterns_are_searched_for_in_direct_successors(patterns, ran, final):
    steps = {"guard": gives(downstream_black_list=patterns), "llm/a": gives(a=1), "llm/b": gives(b=1)}
    edges = "guard>llm/a guard>llm/b guard>log llm/a>join llm/b>join"
    outputs = build(edges, **steps, log=dict, join=dict).run({})
    assert list(outputs) == ran.split()
    assert list(outputs.final) == final.split()
    if "join" in outputs:
        assert outputs["join"] == {name[-1]: 1 for name in outputs if name.startswith("llm")}


def test_a_join_runs_without_the_step_that_pruned_it():
    guard = gives(text="No.", downstream_black_list=["join"])
    outputs = build("guard>join other>join", guard=guard, other=gives(text="Yes."), join=dict).run({})
    assert outputs["join"] == {"text": "Yes."}
    assert outputs.text == "No.\n\nYes."


@pytest.mark.parametrize("patterns", [["("], ".*", [7]])
def test_a_malformed_black_list_fails_the_run_and_lets_nothing_through(patterns):
    reached = []
    with pytest.raises(StepFailed, match="'guard'"):
        build("guard>llm", guard=gives(downstream_black_list=patterns), llm=reached.append).run({})
    assert not reached


def test_concurrent_runs_prune_only_for_themselves():
    together = threading.Barrier(8, timeout=PATIENCE)

    def guard(inputs):
        together.wait()
        return {"text": "No.", "downstream_black_list": [".*"]} if inputs["n"] % 2 else inputs

    pipeline = build("guard>llm", guard=guard, llm=lambda x: {"text": str(x["n"])})
    with ThreadPoolExecutor(8) as threads:
        said = threads.map(lambda n: "".join(part.text for part in pipeline.stream({"n": n})), range(16))
        assert list(said) == ["No." if n % 2 else str(n) for n in range(16)]


async def test_a_run_keeps_the_graph_that_it_began_with():
    pipeline = build("", a=double)
    run = asyncio.create_task(pipeline.arun({"n": 1}))
    await asyncio.sleep(0)
    pipeline.add("b", double).flow_to("a", "b")
    assert (await run).final == {"a": {"n": 2}}


def test_hooks_reshape_input_and_output():
    pipeline = Pipeline().add("a", double, before=lambda x: {"n": len(x["word"])}, after=Callable())
    assert pipeline.run({"word": "abc"}) == {"a": {"n": 106}}


def test_a_failure_survives_pickling():
    with pytest.raises(StepFailed) as caught:
        build("", a=double).run({})
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.step, str(copy)) == ("a", "Step 'a' failed: KeyError: 'n'")


def test_mermaid():
    pipeline = build("guard>chat", guard=dict, chat=dict, 说=dict).flow_to("chat", "说", by_sentence=True)
    assert pipeline.mermaid().split("\n    ") == [
        "flowchart LR",
        's0["guard"]',
        's1["chat"]',
        's2["说"]',
        "s0 --> s1",
        "s1 -. sentences .-> s2",
    ]


@pytest.mark.parametrize(
    "name",
    ["end", "s1", 'a"] --> b["', "<img src=x>", "a\nclick s0 call f()", "%%{init: {}}%%", "`a`", "#35;"],
)
def test_mermaid_keeps_any_name_inside_its_label(name):
    _, node, _, edge = Pipeline().add(name, dict).add("b", dict).flow_to(name, "b").mermaid().splitlines()
    label = re.fullmatch(r' +s0\["((?:[a-zA-Z0-9 ]|#\d+;)+)"\]', node)[1]
    assert re.sub(r"#(\d+);", lambda entity: chr(int(entity[1])), label) == name
    assert edge.strip() == "s0 --> s1"


def test_mermaid_leaves_ordinary_names_readable():
    assert 's0["opea/re_rank top-3"]' in Pipeline().add("opea/re_rank top-3", dict).mermaid()
    assert 's0["#95;direction#32;TB#95;"]' in Pipeline().add("_direction TB_", dict).mermaid()


def test_heavy_libraries_load_only_when_a_run_needs_them():
    program = """
import sys, fabric
from fabric.pipeline import Url
Url("http://127.0.0.1/")
pipeline = fabric.Pipeline().add("a", dict)
assert not {"aiohttp", "prometheus_client"} & set(sys.modules)
pipeline.run({})
assert "aiohttp" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=PATIENCE)
