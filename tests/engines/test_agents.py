"""Agents' traffic through a gateway and real worker processes, with the official clients."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import fabric
from fabric.testing import read
from tests.engines.finals import ROUTES, final_message, request_for, words_of
from tests.support import until
from tests.support.rig import Rig

THINKS = {"reasoning": 6, "length": 12, "tool_rounds": 4}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A rig with two engines that reason, and its gateway's base URL."""
    rig = Rig(tmp_path_factory.mktemp("agents"))
    try:
        engines = [rig.engine(name=name, models=["m", name], **THINKS) for name in "ab"]
        for engine in engines:
            rig.worker(engine, "--max-failures", 1000)
        yield rig, engines, f"{rig.gateway().url}/v1"
    finally:
        rig.close(check_leaks=True)


@pytest.mark.parametrize("api", ["responses", "chat"])
async def test_an_agent_finishes_its_loop_with_a_fault_in_every_turn(fleet, api):
    import agents
    import openai

    _, (engine, _), url = fleet
    notes, before = [], engine.stats().requests
    faults = [("cut", 3), ("error", 10), ("end", 7), ("cut", 11), ("cut", 9)]  # in reasoning, calls and text

    @agents.function_tool
    def note(text: str) -> str:
        """Writes the text down."""
        notes.append(text)
        return f"Note {len(notes)} is kept."

    class Faults(agents.RunHooks):
        async def on_llm_start(self, *_):
            kind, after = faults.pop(0)
            engine.inject(kind, after=after)

    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
        kind = agents.OpenAIResponsesModel if api == "responses" else agents.OpenAIChatCompletionsModel
        agent = agents.Agent(name="Notary", model=kind("a", client), tools=[note])
        config = agents.RunConfig(tracing_disabled=True)
        run = agents.Runner.run_streamed(agent, "Take notes.", hooks=Faults(), run_config=config)
        async for _ in run.stream_events():
            pass
    assert (len(set(notes)), len(notes), faults) == (4, 4, [])
    assert [read(f" {text.strip()}").tokens for text in (*notes, run.final_output)] == [6] * 5
    assert engine.stats().requests - before >= 2 * 5


def test_a_second_responses_turn_reaches_the_engine_that_holds_the_first(fleet):
    import openai

    _, engines, url = fleet

    def converse(streamed):
        with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
            first = client.responses.create(model="m", input="One", stream=streamed)
            id = list(first)[-1].response.id if streamed else first.id
            return client.responses.create(model="m", input="Two", previous_response_id=id).status

    before = [engine.stats().requests for engine in engines]
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(converse, [True, False] * 8)) == {"completed"}
    assert all(engine.stats().requests > count for engine, count in zip(engines, before, strict=True))


def reading(client, api, kind, threads, **options):
    stream = client.request_stream(ROUTES[api], request_for(api, kind, limit=400), **options)
    return threads.submit(lambda: words_of(final_message(api, b"".join(stream)), kind))


@pytest.mark.parametrize("fault", ["worker killed", "worker drained", "engine terminated"])
def test_every_kind_on_every_api_moves_to_another_engine(rig, client, fault):
    """The answers are long enough to have checkpoints, and are cut in their text, call or JSON."""
    settings = {"tokenizer": "subword", "reasoning": 40, "length": 80, "pace": 0.001}
    first, second = (rig.engine(name=name, **settings) for name in "ab")
    worker = rig.worker(first)
    first.inject("term" if fault == "engine terminated" else "hold", after=250, when="last")
    first.inject("hold", after=250, times=None)
    cases = [(api, kind) for api in ROUTES for kind in ("text", "tools", "json")]
    with ThreadPoolExecutor(len(cases)) as threads:
        answers = {case: reading(client, *case, threads) for case in cases}
        until(lambda: first.stats().held == len(cases))
        if fault == "engine terminated":
            last = client.submit("last", max_tokens=400)
        rig.worker(second, wait=False) if fault == "engine terminated" else rig.worker(second)
        if fault == "worker killed":
            worker.kill()
        elif fault == "worker drained":
            worker.terminate()
            # JSON could not surely go on elsewhere, so the draining worker finishes it.
            until(lambda: first.stats().held == 3)
            first.release()
        for (_, kind), answer in answers.items():
            stayed = (fault, kind) == ("worker drained", "json")
            assert (answer.result().tokens, answer.result().engines) == (80, ("a",) if stayed else ("a", "b"))
    if fault == "engine terminated":
        assert last.result().finish_reason == "stop"


@pytest.mark.parametrize(("api", "kind"), [("chat", "tools"), ("responses", "text"), ("messages", "tools")])
def test_reasoning_and_tool_calls_yield_to_a_higher_priority_and_go_on(rig, client, api, kind):
    engine = rig.engine(slots=1, **THINKS | {"tokenizer": "subword"})
    rig.worker(engine, "--capacity", 1)
    engine.inject("hold", after=12)
    with ThreadPoolExecutor() as threads:
        batch = reading(client, api, kind, threads, priority=-1, preemptible=True)
        until(lambda: engine.stats().held)
        assert client.generate("urgent").finish_reason == "stop"
        assert batch.result().tokens == 12
    assert engine.stats().aborted == 1


def test_a_draining_worker_finishes_what_only_other_weights_could_take(rig, client):
    old, new = (rig.engine(name=name, weights=name) for name in ("old", "new"))
    worker = rig.worker(old)
    old.inject("hold", after=4)
    with client.stream("hi") as chunks:
        next(chunk for chunk in chunks if chunk.text)
        rig.worker(new)
        worker.terminate()
        until(lambda: any(status.state == "draining" for status in client.workers()))
        assert read(client.generate("hi").text).engines == ("new",)
        old.release()
        assert read(chunks.result().text).engines == ("old",)


def test_a_roll_out_behind_one_alias_never_joins_two_models_answers(rig, client):
    old, new = (rig.engine(name=name, kind="openai", models=[name]) for name in ("v1", "v2"))
    worker = rig.worker(old, "--model", "prod=v1")
    old.inject("hold", after=4)
    with client.stream("hi", model="prod") as chunks:
        next(chunk for chunk in chunks if chunk.text)
        rig.worker(new, "--model", "prod=v2")
        worker.kill()
        with pytest.raises(fabric.StreamInterrupted, match="same weights") as error:
            chunks.result()
    assert (read(error.value.text).engines, new.stats().requests) == (("v1",), 0)
    assert read(client.generate("hi", model="prod").text).engines == ("v2",)


def test_the_operator_can_say_that_two_kinds_of_engine_have_the_same_weights(rig, client):
    first, second = (
        rig.engine(name="a", kind="vllm", weights="hub"),
        rig.engine(name="b", kind="ollama", weights="blob"),
    )
    rig.worker(first, "--weights", "smol")
    first.inject("hold", after=4)
    with client.stream("hi") as chunks:
        next(chunk for chunk in chunks if chunk.text)
        rig.worker(second, "--weights", "m=smol")
        first.kill()
        assert read(chunks.result().text).engines == ("a", "b")
