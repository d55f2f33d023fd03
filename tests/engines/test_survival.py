"""Answers that outlive their engines and workers, with real worker processes on simulated engines."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import fabric
from fabric.protocol import routes
from fabric.testing import read
from tests import captures
from tests.engines.scripted import DONE, answer_in, chat, payloads
from tests.support import until
from tests.support.rig import Rig

TOOLS = [{"type": "function", "function": {"name": "note", "parameters": {"type": "object"}}}]
USAGE = {"stream_options": {"include_usage": True}}


class Pool:
    """Engines with a worker each."""

    def __init__(self, rig, names="ab"):
        self.engines = {name: rig.engine(name=name) for name in names}
        self.workers = {name: rig.worker(self.engines[name], "--name", name) for name in names}

    def inject(self, kind, **fault):
        for engine in self.engines.values():
            engine.inject(kind, **fault)

    def holder(self):
        """Waits for an engine to stand at its hold, disarms the others, and gives its name."""
        name = until(lambda: next((n for n, engine in self.engines.items() if engine.stats().held), None))
        for engine in self.engines.values():
            engine.clear()
        return name


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One worker for the faults that leave its engine alive, so that every attempt meets the same one."""
    rig = Rig(tmp_path_factory.mktemp("survival"))
    try:
        engine = rig.engine()
        rig.worker(engine, "--max-failures", 1000, "--health-interval", 0)
        with fabric.Client(rig.url) as client:
            yield engine, client
    finally:
        rig.close(check_leaks=True)


@pytest.fixture
def one(shared):
    engine, _ = shared
    engine.configure(reasoning=0, weights="")
    engine.start()
    return shared


def assert_clean(stream, *, tokens):
    """One id, one role, one finish reason, usage for the whole job, and every token once."""
    chunks = payloads(stream)
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    assert read(answer_in(stream).text).tokens == tokens
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert not any("role" in choice.get("delta", {}) for choice in choices[1:])
    assert [bool(choice["finish_reason"]) for choice in choices] == [False] * (len(choices) - 1) + [True]
    [usage] = [chunk["usage"] for chunk in chunks if "usage" in chunk]
    assert (usage["completion_tokens"], usage["total_tokens"]) == (tokens, tokens + usage["prompt_tokens"])
    assert stream.index(DONE) == len(stream) - len(DONE)


def streamed(client, route, body, **options):
    return b"".join(client.request_stream(route, body, **options))


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (routes.CHAT, chat(max_tokens=16)),
        (routes.CHAT, chat(max_completion_tokens=16, min_tokens=16)),
        (routes.CHAT, chat()),
        (routes.COMPLETIONS, {"model": "m", "prompt": "hi", "stream": True, "max_tokens": 16}),
    ],
    ids=["max_tokens", "max_completion_tokens", "no limit", "completions"],
)
def test_one_job_survives_a_cut_an_error_and_an_early_end(one, route, body):
    engine, client = one
    for kind, after in (("cut", 1), ("error", 5), ("end", 9)):
        engine.inject(kind, after=after)
    assert_clean(streamed(client, route, body | USAGE, max_attempts=4), tokens=16)
    assert (engine.stats().requests, engine.stats().tokens) == (4, 16)


def test_when_attempts_run_out_the_reader_keeps_the_text(one):
    engine, client = one
    engine.inject("cut", after=2, times=None)
    with pytest.raises(fabric.StreamInterrupted, match="no attempts are left") as error:
        client.stream("hi").result()
    assert read(error.value.text).tokens == 6


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"seed": 7}])
@pytest.mark.parametrize("asks", [{"tools": TOOLS, "hold": False}, {"n": 2}], ids=["streamed tool call", "n"])
def test_what_cannot_be_continued_is_replayed(one, sampling, asks):
    engine, client = one
    engine.configure(reasoning=4)
    expected = client.stream("hi", **asks, **sampling).result()
    engine.inject("cut", after=6)
    engine.inject("cut", after=9)
    result = client.stream("hi", **asks, **sampling).result()
    assert (result.attempts, result.text, result.reasoning) == (3, expected.text, expected.reasoning)
    assert [call["function"] for call in result.tool_calls] == [c["function"] for c in expected.tool_calls]
    assert answer_in(result.content, 1).text == answer_in(expected.content, 1).text
    assert (result.usage, result.finish_reason) == (expected.usage, expected.finish_reason)
    assert len({chunk["id"] for chunk in result.raw}) == 1


def test_an_engine_that_restarts_with_other_weights_is_never_spliced_on(one):
    engine, client = one
    engine.inject("hold", after=5)
    job = client.submit("hi")
    until(lambda: engine.stats().held)
    until(lambda: next(iter(job.stream()), None))
    engine.configure(weights="other")
    engine.start()
    with pytest.raises(fabric.StreamInterrupted, match="same weights") as error:
        job.result()
    assert 0 < read(error.value.text).tokens <= 5


def test_a_sampled_tool_call_that_is_streamed_in_pieces_is_interrupted(one):
    engine, client = one
    engine.inject("cut", after=5)
    with pytest.raises(fabric.StreamInterrupted):
        client.stream("hi", tools=TOOLS, hold=False).result()
    assert engine.stats().requests == 1


@pytest.mark.parametrize("name", ["llama-server/responses_stream", "ollama/messages_stream"])
def test_with_hold_responses_and_messages_arrive_as_the_engine_sent_them(one, name):
    engine, client = one
    capture = captures.load(name)
    events = [event + b"\n\n" for event in capture.body.split(b"\n\n")[:-1]]
    engine.reply(*events, content_type=capture.content_type, times=None)
    ask = capture.route, capture.request | {"model": "m"}

    for kind, after, hold in (("cut", 2, False), ("error", 7, True), ("end", len(events) - 1, True)):
        engine.inject(kind, after=after)
        assert streamed(client, *ask, hold=hold) == capture.body
    engine.inject("error", after=7, status=400)
    with pytest.raises(fabric.EngineError) as error:
        streamed(client, *ask)
    assert (error.value.status, engine.stats().requests) == (400, 7)


def test_a_burst_of_400s_is_returned_as_it_came_while_a_stream_goes_on(rig, client):
    engine, capture = rig.engine(), captures.load("llama-server/context_overflow")
    worker = rig.worker(engine)
    engine.inject("hold", after=3, when="bystander")
    engine.reply(capture.body, status=400, content_type=capture.content_type, times=None, when="too long")
    bystander = client.submit("bystander")

    def refusal(number):
        with pytest.raises(fabric.EngineError) as error:
            client.stream("too long").result() if number % 2 else client.generate("too long")
        return error.value.status, error.value.content_type, error.value.content

    with ThreadPoolExecutor(10) as threads:
        assert set(threads.map(refusal, range(50))) == {(400, capture.content_type, capture.body)}
    until(lambda: engine.stats().held)
    engine.release()
    assert (bystander.result().attempts, engine.stats().requests) == (1, 51)
    assert "out of service" not in worker.log


def test_one_job_survives_its_engine_and_then_its_worker(rig, client):
    pool = Pool(rig, names="abc")
    pool.inject("hold", after=4)
    with client.stream("hi", max_tokens=20) as chunks:
        words = (chunk for chunk in chunks if chunk.text)
        assert all(next(words) for _ in range(4))
        first = pool.engines.pop(pool.holder())
        pool.inject("hold", after=4)
        first.kill()
        assert all(next(words) for _ in range(4))
        pool.workers[second := pool.holder()].kill()
        del pool.engines[second]
        result = chunks.result()
    assert_clean(result.content, tokens=20)
    assert (read(result.text).engines, result.attempts) == ((first.settings.name, second, *pool.engines), 3)


def test_a_sampled_tool_call_arrives_whole_though_its_engine_is_killed(rig, client):
    pool = Pool(rig)
    pool.inject("hold", after=8)
    job = client.submit("hi", tools=TOOLS)
    pool.engines.pop(pool.holder()).kill()
    result = job.result()
    [call] = result.tool_calls
    arguments = read(json.loads(call["function"]["arguments"])["text"])
    assert (arguments.tokens, arguments.engines) == (16, tuple(pool.engines))
    assert (call["function"]["name"], result.finish_reason, result.attempts) == ("note", "tool_calls", 2)


@pytest.mark.parametrize(
    ("kind", "continues", "mode", "shown", "probed"),
    [
        ("vllm", False, "off", "no", False),
        ("sglang", True, "auto", "yes", True),
        ("llama.cpp", True, "auto", "yes", True),
        ("ollama", True, "auto", "yes", True),
        ("ollama", False, "auto", "no", True),
        ("openai", True, "on", "yes", False),
    ],
)
def test_kind_probe_and_setting_decide_between_continuing_and_replaying(
    rig, client, kind, continues, mode, shown, probed
):
    engine = rig.engine(kind=kind, continues=continues)
    rig.worker(engine, "--continuation", mode)

    engine.inject("cut", after=5)
    assert_clean(client.stream("hi", temperature=0, max_tokens=9).result().content, tokens=9)
    assert engine.stats().tokens == (9 if shown == "yes" else 5 + 9)
    assert bool(engine.stats().probes) == probed
    until(lambda: client.workers()[0].continuation["m"][routes.CHAT] == shown)

    engine.inject("cut", after=5)
    if shown == "yes":
        assert read(client.stream("hi").result().text).tokens == 16
    else:
        with pytest.raises(fabric.StreamInterrupted) as error:
            client.stream("hi").result()
        assert read(error.value.text).tokens == 5


def test_a_request_that_crashes_every_engine_fails_alone(rig, client):
    pool = Pool(rig, names="abc")
    pool.inject("hold", after=3, when="bystander")
    bystander = client.submit("bystander")
    pool.holder()
    pool.inject("crash", after=1, when="poison")
    with pytest.raises(fabric.EngineError, match="2 attempt"):
        client.generate("poison", max_attempts=2)
    for engine in pool.engines.values():
        engine.release()
    assert read(bystander.result().text).tokens == 16
    assert read(client.generate("next").text).tokens == 16
