"""The official clients and curl, against `fabric up` and the real model."""

import csv
import json
import re
import subprocess

import anthropic
import openai
import pytest

from fabric.local.models import served_name
from tests.gateway.web import events, text
from tests.support import free_port
from tests.support.model import QUESTION, chat_tuned, is_answer, model, model_env
from tests.support.needs import needs
from tests.support.rig import FABRIC, Rig

pytestmark = pytest.mark.real


@pytest.fixture
def name():
    return served_name(model())


@pytest.fixture
def chat(name):
    return {"model": name, "messages": [{"role": "user", "content": QUESTION}], "max_tokens": 12}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """The gateway's address, without /v1."""
    rig = Rig(tmp_path_factory.mktemp("up"))
    try:
        flags = ["--redis", f"redis://127.0.0.1:{free_port()}", "--port", free_port()]
        up = rig.process(*FABRIC, "up", *flags, env=model_env())
        url = up.until(lambda: re.search(r"^(http://\S+)/v1$", up.log, re.MULTILINE))[1]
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


def test_models(client, name, chat):
    [listed] = client.models.list()
    assert listed.id.startswith(name)
    assert client.models.retrieve(name) == listed
    with pytest.raises(openai.NotFoundError, match=name):
        client.chat.completions.create(**chat | {"model": "other"})


def test_chat(client, chat):
    reply = client.chat.completions.create(**chat, temperature=0)
    assert is_answer(reply.choices[0].message.content)
    assert 0 < reply.usage.completion_tokens <= 12


@pytest.mark.parametrize("headers", [{}, {"X-Fabric-Detach": "true"}], ids=["attached", "detached"])
def test_streamed_chat(client, chat, headers):
    options = {"temperature": 0, "stream_options": {"include_usage": True}, "extra_headers": headers}
    *chunks, last = client.chat.completions.create(**chat, stream=True, **options)
    assert is_answer("".join(chunk.choices[0].delta.content or "" for chunk in chunks))
    assert len(chunks) > 3 and chunks[-1].choices[0].finish_reason
    assert last.usage.completion_tokens > 3


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions(client, name):
    body = {"model": name, "prompt": QUESTION, "max_tokens": 12, "temperature": 0}
    assert is_answer(client.completions.create(**body).choices[0].text)
    assert is_answer("".join(c.choices[0].text for c in client.completions.create(**body, stream=True)))


def test_embeddings(client, name):
    first, second = client.embeddings.create(model=name, input=["a cat", "the tax code"]).data
    assert len(first.embedding) == len(second.embedding) == (576 if chat_tuned() else 768)
    assert first.embedding != second.embedding


def test_json_mode(client, chat):
    schema = {"type": "object", "properties": {"yes": {"type": "boolean"}}, "required": ["yes"]}
    shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    reply = client.chat.completions.create(**chat | {"max_tokens": 60}, temperature=0, response_format=shape)
    assert isinstance(json.loads(reply.choices[0].message.content)["yes"], bool)

    # With no schema, so small a model may never close its object.
    reply = client.chat.completions.create(**chat, temperature=0, response_format={"type": "json_object"})
    assert re.match(r'\{\s*["}]', reply.choices[0].message.content)


def test_responses(client, name):
    body = {"model": name, "input": QUESTION, "max_output_tokens": 16, "temperature": 0}
    assert is_answer(client.responses.create(**body).output_text)
    *earlier, last = client.responses.create(**body, stream=True)
    deltas = [event.delta for event in earlier if event.type == "response.output_text.delta"]
    assert is_answer("".join(deltas))
    assert last.type == "response.completed"


def test_anthropic_client(base, chat):
    body = chat | {"extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=base, api_key="-", max_retries=0) as client:
        assert is_answer(client.messages.create(**body).content[0].text)
        with client.messages.stream(**body) as stream:
            assert is_answer("".join(stream.text_stream))
            assert stream.get_final_message().stop_reason
        with pytest.raises(anthropic.NotFoundError):
            client.messages.create(**body | {"model": "other"})


@needs("curl")
def test_curl(base, chat):
    def curl(url, *flags):
        return subprocess.run(["curl", "-fsSN", url, *flags], capture_output=True, check=True).stdout

    def post(*flags, **more):
        return curl(f"{base}/v1/chat/completions", "-d", json.dumps(chat | {"temperature": 0} | more), *flags)

    assert is_answer(json.loads(post())["choices"][0]["message"]["content"])
    streamed = events(post(stream=True))
    assert is_answer(text(streamed)) and streamed[-1].data == "[DONE]"
    accepted = json.loads(post("-H", "Prefer: respond-async", stream=True))
    assert is_answer(text(events(curl(accepted["stream_url"]))))


def test_a_spreadsheet_gets_its_answers_through_the_gateway(base, rig):
    (rig.folder / "in.csv").write_text(f'\ufeffn;Question\r\n007;"{QUESTION}"\r\n;\r\n', newline="")
    flags = "--prompt", "{question}", "--extra-body", '{"temperature": 0}', "--max-tokens", 12
    done = rig.cli("batch", "in.csv", "--output", "out.csv", *flags, "--url", base)
    assert done.returncode == 0, done.stderr
    with (rig.folder / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file, delimiter=";")
    assert (row["n"], row["error"], is_answer(row["answer"])) == ("007", "", True)
