"""Uses a release as its users would, and leaves work unfinished. record.py runs this in the release's venv.

    scenario.py REDIS_URL GATEWAY_PORT METRICS_PORT

It runs in a copy of inputs/, and writes there what the release told it: expected.json and surface.json.
"""

import contextlib
import json
import os
import re
import socket
import string
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import redis
import surface

import fabric
from fabric.testing import SimulatedEngine

FABRIC = (sys.executable, "-m", "fabric")
BATCH = ("batch", "batch.jsonl", "--output", "batch.out.jsonl", "--model", "m", "--max-tokens", "3")
LIMITS = (
    "--tenant acme --model m --max-priority 5 --requests-per-minute 600 --max-jobs 7 --max-timeout 900 "
    "--max-keep 7200 --default timeout=120"
)


def cli(*words):
    return subprocess.run([*FABRIC, *words], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@contextlib.contextmanager
def running(*words):
    """A command that ends as in a crash, with no chance to clean up."""
    with subprocess.Popen([*FABRIC, *words]) as process:
        try:
            yield
        finally:
            process.kill()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextlib.contextmanager
def fleet(gateway_port, metrics_port):
    def ready():
        with socket.socket() as probe:
            listening = probe.connect_ex(("127.0.0.1", int(gateway_port))) == 0
        return listening and [worker.state for worker in fabric.workers()] == ["ready", "ready"]

    with SimulatedEngine(name="a") as a, SimulatedEngine(name="b") as b:
        config = string.Template(Path("workers.toml").read_text())
        Path("live.toml").write_text(config.substitute(engine_a=a.url, engine_b=b.url))
        with (
            running("worker", "--config", "live.toml", "--metrics-port", metrics_port),
            running("gateway", "--port", gateway_port, "--pipeline", "chain=pipelines:chain"),
        ):
            until(ready)
            yield a, b


def interrupt_a_batch(engine):
    engine.inject("status", status=400, when="which fails")
    engine.inject("hold", when="which is interrupted")
    output = Path("batch.out.jsonl")
    with running(*BATCH, "--window", "1"):
        until(lambda: engine.stats().held and output.read_text().count("\n") == 4)


def finish_jobs(engine):
    engine.inject("status", status=400, when="failed")
    jobs = {
        "streamed": fabric.submit("streamed", model="m", max_tokens=4, idempotency_key="order-1"),
        "unary": fabric.job(fabric.generate("unary", model="m", max_tokens=4, keep=3600).job_id),
        "failed": fabric.submit("failed", model="m"),
        "cancelled": fabric.submit("cancelled", model="m", requires=["big"]),
    }
    jobs["cancelled"].cancel(reason="not needed")
    until(lambda: all(job.status().ended for job in jobs.values()))
    return jobs


def leave_jobs_unfinished(a, b):
    a.inject("hold", after=3, when="running")
    b.inject("crash", after=3, when="ahead")
    jobs = {
        "running": fabric.submit("running", model="m", max_tokens=8, preemptible=True, session="chat-1"),
        "ahead": fabric.submit("ahead", model="other", max_tokens=8),
    }
    until(lambda: "unhealthy" in [worker.state for worker in fabric.workers()])
    return jobs | {
        "queued": fabric.submit("queued", model="other", max_tokens=8, idempotency_key="order-2"),
        "urgent": fabric.submit(
            "urgent", model="other", max_tokens=8, priority=5, tenant="t", requires=["eu"]
        ),
    }


def read_three_tokens(job):
    with job.stream() as stream:
        chunks = []
        while sum(bool(chunk.text) for chunk in chunks) < 3:
            chunks.append(next(stream))
    return {"text": "".join(chunk.text for chunk in chunks), "cursor": chunks[-1].cursor}


def call_the_gateway(gateway, key):
    body = {"model": "m", "stream": True, "max_tokens": 3, "messages": [{"role": "user", "content": "Hi"}]}
    headers = {"X-Api-Key": key, "Idempotency-Key": "order-3", "Prefer": "respond-async"}
    accepted = json.loads(surface.fetch("POST", f"{gateway}/v1/chat/completions", body, headers)[2])
    events = surface.fetch("GET", accepted["stream_url"])[2].decode()
    event_id = re.findall(r"^id: (.+)$", events, re.MULTILINE)[1]
    rest = surface.fetch("GET", accepted["stream_url"], headers={"Last-Event-ID": event_id})[2].decode()
    path = accepted["stream_url"].removeprefix(gateway)
    return {"body": body, "id": accepted["id"], "stream_path": path, "event_id": event_id, "rest": rest}


def describe(result):
    fields = ("text", "finish_reason", "model", "provider", "worker", "attempts", "content_type")
    return {name: getattr(result, name) for name in fields} | {"content": result.content.decode()}


def main(url, *ports):
    os.environ["FABRIC_REDIS_URL"] = url
    gateway, metrics = (f"http://127.0.0.1:{port}" for port in ports)

    key = cli("keys", "create", "any")
    with fleet(*ports) as (a, _):
        http = surface.http(gateway, key, a, f"{metrics}/metrics")
        interrupt_a_batch(a)
    found = {"python": surface.python_names(), "commands": surface.commands(), "http": http}
    Path("surface.json").write_text(json.dumps(found))
    redis.Redis.from_url(url).flushall()  # keeps those jobs out of the recording

    secrets = {
        "good": cli("keys", "create", "good", *LIMITS.split()),
        "revoked": cli("keys", "create", "revoked"),
    }
    cli("keys", "revoke", "revoked")
    with fleet(*ports) as (a, b):
        cli("configure", "--policy", "round-robin", "--max-queued", "500", "--caller-grace", "12.5")
        cli("configure", "--shard", "1", "--warm-wait", "0", "--max-yields", "1", "--max-lanes", "50")
        detached = call_the_gateway(gateway, secrets["good"])
        jobs = finish_jobs(a) | leave_jobs_unfinished(a, b)
        expected = {
            "secrets": secrets,
            "keys": json.loads(cli("keys", "list", "--json")),
            "settings": json.loads(cli("configure", "--json")),
            "detached": detached,
            "read": {name: read_three_tokens(jobs[name]) for name in ("streamed", "running", "ahead")},
            "results": {name: describe(jobs[name].result()) for name in ("streamed", "unary")},
            "jobs": {name: msgspec.to_builtins(job.status()) for name, job in jobs.items()},
            "batch": BATCH,
        }
    Path("expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    main(*sys.argv[1:])
