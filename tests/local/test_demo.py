"""`fabric demo`, as a user runs it."""

import contextlib
import os
import signal
import subprocess

import psutil
import pytest

from tests.support import free_port, until
from tests.support.family import Family
from tests.support.model import chat_tuned, model_env
from tests.support.rig import FABRIC

pytestmark = pytest.mark.real


@contextlib.contextmanager
def demo(*arguments, **env):
    """Runs the command, and then checks that none of its processes is left."""
    family = Family()
    with subprocess.Popen(
        [*FABRIC, "demo", *arguments],
        env=os.environ | family.env | model_env() | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process, family
        finally:
            process.kill()
    until(lambda: not family.members())


def listening_addresses(family):
    addresses = set()
    for member in family.members():
        with contextlib.suppress(psutil.NoSuchProcess):  # the worker that the demo kills
            addresses |= {c.laddr.ip for c in member.net_connections() if c.status == "LISTEN"}
    return addresses


def test_the_answer_survives_its_worker_and_is_alone_on_stdout():
    elsewhere = {"FABRIC_REDIS_URL": f"redis://127.0.0.1:{free_port()}", "FABRIC_MODEL": "x"}
    with demo(
        "--max-tokens", "100", "--redis", elsewhere["FABRIC_REDIS_URL"], FABRIC_NAMESPACE="mine", **elsewhere
    ) as (process, family):
        answer = process.stdout.read(1)
        assert family.members("-server")
        answer, progress = answer + process.stdout.read(), process.stderr.read()
        process.wait()
    assert process.returncode == 0, progress
    assert "blue" in answer if chat_tuned() else len(answer.split()) > 20
    assert "worker" not in answer
    killed, finished = progress.splitlines()[-2:]
    assert (killed.split()[:2], finished.split()[:3]) in [
        (["[Killed", first], [second, "took", "over"])
        for first, second in [("worker-a", "worker-b"), ("worker-b", "worker-a")]
    ]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, "closed pipe"], ids=str)
def test_nothing_is_left_however_it_ends(ending):
    with demo() as (process, family):
        assert process.stdout.read(1)
        process.send_signal(signal.SIGSTOP)  # or a short answer could end while the test looks around
        assert family.members("runner")
        assert listening_addresses(family) == {"127.0.0.1"}

        process.stdout.close() if ending == "closed pipe" else process.send_signal(ending)
        process.send_signal(signal.SIGCONT)
        progress = process.stderr.read()
        assert process.wait() != 0
    assert "Traceback" not in progress
    assert "Exception" not in progress
