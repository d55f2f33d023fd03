"""`fabric worker --exec` owns its engine."""

import contextlib
import shlex
import sys

import psutil
import pytest

import fabric
from fabric.testing import read
from tests.support import free_port, until
from tests.support.family import Family


@pytest.fixture
def supervised(rig):
    """A worker, and a function that lists its living engines. A shell wraps the engine, as scripts do."""
    family, port = Family(), free_port()
    serve = shlex.join([sys.executable, "-m", "fabric.testing", "--port", str(port), "--pace", "0.02"])
    command = shlex.join(["sh", "-c", f"{serve} & wait"])
    flags = ["--exec", command, "--health-interval", 0.2, "--restart-after", 1]
    worker = rig.worker(f"http://127.0.0.1:{port}", *flags, env=family.env)

    def is_engine(member):
        with contextlib.suppress(psutil.NoSuchProcess):  # it may have ended since it was listed
            return member.name() != "sh" and member.pid != worker.pid

    return worker, lambda: list(filter(is_engine, family.members("fabric.testing")))


def test_an_answer_outlives_the_engine_which_is_started_again(rig, supervised):
    _, engines = supervised
    [engine] = engines()
    with fabric.Client(rig.url) as client, client.stream("hi", max_tokens=150) as chunks:
        next(chunks)
        engine.kill()
        result = chunks.result()
    assert (read(result.text).tokens, result.attempts) == (150, 2)


def test_an_engine_that_stays_unhealthy_is_replaced(rig, supervised):
    _, engines = supervised
    [frozen] = engines()
    frozen.suspend()
    until(lambda: engines() and frozen not in engines(), timeout=100)
    with fabric.Client(rig.url) as client:
        assert read(client.generate("hi", max_tokens=3).text).tokens == 3


@pytest.mark.parametrize(("ending", "status"), [("terminate", 0), ("kill", -9)])
def test_the_engine_ends_with_its_worker(supervised, ending, status):
    worker, engines = supervised
    assert engines()
    getattr(worker, ending)()
    assert worker.wait() == status
    until(lambda: not engines())


def test_a_command_that_cannot_run_is_reported(rig):
    done = rig.cli("worker", "--engine", f"http://127.0.0.1:{free_port()}", "--exec", "./absent serve")
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1] == "fabric: Cannot run ./absent: No such file or directory."
    assert "Traceback" not in done.stderr
