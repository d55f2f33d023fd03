"""Real engines die in mid-answer, and the reader gets one answer or an honest error."""

import pytest

import fabric
from tests.support.engines import LlamaServer, Ollama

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
    with fabric.Client(rig.url) as client:
        yield client


def pair(rig, kind):
    """Starts two engines with a worker each. Returns a function that kills the one at work."""
    engines = {name: rig.own(kind(rig.folder)) for name in ("a", "b")}
    for name, engine in engines.items():
        rig.worker(engine, "--name", name)

    def kill():
        [busy] = [worker.name for worker in rig.fleet().workers if worker.running]
        engines[busy].kill()

    return kill


def read(stream, fault, into):
    """Reads to the end, with the fault after the fourth chunk."""
    with stream as chunks:
        for chunk in chunks:
            into.append(chunk)
            if len(into) == 4:
                fault()
        return chunks.result()


def assert_one_answer(client, fault, **body):
    chunks = []
    result = read(client.stream(COPY, **body), fault, chunks)
    with client.stream(COPY, **body) as undisturbed:
        expected = undisturbed.result()

    assert result.attempts == 2
    assert "".join(chunk.text for chunk in chunks) == result.text == expected.text
    assert PASSAGE.startswith(result.text)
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
    rig.worker(engine)
    assert_one_answer(client, engine.kill_runners, model=engine.model, max_tokens=55, **SAMPLED)


def test_a_greedy_answer_that_cannot_be_continued_is_replayed(rig, client):
    assert_one_answer(client, pair(rig, Ollama), model=Ollama.closed_model, max_tokens=100, temperature=0)


def test_a_sampled_answer_that_cannot_be_continued_is_interrupted(rig, client):
    kill, chunks = pair(rig, Ollama), []
    with pytest.raises(fabric.StreamInterrupted) as interruption:
        read(client.stream(COPY, model=Ollama.closed_model, max_tokens=100, **SAMPLED), kill, chunks)
    text = interruption.value.text
    assert text == "".join(chunk.text for chunk in chunks)
    assert PASSAGE.startswith(text)
    assert 0 < len(text) < len(PASSAGE)
