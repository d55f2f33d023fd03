"""Engines that are late, slow, crowded or split in two, as a client of the gateway sees them."""

import pytest

from fabric.testing import read
from fabric.worker.engine import pages
from tests.gateway.web import ONCE, Web, streamed, text
from tests.support import free_port, until


@pytest.fixture
def web(rig):
    return Web(rig, rig.gateway().port)


def tokens(call):
    assert call.status == 200, call.body
    return read(text(call.events)).tokens


def test_a_worker_that_starts_before_its_engine_joins_when_that_does(rig, web):
    engine = rig.engine()
    engine.kill()
    worker = rig.worker(engine, wait=False)
    worker.until(lambda: "waiting" in worker.log)
    assert web.post(streamed()).problem == (404, "unknown_model")
    engine.start()
    worker.until(lambda: web.get("/v1/models/m").status == 200)
    assert tokens(web.post(streamed())) == 8
    assert worker.log.count("waiting") == 1


def test_an_idle_connection_that_the_engine_closes_fails_no_attempt(rig, web):
    way = rig.proxy(rig.engine().settings.port)
    rig.worker(f"http://127.0.0.1:{way.port}", "--health-interval", 0)
    for _ in range(3):
        assert tokens(web.post(streamed(), ONCE)) == 8
        way.cut()
    assert rig.fleet().workers[0].failed == 0


def test_an_engine_whose_health_check_hangs_stays_in_service_while_it_writes(rig, web):
    engine = rig.engine(pace=0.01)
    worker = rig.worker(engine, "--health-interval", 0.2, "--unhealthy-after", 1)
    call = web.start(streamed(100_000))
    call.take(2)
    engine.configure(health_delay=3600)
    for _ in range(round((pages.TIMEOUT + 1) / engine.settings.pace)):
        call.take(1)
    assert "out of service" not in worker.log
    assert tokens(web.post(streamed())) == 8


def test_fifty_models_share_four_slots(rig, web):
    models = [f"adapter-{n}" for n in range(50)]
    engine = rig.engine(models=models)
    rig.worker(engine, "--capacity", 4)
    engine.inject("hold", times=4)
    calls = [web.start(streamed(model=model)) for model in models]
    until(lambda: engine.stats().held == 4)
    engine.release()
    assert [tokens(call) for call in calls] == [8] * 50
    assert [call.events[0].json["model"] for call in calls] == models
    assert engine.stats().peak == 4


def test_a_failed_prefill_or_decode_leg_frees_both_slots_and_is_tried_again(rig, web):
    legs = {role: rig.engine(role=role, link_port=free_port()) for role in ("prefill", "decode")}
    for role, engine in legs.items():
        rig.worker(engine, "--role", role, "--capacity", 1)
    for engine in legs.values():
        engine.inject("status", status=503)
        call = web.post(streamed(), {"X-Fabric-Keep": "60"})
        assert (tokens(call), web.get(f"/v1/jobs/{call.job}").json["attempts"]) == (8, 2)
    until(lambda: not any(worker.running for worker in rig.fleet().workers))
