"""How a gateway stops, and how it runs as several processes."""

import signal

import psutil
import pytest

from fabric.local.server import listening
from fabric.testing import read
from tests.gateway.web import DETACH, DONE, Web, chat, streamed, text
from tests.support import until
from tests.support.family import Family

either = pytest.mark.parametrize("processes", [1, 2])


@pytest.fixture
def start(site, tmp_path):
    def start(processes, *flags):
        family = Family()
        gateway = site.rig.gateway(
            "--processes", processes, *flags, env=family.env | {"TMPDIR": str(tmp_path)}
        )
        gateway.until(lambda: gateway.log.count("listening") == processes)
        gateway.family = family
        return gateway, Web(site.rig, gateway.port)

    return start


def ended(gateway):
    status = gateway.wait()
    until(lambda: not gateway.family.members())
    assert "Traceback" not in gateway.log
    return status


def children(gateway):
    return [child for child in psutil.Process(gateway.pid).children() if "spawn_main" in str(child.cmdline())]


@either
def test_sigterm_refuses_new_work_and_lets_open_requests_finish(site, engine, start, processes, tmp_path):
    gateway, web = start(processes)
    engine.inject("hold", after=2, times=2)
    stream, whole = web.start(streamed()), web.start(chat())
    site.held(2)
    for child in children(gateway):  # as systemd does
        child.terminate()
    gateway.terminate()
    until(lambda: not listening("127.0.0.1", gateway.port))

    engine.release()
    assert stream.body.endswith(DONE) and read(text(stream.events)).tokens == 8
    assert whole.json["choices"]
    assert ended(gateway) == 0
    assert not list(tmp_path.iterdir())


def test_while_it_drains_an_open_connection_is_told_to_go_elsewhere(site, engine, start):
    gateway, web = start(1)
    idle, probing = web.get("/ready"), web.get("/ready")
    engine.inject("hold", after=2)
    stream = web.start(streamed())
    site.held()
    gateway.signal(signal.SIGINT)
    gateway.until(lambda: "draining" in gateway.log)
    for reply in web.post(chat(), on=idle), web.get("/ready", on=probing):
        assert (*reply.problem, reply.headers["Connection"]) == (503, "shutting_down", "close")
    stream.close()
    assert ended(gateway) == 0


@pytest.mark.parametrize(("processes", "grace"), [(1, 0.2), (1, 600), (2, 600)])
def test_the_end_of_the_grace_or_a_second_signal_ends_requests_with_an_error(
    site, engine, start, processes, grace
):
    gateway, web = start(processes, "--grace", grace)
    engine.inject("hold", after=2, times=3)
    stream, whole, detached = web.start(streamed()), web.start(chat()), web.start(streamed(), DETACH)
    site.held(3)
    stream.take(3)
    seen = detached.take(3)
    gateway.terminate()
    if grace > 1:
        gateway.until(lambda: gateway.log.count("draining") == processes)
        gateway.terminate()

    for call in stream, detached:
        assert [(event.json["error"]["code"], event.id) for event in call.events] == [("shutting_down", None)]
    assert whole.problem == (503, "shutting_down")
    assert ended(gateway) == 0
    until(lambda: engine.stats().running == 1, timeout=20)  # under a vanished caller's 30 s
    engine.release()
    assert read(text(seen + site.web.follow(detached.job, seen[-1].id).events)).tokens == 8


def test_processes_share_the_port_and_the_counts_and_one_that_dies_is_replaced(start):
    gateway, web = start(2)

    def totals():
        """Each scrape has its own connection, so they land on both processes."""
        names = "fabric_jobs_total", "fabric_time_to_first_token_seconds_count", "fabric_capacity"
        return {tuple(map(web.metric, names)) for _ in range(8)}

    calls = [web.post(streamed(2)) for _ in range(40)]
    for child in children(gateway):
        assert any(c.raddr and c.laddr.port == gateway.port for c in child.net_connections())
    until(lambda: gateway.log.count("job done") == len(calls))
    assert totals() == {(40, 40, 64)}

    children(gateway)[0].kill()
    gateway.until(lambda: "starting another" in gateway.log)
    assert {web.post(streamed(2)).status for _ in range(10)} == {200}
    gateway.until(lambda: gateway.log.count("listening") == 3 and gateway.log.count("job done") == 50)
    assert totals() == {(50, 50, 64)}

    gateway.kill()
    assert ended(gateway) == -signal.SIGKILL
