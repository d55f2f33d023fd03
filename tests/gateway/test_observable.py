"""Metrics and logs, on the gateway and on a worker."""

import json

import pytest

import fabric
from tests.gateway.web import ASYNC, ONCE, Web, chat, streamed
from tests.support import free_port, until


@pytest.fixture
def site(own_site):
    port = free_port()
    site = own_site(worker=["--capacity", 1, "--metrics-port", port, "--json-logs"], gateway=["--json-logs"])
    site.worker_web = Web(site.rig, port)
    return site


def test_both_count_jobs_tokens_and_times(site):
    web, engine = site.web, site.engine
    usage = {"stream_options": {"include_usage": True}}
    assert web.post(streamed(8, prompt="four", **usage)).status == 200
    engine.inject("status", status=503)
    assert web.post(chat("four", max_tokens=5)).status == 200
    engine.inject("status", status=500)
    assert web.post(chat(), ONCE).status == 500

    # A worker counts attempts, and a gateway whole jobs.
    for source, failed in (web, 1), (site.worker_web, 2):
        until(lambda s=source, n=failed: s.metric("fabric_jobs_total", model="m", outcome="failed") == n)
        assert source.metric("fabric_jobs_total", model="m", outcome="done") == 2
        assert source.metric("fabric_retries_total", model="m") == 1
        assert source.metric("fabric_tokens_total", model="m", kind="output") == 13
        assert source.metric("fabric_tokens_total", model="m", kind="input") == 2
        counts = {"time_to_first_token": 1, "inter_token": 1, "queue_wait": 3, "request_latency": 2 + failed}
        assert {name: source.metric(f"fabric_{name}_seconds_count", model="m") for name in counts} == counts
        first = source.metric("fabric_time_to_first_token_seconds_sum")
        assert 0 < first < source.metric("fabric_request_latency_seconds_sum")
    assert web.metric("fabric_http_errors_total", status="500") == 1

    engine.inject("hold")
    jobs = [web.post(chat(), ASYNC).job for _ in range(3)]
    site.held()
    gauges = [web.metric(f"fabric_{name}", model="m") for name in ("queued_jobs", "running_jobs", "capacity")]
    assert gauges == [2, 1, 1]
    assert site.worker_web.metric("fabric_worker_running_jobs") == 1
    assert web.metric("fabric_workers", state="ready") == 1
    assert all(sample.name.startswith("fabric_") for sample in web.samples())
    engine.release()
    until(lambda: web.state(jobs[-1]) == "done")


def test_callers_cannot_add_label_values(site):
    def series_after(word):
        headers = {"X-Fabric-Tenant": word, "X-Fabric-Session": word, "Idempotency-Key": word}
        assert site.web.post(streamed(user=word), headers).status == 200
        assert site.web.post(chat(model=word)).status == 404
        assert site.web.get(f"/v1/{word}").status == 404
        assert site.web.post(chat(), ASYNC | {"X-Fabric-Requires": word}).status == 202
        with fabric.Client(site.rig.url) as client, pytest.warns(UserWarning):
            client.submit("hi", model=word)
        until(lambda: site.worker_web.metric("fabric_jobs_total"))
        samples = site.web.samples() + site.worker_web.samples()
        return {(sample.name, *sorted(sample.labels.items())) for sample in samples}

    assert series_after("first") == series_after("second")
    assert site.web.metric("fabric_queued_jobs", model="(unknown)") == 2


def test_each_job_has_one_json_line_with_no_prompt_or_key(site):
    web, engine = site.web, site.engine
    secret = {"Authorization": "Bearer hunter2", "X-Fabric-Tenant": 'a "b" {c} %s'}
    jobs = {"job done": web.post(streamed(prompt="private"), secret).job}
    engine.reply(b'{"error": "cannot read: private"}', status=400)
    jobs["job failed"] = web.post(chat("private"), secret).job
    accepted = web.post(chat("private"), secret | ASYNC)
    jobs["job detached"] = accepted.job
    assert web.get(accepted.json["stream_url"]).status == 200
    assert web.post(b'{"private', secret).status == 400
    until(lambda: accepted.job in site.worker.log)

    for process in site.gateway, site.worker:
        lines = [json.loads(line) for line in process.log.splitlines()]
        assert [line["job"] for line in lines if "job" in line] == list(jobs.values())
        for word in "private", "hunter2", accepted.json["stream_url"].partition("=")[2]:
            assert word not in process.log
    lines = [json.loads(line) for line in site.gateway.log.splitlines() if "job-" in line]
    assert [(line["message"], line["tenant"]) for line in lines] == [(m, 'a "b" {c} %s') for m in jobs]
