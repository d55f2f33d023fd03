"""The official clients and curl, against `fabric up` and the real model."""

import json
import re
import subprocess

import anthropic
import openai
import pytest

from tests.gateway.web import events, text
from tests.support import free_port, until
from tests.support.needs import needs
from tests.support.rig import FABRIC, Rig

pytestmark = pytest.mark.real

MODEL = "smollm2-135m-instruct"
ASK = "What is the capital of France?"
CHAT = {"model": MODEL, "messages": [{"role": "user", "content": ASK}], "max_tokens": 12}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """The gateway's address, without /v1."""
    rig = Rig(tmp_path_factory.mktemp("up"))
    try:
        up = rig.process(*FABRIC, "up", "--redis", f"redis://127.0.0.1:{free_port()}", "--port", free_port())

        def address():
            assert up.running, up.log
            return re.search(r"^(http://\S+)/v1$", up.log, re.MULTILINE)

        url = until(address, timeout=800)[1]  # it may have to download
        with openai.OpenAI(base_url=f"{url}/v1", api_key="-") as client:
            up.until(lambda: client.models.list().data)
        yield url
        up.terminate()
        assert up.wait() == 0
    finally:
        rig.close(check_leaks=False)


@pytest.fixture
def client(base):
    with openai.OpenAI(base_url=f"{base}/v1", api_key="-", max_retries=0) as client:
        yield client


def test_models(client):
    [model] = client.models.list()
    assert model.id.startswith(MODEL)
    assert client.models.retrieve(MODEL) == model
    with pytest.raises(openai.NotFoundError, match=MODEL):
        client.chat.completions.create(**CHAT | {"model": "other"})


def test_chat(client):
    reply = client.chat.completions.create(**CHAT, temperature=0)
    assert "Paris" in reply.choices[0].message.content
    assert 0 < reply.usage.completion_tokens <= 12


@pytest.mark.parametrize("headers", [{}, {"X-Fabric-Detach": "true"}], ids=["attached", "detached"])
def test_streamed_chat(client, headers):
    options = {"temperature": 0, "stream_options": {"include_usage": True}, "extra_headers": headers}
    *chunks, last = client.chat.completions.create(**CHAT, stream=True, **options)
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert len(chunks) > 3 and chunks[-1].choices[0].finish_reason
    assert last.usage.completion_tokens > 3


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions(client):
    body = {"model": MODEL, "prompt": ASK, "max_tokens": 12, "temperature": 0}
    assert "Paris" in client.completions.create(**body).choices[0].text
    assert "Paris" in "".join(c.choices[0].text for c in client.completions.create(**body, stream=True))


def test_embeddings(client):
    first, second = client.embeddings.create(model=MODEL, input=["a cat", "the tax code"]).data
    assert len(first.embedding) == len(second.embedding) == 576
    assert first.embedding != second.embedding


def test_json_mode(client):
    schema = {"type": "object", "properties": {"yes": {"type": "boolean"}}, "required": ["yes"]}
    shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    reply = client.chat.completions.create(**CHAT | {"max_tokens": 60}, temperature=0, response_format=shape)
    assert isinstance(json.loads(reply.choices[0].message.content)["yes"], bool)

    # With no schema, so small a model may never close its object.
    reply = client.chat.completions.create(**CHAT, temperature=0, response_format={"type": "json_object"})
    assert re.match(r'\{\s*["}]', reply.choices[0].message.content)


def test_responses(client):
    body = {"model": MODEL, "input": ASK, "max_output_tokens": 16, "temperature": 0}
    assert "Paris" in client.responses.create(**body).output_text
    *earlier, last = client.responses.create(**body, stream=True)
    assert "Paris" in "".join(event.delta for event in earlier if event.type == "response.output_text.delta")
    assert last.type == "response.completed"


def test_anthropics_client(base):
    body = CHAT | {"extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=base, api_key="-", max_retries=0) as client:
        assert "Paris" in client.messages.create(**body).content[0].text
        with client.messages.stream(**body) as stream:
            assert "Paris" in "".join(stream.text_stream)
            assert stream.get_final_message().stop_reason
        with pytest.raises(anthropic.NotFoundError):
            client.messages.create(**body | {"model": "other"})


@needs("curl")
def test_curl(base):
    def curl(url, *flags):
        return subprocess.run(["curl", "-fsSN", url, *flags], capture_output=True, check=True).stdout

    def post(*flags, **more):
        return curl(f"{base}/v1/chat/completions", "-d", json.dumps(CHAT | {"temperature": 0} | more), *flags)

    assert "Paris" in json.loads(post())["choices"][0]["message"]["content"]
    streamed = events(post(stream=True))
    assert "Paris" in text(streamed) and streamed[-1].data == "[DONE]"
    accepted = json.loads(post("-H", "Prefer: respond-async", stream=True))
    assert "Paris" in text(events(curl(accepted["stream_url"])))
