"""When a worker leaves service and returns, and what it counts."""

import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

import fabric
from fabric.testing import read
from tests.support import free_port, until

QUICK = ("--health-interval", 0.05)


def state(rig):
    return rig.fleet().workers[0].state


@pytest.fixture
def client(rig):
    with fabric.Client(rig.url) as client:
        yield client


def test_failed_checks_take_it_out_and_good_ones_bring_it_back(rig, client):
    engine = rig.engine()
    rig.worker(engine, *QUICK)
    engine.configure(healthy=False)
    until(lambda: state(rig) == "unhealthy")
    assert not client.available("m")
    job = client.submit("hi", model="m")
    assert "ready worker" in job.status().waiting_for
    engine.configure(healthy=True)
    assert job.result().attempts == 1


def test_flowing_tokens_count_as_health(rig, client):
    engine = rig.engine(pace=0.01)
    process = rig.worker(engine, "--health-interval", 0.3)
    with client.stream("hi", max_tokens=250) as chunks:
        next(iter(chunks))
        engine.configure(healthy=False)
        for _ in zip(range(200), chunks, strict=False):
            pass
        assert "out of service" not in process.log
    until(lambda: state(rig) == "unhealthy")


def test_checks_can_be_turned_off(rig, client):
    engine = rig.engine()
    rig.worker(engine, "--health-interval", 0)
    engine.configure(healthy=False)
    engine.inject("status", times=10)
    for _ in range(10):
        with pytest.raises(fabric.EngineError):
            client.generate("hi", max_attempts=1)
    assert client.generate("hi").attempts == 1


def test_failed_jobs_do_not_take_out_the_only_engine(rig, client):
    engine = rig.engine()
    rig.worker(engine)
    for status, count in ((400, 15), (500, 10)):
        engine.inject("status", status=status, times=count)
        for _ in range(count):
            with pytest.raises(fabric.EngineError) as caught:
                client.generate("hi", max_attempts=1 if status == 500 else 3)
            assert caught.value.status == status
    [worker] = client.workers()
    assert (worker.state, worker.requests, worker.succeeded, worker.failed) == ("ready", 25, 0, 10)


def test_an_engine_that_is_down_costs_a_job_no_attempt(rig, client):
    engine = rig.engine()
    rig.worker(engine, "--unhealthy-after", 100_000, *QUICK)
    engine.kill()
    with pytest.raises(fabric.JobTimeout, match="ready worker"):
        client.generate("hi", queue_timeout=2)
    job = client.submit("hi", max_attempts=1)
    engine.start()
    assert job.result().attempts == 1


@pytest.mark.parametrize(("flag", "after"), [("--first-token-timeout", 0), ("--token-timeout", 3)])
def test_a_stall_is_a_failed_attempt(rig, client, flag, after):
    engine = rig.engine()
    rig.worker(engine, flag, 1)
    engine.inject("hold", after=after)
    result = client.submit("hi", max_tokens=8).result()
    assert (read(result.text).tokens, result.attempts) == (8, 2)


def test_output_past_the_limit_fails_the_job_and_not_the_worker(rig, client):
    rig.worker(rig.engine(), "--max-output", 5000)
    with pytest.raises(fabric.EngineError, match="limit"):
        client.submit("hi", max_tokens=500).result()
    assert client.generate("hi").attempts == 1


def test_metrics_and_counts(rig, client):
    port, engine = free_port(), rig.engine()
    rig.worker(engine, "--metrics-port", port, "--capacity", 3)
    engine.inject("cut", after=2)
    client.submit("hi", max_tokens=10).result()
    [worker] = client.workers()
    assert (worker.requests, worker.succeeded, worker.failed) == (2, 1, 1)
    assert worker.mean_seconds > 0
    until(lambda: client.workers()[0].tokens == 10)

    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        samples = [
            s for family in text_string_to_metric_families(reply.read().decode()) for s in family.samples
        ]
    values = {(s.name, s.labels.get("outcome") or s.labels.get("kind")): s.value for s in samples}
    assert values["fabric_jobs_total", "done"] == values["fabric_retries_total", None] == 1
    assert values["fabric_tokens_total", "output"] == 10
    assert values["fabric_time_to_first_token_seconds_count", None] == 2
    assert values["fabric_worker_capacity", None] == 3
