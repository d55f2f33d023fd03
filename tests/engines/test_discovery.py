"""An engine's kind, models, slots and health, from what it serves."""

import json

import pytest

from fabric.errors import EngineError
from fabric.testing import SimulatedEngine
from fabric.worker.engine.providers import ModelInfo, Provider
from fabric.worker.registration import Registration
from fabric.worker.settings import WorkerSettings
from tests import captures
from tests.engines.scripted import CLOSE, HANG, attempt, chat, document, reply


def recorded(capture):
    return reply(capture.body, content_type=capture.content_type, status=capture.status)


def serve_recordings(server, engine):
    pages = [c for c in captures.every("GET") if c.engine == engine and c.name != "health_loading"]
    server.pages = {page.route: recorded(page) for page in pages}


def models(owner):
    return document({"object": "list", "data": [{"id": "m", "owned_by": owner}]})


def summary(found):
    return found.provider.name, tuple(found.models), found.slots, found.provider.assumed_slots


async def test_llama_server_as_recorded(server, connect):
    serve_recordings(server, "llama-server")
    engine = await connect()
    assert summary(found := await engine.describe()) == ("llama.cpp", ("smol",), 2, 8)
    assert found.model("any name") == ModelInfo("smol-q8.gguf", 1024, loaded=True)
    assert await engine.check()

    server.pages = dict.fromkeys(server.pages, recorded(captures.load("llama-server/health_loading")))
    assert not await engine.check()
    with pytest.raises(EngineError, match="not ready"):
        await (await connect()).describe()


async def test_ollama_as_recorded(server, connect):
    serve_recordings(server, "ollama")
    engine, names = await connect(), ("minilm:latest", "smol:latest", "smol-open:latest")
    assert summary(found := await engine.describe()) == ("ollama", names, None, 1)
    assert [name for name in names if found.model(name).loaded] == ["smol:latest"]
    assert await engine.check()

    server.pages["/v1/models"] = document({"object": "list", "data": None})
    assert (await engine.describe()).models == {}


@pytest.mark.parametrize(
    ("kind", "slots", "assumed"),
    [
        ("vllm", None, 64),
        ("sglang", 5, 8),
        ("llama.cpp", 5, 8),
        ("ollama", None, 1),
        ("fastdeploy", None, 8),
        ("openai", None, 8),
    ],
)
async def test_each_simulated_kind(connect, kind, slots, assumed):
    with SimulatedEngine(kind=kind, slots=5, models=["a", "b"]) as simulated:
        engine = await connect(url=simulated.url)
        found = await engine.describe()
        assert summary(found) == (
            kind,
            ("a", "b"),
            slots,
            assumed,
        )
        assert await engine.check()
        simulated.configure(healthy=False)
        assert not await engine.check()
    assert not await engine.check()


RANKS = {"internal_states": [{"effective_max_running_requests_per_dp": 6}] * 2}


@pytest.mark.parametrize(
    ("owner", "pages", "provider", "slots"),
    [
        ("sglang", {"/server_info": RANKS, "/api/version": {"version": "1"}}, "sglang", 12),
        ("sglang", {"/get_server_info": {"max_running_requests": 7}}, "sglang", 7),
        (
            "vllm",
            {"/server_info?config_format=json": {"vllm_config": {"scheduler_config": {"max_num_seqs": 9}}}},
            "vllm",
            9,
        ),
        (
            "org/m",
            {"/info": {"router": "text-generation-router", "max_concurrent_requests": 128}},
            "tgi",
            128,
        ),
        ("llamacpp", {"/props": {"total_slots": "many"}}, "llama.cpp", None),
        ("llamacpp", {"/props": []}, "llama.cpp", None),
        (None, {"/info": {}}, "openai", None),
    ],
)
async def test_kinds_and_slots_from_other_pages(server, connect, owner, pages, provider, slots):
    server.pages = {"/v1/models": models(owner)} | {path: document(page) for path, page in pages.items()}
    found = await (await connect()).describe()
    assert (found.provider.name, found.slots) == (provider, slots)


async def test_llama_swap_is_not_ollama_and_tells_what_it_has_loaded(server, connect):
    listed = [{"id": name, "owned_by": "llama-swap"} for name in "ab"]
    server.pages = {
        "/v1/models": document({"data": listed}),
        "/api/version": document({"version": "217", "build_date": "2026-05-01"}),
        "/running": document({"running": [{"model": "b", "state": "ready"}]}),
    }
    found = await (await connect()).describe()
    assert summary(found) == ("llama-swap", ("a", "b"), None, 8)
    assert [name for name in found.models if found.model(name).loaded] == ["b"]


async def test_a_router_is_probed_only_for_the_model_that_it_has_loaded(server, connect):
    states = {"on-disk": "unloaded", "coming": "loading", "in-memory": "loaded"}
    listed = [{"id": name, "owned_by": "llamacpp", "status": {"value": s}} for name, s in states.items()]
    server.pages = {"/v1/models": document({"data": listed}), "/props": document({"role": "router"})}
    server.answers_probes = False
    registration = Registration("w", await connect(), WorkerSettings(engine=server.url), lambda: None)
    await registration.discover()
    assert {request.json["model"] for request in server.requests} == {"in-memory"}
    assert registration.profile().loaded == ("in-memory",)


async def test_odd_entries_in_the_model_list_are_skipped(server, connect):
    server.pages["/v1/models"] = document({"data": [7, {"id": 7}, {"id": ""}, {"id": "m"}, {"id": "m"}]})
    assert list((await (await connect()).describe()).models) == ["m"]


async def test_slots_that_cannot_be_asked_for_are_unknown(server, connect):
    server.pages = {"/v1/models": models("sglang"), "/server_info": [CLOSE]}
    assert summary(await (await connect()).describe()) == ("sglang", ("m",), None, 8)


async def test_a_service_with_no_models_is_well_while_it_answers(server, connect):
    engine = await connect()
    assert (await engine.describe()).provider.name == "http"
    assert await engine.check()
    server.pages["/health"] = document({}, 503)
    assert not await engine.check()


@pytest.mark.parametrize(("owner", "well"), [("vllm", True), ("FastDeploy", False)])
async def test_a_missing_health_page_means_a_proxy_except_to_fastdeploy(connect, owner, well):
    assert await (await connect(owner)).check() == well


async def test_a_health_path_of_ones_own_must_answer_200(server, connect):
    engine = await connect("vllm", health_path="/ping")
    assert not await engine.check()
    server.pages["/ping"] = document({})
    assert await engine.check()


async def test_another_engine_at_the_same_address_is_noticed(server, engine):
    server.pages["/v1/models"] = document({}, 503)
    assert not await engine.check()
    with pytest.raises(EngineError):
        await engine.describe()
    serve_recordings(server, "llama-server")
    assert (await engine.describe()).provider.name == "llama.cpp"


@pytest.mark.parametrize(
    ("page", "message"),
    [
        (document({}, 401), "--header 'Authorization"),
        (document({}, 503), "not ready"),
        ([b"-ERR unknown command\r\n"], "no whole HTTP reply"),
        (reply(b"{", CLOSE), "no whole HTTP reply"),
    ],
)
async def test_what_is_wrong_is_said_without_the_password(server, connect, page, message):
    server.pages["/v1/models"] = page
    with pytest.raises(EngineError, match=message) as error:
        await (await connect(url=server.url.replace("//", "//me:secret@"))).describe()
    assert server.url in str(error.value)
    assert "secret" not in str(error.value)


async def test_llama_server_lists_its_models_to_a_wrong_key_but_is_not_taken_for_ready(server, connect):
    refusal = {"error": {"message": "Invalid API Key", "type": "authentication_error", "code": 401}}
    server.pages = {"/v1/models": models("llamacpp"), "/props": document(refusal, 401)}
    engine = await connect()
    with pytest.raises(EngineError, match="Give its key"):
        await engine.describe()
    server.pages["/props"] = document({}, 401)  # a proxy that lets only /v1 through
    assert (await engine.describe()).provider.name == "llama.cpp"


async def test_a_check_that_gets_no_answer_fails(server, engine, monkeypatch):
    monkeypatch.setattr(Provider, "health_timeout", 0.05)
    server.pages["/health"] = [HANG]
    assert not await engine.check()


async def test_an_api_under_another_path_than_v1_is_served(server, connect):
    server.pages["/v3/models"] = models("OVMS")
    engine = await connect(url=f"{server.url}/v3")
    assert summary(await engine.describe())[:2] == ("openai", ("m",))
    assert await engine.check()
    await attempt(engine)
    assert server.requests[0].route == "/v3/chat/completions"


async def test_an_sglang_adapter_is_asked_for_by_the_name_that_chooses_it(server, connect):
    listed = [
        {"id": "base", "owned_by": "sglang"},
        {"id": "m", "owned_by": "sglang", "parent": "base", "root": "/lora"},
    ]
    server.pages["/v1/models"] = document({"data": listed})
    engine = await connect()
    await engine.describe()
    server.replies.append(document({"model": "base:m", "choices": [{"finish_reason": "stop"}]}))
    output = await attempt(engine, chat(stream=False))
    assert (server.requests[0].json["model"], json.loads(output.data)["model"]) == ("base:m", "m")


async def test_ollama_is_given_the_token_limit_under_the_name_that_it_obeys(server, connect):
    await attempt(await connect("ollama"), chat(max_completion_tokens=7))
    assert server.requests[0].json["max_tokens"] == 7
