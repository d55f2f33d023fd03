"""A release's own processes beside today's, on one Redis under the release's ACL.

The recording holds the release's package, so this needs no git history. It runs on today's dependencies.
"""

import json
import shutil
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import fabric
from fabric.testing import read
from tests.support import until
from tests.upgrade.surface import fetch

pytestmark = [pytest.mark.slow, pytest.mark.standalone]

TOKENS = 30


@pytest.fixture
def old(release, tmp_path):
    """The environment in which `python -m fabric` is the release."""
    with tarfile.open(release.folder / "package.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")
    env = {"PYTHONPATH": str(tmp_path)}
    where = subprocess.check_output([sys.executable, "-Pc", "import fabric; print(fabric.__file__)"], env=env)
    assert where.decode().startswith(str(tmp_path))
    return env


def ask(gateway, prompt, *, streamed=True):
    """Returns which engines wrote the answer. Fails unless it is whole."""
    messages = [{"role": "user", "content": prompt}]
    body = {"model": "m", "messages": messages, "max_tokens": TOKENS, "stream": streamed}
    status, _, reply = fetch("POST", f"{gateway.url}/v1/chat/completions", body)
    assert status == 200, reply
    if streamed:
        *events, done = (line[6:] for line in reply.splitlines() if line.startswith(b"data: "))
        assert done == b"[DONE]"
        text = "".join(json.loads(event)["choices"][0]["delta"].get("content") or "" for event in events)
    else:
        text = json.loads(reply)["choices"][0]["message"]["content"]
    answer = read(text)
    assert answer.tokens == TOKENS and answer.answers(prompt)
    return answer.engines


def test_no_request_fails_while_workers_roll_forward_and_back(rig, site, old):
    rig.fleet()  # today's scripts come first to this shard, and so start it in the compact format
    gateways = [rig.gateway(env=old | site.env("gateway")), site.gateway()]
    stopped = threading.Event()

    def load(gateway, streamed):
        count = 0
        while not stopped.is_set():
            ask(gateway, f"load {count}", streamed=streamed)
            count += 1
        return count

    def start(name, env):
        engine = rig.engine(name=name)
        worker = rig.worker(engine, "--name", name, env=env | site.env("worker"))
        until(
            lambda: any(w.name == name and "unknown" not in str(w.continuation) for w in rig.fleet().workers)
        )
        return engine, worker

    # Each version takes over from the other, once after a drain and once after a crash.
    steps = [
        ("new1", {}, "terminate"),
        ("old2", old, "terminate"),
        ("new2", {}, "kill"),
        ("old3", old, "kill"),
    ]
    engine, worker = start("old1", old)
    until(lambda: rig.fleet().shards[0].settings.min_version == 1)
    with ThreadPoolExecutor(16) as pool:
        loads = [pool.submit(load, gateway, streamed) for gateway in gateways for streamed in (True, False)]
        try:
            for name, env, stop in steps:
                engine.inject("hold", after=10, times=2, when="handover")
                halfway = [pool.submit(ask, gateway, "handover") for gateway in gateways]
                until(lambda engine=engine: engine.stats().held == 2)
                leaving, (engine, worker) = worker, start(name, env)
                getattr(leaving, stop)()
                assert [answer.result() for answer in halfway] == [(leaving.name, name)] * 2
                assert leaving.wait() == 0 or stop == "kill"
        finally:
            stopped.set()
        assert all(answered.result() > 0 for answered in loads)


def test_after_a_rollback_the_release_opens_what_todays_code_stored(rig, site, release, old):
    def released(*words):
        done = rig.cli(*words, env=old | site.env("gateway"))
        assert done.returncode == 0, done.stderr
        return done.stdout

    engine, _ = site.workers()
    shutil.copy(release.folder / "batch.jsonl", rig.folder)
    site.cli(*release.expected["batch"])
    site.cli("keys", "create", "new", "--max-jobs", 7, user="gateway")
    site.cli("configure", "--policy", "least-loaded")
    with fabric.Client(site.url("client")) as client:
        done = client.submit("done", model="m")
        done.result()
        queued = client.submit("queued", model="m", requires=["big"])

    assert [key["max_jobs"] for key in json.loads(released("keys", "list", "--json"))] == [7]
    assert [shard["policy"] for shard in json.loads(released("configure", "--json"))] == ["least-loaded"] * 2
    states = {job["id"]: job["state"] for job in json.loads(released("jobs", "list", "--json"))}
    assert states == {done.id: "done", queued.id: "queued"}
    assert sorted(worker["name"] for worker in json.loads(released("status", "--json"))["workers"]) == [
        "a",
        "b",
    ]
    released(*release.expected["batch"])
    assert len(engine.requests()) == 6 + 1  # the batch's lines and the job, with none run again


def test_the_release_gives_an_error_for_a_compact_job_and_never_misreads_it(rig, site, old):
    rig.worker(rig.engine(pace=0.002), env=site.env("worker"))
    with fabric.Client(site.url("client")) as client:
        job = client.submit("compact", model="m", max_tokens=TOKENS, stream=True)
        assert read(job.result().text).tokens == TOKENS
    assert rig.redis.client.keys(f"*zout:{job.id}")

    gateway = rig.gateway(env=old | site.env("gateway"))
    status, _, reply = fetch("GET", f"{gateway.url}/v1/jobs/{job.id}/stream")
    assert status >= 500 and b"Upgrade inference-fabric" in reply


def test_a_batch_that_the_release_left_with_jobs_in_flight_goes_on_and_can_then_be_edited(rig, site, old):
    engine = rig.engine(pace=0)
    rig.worker(engine, "--capacity", 4, env=site.env("worker"))
    source, output = rig.folder / "in.jsonl", rig.folder / "out.jsonl"
    lines = [{"prompt": f"{'slow' if 4 <= n < 8 else 'quick'} {n};"} for n in range(12)]
    # The release sent this line without --max-tokens, and so named the input differently.
    lines.append({"custom_id": "r", "url": "/v1/responses", "body": {"input": "last"}})
    source.write_text("".join(json.dumps(line) + "\n" for line in lines))
    run = "batch", source, "--output", output, "--model", "m", "--max-tokens", 3, "--window", 4
    engine.inject("hold", when="slow", times=4)
    command = rig.spawn(*run, env=old | site.env("client"))
    command.until(lambda: engine.stats().held == 4)
    command.kill()
    assert (output.read_text().count("\n"), "request_digest" in output.read_text()) == (4, False)
    engine.release()

    site.cli(*run)
    assert (output.read_text().count("\n"), engine.stats().requests) == (13, 13)
    source.write_text('{"prompt": "new"}\n' + source.read_text())
    site.cli(*run)
    assert (output.read_text().count("\n"), engine.stats().requests) == (14, 14)
