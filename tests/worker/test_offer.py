"""What a worker finds out about its engine, and what it sends there."""

import asyncio
import socket

import pytest

import fabric
from fabric.testing import read
from fabric.worker import Worker, WorkerSettings
from tests.support import free_port, until


def only(rig):
    [worker] = rig.fleet().workers
    return worker


@pytest.mark.parametrize(
    ("kind", "capacity", "assumed"),
    [
        ("vllm", 64, True),
        ("ollama", 1, True),
        ("openai", 8, True),
        ("llama.cpp", 5, False),
        ("sglang", 5, False),
    ],
)
def test_it_finds_the_kind_and_slots_and_says_what_it_assumed(rig, kind, capacity, assumed):
    process = rig.worker(f"{rig.engine(kind=kind, slots=5).url}/v1")
    assert (only(rig).provider, only(rig).capacity) == (kind, capacity)
    assert ("assumed" in process.log) == assumed


def test_it_notices_models_that_come_and_go(rig):
    engine = rig.engine()
    rig.worker(engine)
    engine.configure(models=["new"])
    until(lambda: only(rig).models == ("new",))
    with fabric.Client(rig.url) as client:
        assert client.generate("hi").model == "new"


def test_it_serves_only_the_models_named_and_under_their_aliases(rig):
    engine = rig.engine(models=["org/long-name", "other"], api_key="sesame")
    flags = ["--model", "short=org/long-name", "--model", "later", "--header", "Authorization: Bearer sesame"]
    process = rig.worker(engine, *flags)
    assert only(rig).models == ("short",)
    with fabric.Client(rig.url) as client:
        client.generate("a private prompt", model="short")
        with pytest.raises(fabric.UnknownModel, match="short"):
            client.generate("hi", model="other")
    assert engine.requests()[0].json["model"] == "org/long-name"
    until(lambda: "attempt ended" in process.log)
    assert "no model later" in process.log
    assert "sesame" not in process.log
    assert "private" not in process.log


def test_awkward_model_names_work(rig):
    names = ["llama3:latest", "org/model", "two words", "{braces}", "模型", 'quo"te']
    rig.worker(rig.engine(kind="ollama", models=names))
    with fabric.Client(rig.url) as client:
        assert [client.generate("hi", model=name).model for name in [*names, "llama3"]] == [*names, names[0]]


def test_a_job_queued_for_a_bare_name_is_run_by_latest(rig):
    with fabric.Client(rig.url) as client:
        with pytest.warns(UserWarning, match="llama3"):
            job = client.submit("hi", model="llama3")
        rig.worker(rig.engine(kind="ollama", models=["llama3:latest"]))
        assert job.result().attempts == 1


async def test_fifty_models_share_four_slots(rig):
    models = [f"adapter-{i}" for i in range(50)]
    engine = rig.engine(models=models)
    rig.worker(engine, "--capacity", 4)
    engine.inject("hold", times=4)
    async with fabric.AsyncClient(rig.url) as client:
        jobs = [await client.submit("hi", model=model, max_tokens=3) for model in models * 2]
        until(lambda: engine.stats().held == 4)
        engine.release()
        results = await asyncio.gather(*(job.result() for job in jobs))
    assert [read(result.text).tokens for result in results] == [3] * 100
    assert engine.stats().peak == 4
    assert len({request.json["model"] for request in engine.requests()[:54]}) == 50


@pytest.mark.parametrize(("continues", "shown"), [(True, "yes"), (False, "no")])
def test_it_probes_a_model_that_is_loaded_and_no_other(rig, continues, shown):
    rig.worker(rig.engine(kind="ollama", models=["a", "b"], loaded=["a"], continues=continues))
    until(lambda: only(rig).continuation["a"]["/v1/chat/completions"] == shown)
    assert only(rig).continuation["b"]["/v1/chat/completions"] == "unknown"


@pytest.mark.standalone
def test_started_before_redis_and_its_engine_it_says_so_once_and_joins(rig):
    port = free_port()
    rig.redis.kill()
    process = rig.worker(f"http://127.0.0.1:{port}", wait=False)
    process.until(lambda: "Redis" in process.log)
    rig.redis.start()
    process.until(lambda: "waiting for the engine" in process.log)
    rig.engine(port=port)
    until(lambda: rig.fleet().workers)
    assert process.log.count("waiting for it") == process.log.count("waiting for the engine") == 1


def test_it_can_be_stopped_while_it_waits(rig):
    process = rig.worker(f"http://127.0.0.1:{free_port()}", wait=False)
    process.until(lambda: "waiting for the engine" in process.log)
    process.terminate()
    assert process.wait() == 0


@pytest.mark.standalone
def test_it_warns_of_an_eviction_policy(rig):
    rig.redis.client.config_set("maxmemory-policy", "allkeys-lru")
    assert "allkeys-lru" in rig.worker(rig.engine()).log


def test_engines_on_one_port_of_different_hosts_give_their_workers_different_names():
    urls = ("http://gpu1:8000", "http://gpu2:8000/v1", "http://localhost:8000")
    names = [Worker(WorkerSettings(engine=url)).name for url in urls]
    assert names == ["gpu1:8000", "gpu2:8000", f"{socket.gethostname()}:8000"]
