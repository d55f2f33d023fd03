"""Real engines die in mid-answer, and the reader gets one answer or an honest error."""

import contextlib

import pytest

import fabric
from fabric.protocol import sse
from fabric.worker.engine.engine import Engine
from tests.engines.scripted import answer_in, attempt, chat
from tests.support.cutter import Gate
from tests.support.engines import LlamaServer, Ollama
from tests.support.model import chat_tuned, skip_unless_chat_tuned

pytestmark = pytest.mark.real

# A model that copies is sure of each token, so that rounding cannot send two engines different ways.
PASSAGE = (
    "The old lighthouse stood on a narrow ledge above the harbour. Every evening its keeper climbed "
    "ninety stone steps, trimmed the wick, and wrote the weather in a green notebook. Fishermen came "
    "home by that light for forty years. Not one boat was lost on the rocks in all that time."
)
COPY = [
    {"role": "user", "content": "Repeat exactly: Bees visit many flowers. Then they fly home."},
    {"role": "assistant", "content": "Bees visit many flowers. Then they fly home."},
    {"role": "user", "content": f"Repeat exactly: {PASSAGE}"},
]


@pytest.fixture
def client(rig):
    with fabric.Client(rig.url, timeout=300) as client:
        yield client


def serve(rig, engines, kill):
    """Starts a worker for each engine. Returns a function that kills the one that has a job."""
    gates = [rig.own(Gate(engine.url, b"lighthouse", events=6)) for engine in engines]
    for number, gate in enumerate(gates):
        rig.worker(gate, "--name", number)

    def fault(job):
        kill(engines[int(job.status().worker)])
        for gate in gates:
            gate.open()

    return fault


def pair(rig, kind):
    return serve(rig, [rig.own(kind(rig.folder)) for _ in range(2)], kind.kill)


def read(client, fault, into, **body):
    """Reads to the end, with the fault after the fourth chunk."""
    with client.stream(COPY, **body) as chunks:
        for chunk in chunks:
            into.append(chunk)
            if len(into) == 4:
                fault(client.job(chunks.job_id))
        return chunks.result()


def assert_one_answer(client, fault, **body):
    chunks = []
    result = read(client, fault, chunks, **body)
    with client.stream(COPY, **body) as undisturbed:
        expected = undisturbed.result()

    assert result.attempts > 1  # Ollama may fail once more before it notices that its runner has gone
    assert "".join(chunk.text for chunk in chunks) == result.text == expected.text
    if chat_tuned():
        assert PASSAGE.startswith(result.text)
        assert len(result.text) > len(PASSAGE) / 2
    assert result.finish_reason == expected.finish_reason
    assert result.usage.output_tokens == expected.usage.output_tokens
    assert len({chunk.raw["id"] for chunk in chunks}) == 1


# With so small a top_p a sampled answer is predictable, yet only continuation can save it.
SAMPLED = {"temperature": 0.01, "top_p": 0.01}


@pytest.mark.parametrize("kind", [Ollama, LlamaServer])
def test_another_engine_continues_the_answer(rig, client, kind):
    assert_one_answer(client, pair(rig, kind), model=kind.model, max_tokens=100, **SAMPLED)


def test_ollama_continues_after_losing_its_runner_and_keeps_the_token_limit(rig, client):
    engine = rig.own(Ollama(rig.folder))
    assert_one_answer(
        client, serve(rig, [engine], Ollama.kill_runners), model=engine.model, max_tokens=55, **SAMPLED
    )


def test_a_greedy_answer_that_cannot_be_continued_is_replayed(rig, client):
    assert_one_answer(client, pair(rig, Ollama), model=Ollama.closed_model, max_tokens=100, temperature=0)


def test_a_sampled_answer_that_cannot_be_continued_is_interrupted(rig, client):
    kill, chunks = pair(rig, Ollama), []
    with pytest.raises(fabric.StreamInterrupted) as interruption:
        read(client, kill, chunks, model=Ollama.closed_model, max_tokens=100, **SAMPLED)
    text = interruption.value.text
    assert text == "".join(chunk.text for chunk in chunks)
    assert 0 < len(text) < len(PASSAGE)
    assert PASSAGE.startswith(text) or not chat_tuned()


@pytest.mark.parametrize("fixture", ["ollama", "llama_server"])
async def test_a_cut_after_a_space_or_a_line_break_neither_doubles_nor_drops_it(request, fixture):
    skip_unless_chat_tuned()
    server, example = request.getfixturevalue(fixture), "Bus 7 is late.\nBus 9 is full.\nWait at gate 2."
    messages = [
        {"role": "user", "content": f"Repeat exactly:\n{example}"},
        {"role": "assistant", "content": example},
        {"role": "user", "content": "Repeat exactly:\nRoom 12 is free.\nRoom 34 is taken.\nAsk at desk 5."},
    ]
    body = chat(model=server.model, messages=messages, max_tokens=22, **SAMPLED)
    with contextlib.closing(Engine(server.url)) as engine:
        await engine.describe()
        whole = (await attempt(engine, body)).data
        halves = [whole[:end] for end, event in sse.split(whole) if answer_in(event).text.isspace()]
        assert {answer_in(half).text[-1] for half in halves} == {" ", "\n"}
        for half in halves:
            rest = await attempt(engine, body, delivered=half)
            assert (rest.kind, answer_in(half + rest.data).text) == ("done", answer_in(whole).text)
