"""A real model answers through the fabric as it does directly."""

import openai
import pytest

import fabric
from tests.support.model import QUESTION, is_answer

pytestmark = pytest.mark.real

MESSAGES = [{"role": "user", "content": QUESTION}]


@pytest.fixture(params=[("ollama", "ollama"), ("llama_server", "llama.cpp")], ids=lambda pair: pair[1])
def served(request, rig):
    """The engine, its kind, a client of the fabric, and a client of the engine itself."""
    fixture, provider = request.param
    engine = request.getfixturevalue(fixture)
    rig.worker(engine)
    with fabric.Client(rig.url) as client, openai.OpenAI(base_url=f"{engine.url}/v1", api_key="-") as direct:
        yield engine.model, provider, client, direct


def test_generate_and_stream(served):
    model, provider, client, direct = served
    body = {"model": model, "temperature": 0, "max_tokens": 7}
    expected = direct.chat.completions.create(messages=MESSAGES, **body)

    unary = client.generate(MESSAGES, **body)
    with client.stream(MESSAGES, **body) as chunks:
        texts = [chunk.text for chunk in chunks if chunk.text]
        streamed = chunks.result()

    assert is_answer(unary.text)
    assert len(texts) == expected.usage.completion_tokens
    assert "".join(texts) == expected.choices[0].message.content
    for result in (unary, streamed):
        assert result.text == expected.choices[0].message.content
        assert result.finish_reason == expected.choices[0].finish_reason
        assert result.usage.input_tokens == expected.usage.prompt_tokens
        assert result.usage.output_tokens == expected.usage.completion_tokens
        assert (result.provider, result.attempts) == (provider, 1)


def test_embed(served):
    model, _, client, direct = served
    texts = ["a red apple", "the stock market fell"]
    expected = direct.embeddings.create(model=model, input=texts).data
    vectors = client.embed(texts, model=model).vectors
    assert vectors == [pytest.approx(item.embedding, abs=0.01) for item in expected]
    assert vectors[0] != pytest.approx(vectors[1], abs=0.01)
