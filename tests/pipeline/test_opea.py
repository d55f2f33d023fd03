"""Stand-ins that speak OPEA's wire shapes, chained on the fabric and by their URLs."""

import json

import pytest

from fabric import Pipeline
from fabric.pipeline import Service, Url
from tests.services.server import HttpService, Reply

DOCUMENTS = {"Cats purr.": [1.0, 0.0], "Dogs dig.": [0.1, 0.9], "Dogs bark. They weigh 3.14 kg.": [0.2, 0.8]}
REFUSAL = "Violated policies: harmful, please check your input."


def guardrails(request):
    text = request.json["text"]
    bad = "bomb" in text
    return {"id": "1", "text": REFUSAL if bad else text, "downstream_black_list": [".*"] if bad else []}


def embeddings(request):
    vector = [0.0, 1.0] if "dog" in request.json["input"] else [1.0, 0.0]
    return {
        "object": "list",
        "model": "e",
        "data": [{"index": 0, "object": "embedding", "embedding": vector}],
    }


def retrieval(request):
    body = request.json
    nearest = sorted(DOCUMENTS, key=lambda text: abs(DOCUMENTS[text][1] - body["embedding"][1]))
    return {"retrieved_docs": [{"text": text} for text in nearest[:2]], "initial_query": body["text"]}


def reranking(request):
    body = request.json
    best = max((document["text"] for document in body["retrieved_docs"]), key=len)
    return {"query": body["initial_query"], "documents": [best], "max_tokens": 1024, "stream": True}


def llm(request):
    """Given `query` and `documents`, OPEA's LLM service streams in the shape of completions."""
    choices = [{"index": 0, "text": letter} for letter in request.json["documents"][0]]
    choices.append({"index": 0, "text": "", "finish_reason": "stop"})
    events = [f"data: {json.dumps({'choices': [choice]})}\n\n".encode() for choice in choices]
    return Reply([*events, b"data: [DONE]\n\n"], "text/event-stream")


def speech(request):
    return Reply([b"RIFF\xff" + request.json["input"].encode()])


ROUTES = {
    "/v1/guardrails": guardrails,
    "/v1/embeddings": embeddings,
    "/v1/retrieval": retrieval,
    "/v1/reranking": reranking,
    "/v1/chat/completions": llm,
    "/v1/audio/speech": speech,
}


@pytest.fixture(scope="module")
def opea(shared):
    service = shared.own(HttpService({"/v1/health_check": lambda _: {}, **ROUTES}))
    routes = [flag for route in ROUTES for flag in ("--route", route)]
    shared.worker(service, "--model", "opea", "--health-path", "/v1/health_check", *routes)
    return service


@pytest.fixture(params=["on the fabric", "by URL"])
def pipeline(request, opea):
    def call(route):
        return Url(opea.url + route) if request.param == "by URL" else Service(route, model="opea")

    opea.received.clear()
    return (
        Pipeline()
        .add("guard", call("/v1/guardrails"))
        .add(
            "embed",
            call("/v1/embeddings"),
            before=lambda doc: {"input": doc["text"]},
            after=lambda reply: {"embedding": reply["data"][0]["embedding"]},
        )
        .add("retrieve", call("/v1/retrieval"))
        .add("rerank", call("/v1/reranking"))
        .add("llm", call("/v1/chat/completions"))
        .add("tts", call("/v1/audio/speech"), before=lambda sentence: {"input": sentence["text"]})
        .flow_to("guard", "embed")
        .flow_to("guard", "retrieve")
        .flow_to("embed", "retrieve")
        .flow_to("retrieve", "rerank")
        .flow_to("rerank", "llm")
        .flow_to("llm", "tts", by_sentence=True)
    )


def test_a_question_goes_through_all_six_services(pipeline, client, opea):
    outputs = pipeline.run({"text": "What of dogs?"}, client=client)
    assert outputs["llm"] == {"text": "Dogs bark. They weigh 3.14 kg.", "finish_reason": "stop"}
    assert outputs.final == {"tts": {"content": [b"RIFF\xffDogs bark.", b"RIFF\xffThey weigh 3.14 kg."]}}
    # The fields decide which request an OPEA service takes a body for, so there must be no strays.
    assert opea.posts("/v1/retrieval")[0].json == {
        "id": "1",
        "text": "What of dogs?",
        "embedding": [0.0, 1.0],
    }
    assert opea.posts("/v1/reranking")[0].json.keys() == {"initial_query", "retrieved_docs"}


def test_the_guardrail_stops_the_rest_and_a_streaming_caller_hears_why(pipeline, client, opea):
    assert [part.text for part in pipeline.stream({"text": "a bomb"}, client=client)] == [REFUSAL]
    assert [request.path for request in opea.received if request.method == "POST"] == ["/v1/guardrails"]
