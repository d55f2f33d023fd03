"""Process groups and supervision, on shell commands."""

import shlex
import signal
import sys
import time

import anyio
import psutil
import pytest

from fabric import processes
from fabric.errors import InvalidRequest
from fabric.processes import ProcessGroup, supervise
from tests.support import eventually, until
from tests.support.family import Family

STUBBORN = ["sh", "-c", "trap '' TERM; sleep 600 & sleep 600 & wait"]


@pytest.fixture
def family(monkeypatch):
    family = Family()
    for name, value in family.env.items():
        monkeypatch.setenv(name, value)
    return family


def sleepers(family):
    return [member for member in family.members() if member.name() == "sleep"]


def test_stop_kills_descendants_that_ignore_sigterm(family):
    before = psutil.Process().children()
    group = ProcessGroup(STUBBORN)
    until(lambda: len(sleepers(family)) == 2)
    group.stop(grace=0.1)
    assert group.process.returncode == -signal.SIGKILL
    assert psutil.Process().children() == before
    until(lambda: not family.members())


def test_a_group_ends_when_its_parent_is_killed(rig, family):
    polite = ["sh", "-c", "trap 'touch asked; exit' TERM; sleep 600 & wait"]
    code = (
        "import signal; from fabric.processes import ProcessGroup;"
        f"groups = ProcessGroup({STUBBORN}), ProcessGroup({polite}); signal.pause()"
    )
    parent = rig.process(sys.executable, "-c", code)
    parent.until(lambda: len(sleepers(family)) == 3)
    parent.kill()
    until(lambda: not family.members())
    assert (rig.folder / "asked").exists()


async def test_a_dying_engine_is_restarted_ever_more_slowly(monkeypatch, caplog):
    monkeypatch.setattr(processes, "FIRST_BACKOFF", 0.01)
    monkeypatch.setattr(processes, "LONGEST_BACKOFF", 0.04)

    def warnings():
        return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: supervise("sh -c 'exit 3'", stuck=lambda born: False))
        await eventually(lambda: len(warnings()) >= 4)
        tasks.cancel_scope.cancel()
    assert warnings()[:4] == [
        f"the engine exited with status 3; starting it again in {wait} s" for wait in (0.01, 0.02, 0.04, 0.04)
    ]


async def test_a_stuck_engine_is_replaced_whole_and_cancelling_ends_it_politely(family, tmp_path):
    cutoff, asked = float("-inf"), tmp_path / "asked"
    script = f"trap 'echo >> {asked}; exit' TERM; sleep 600 & wait"
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(
            lambda: supervise(shlex.join(["sh", "-c", script]), stuck=lambda born: born < cutoff)
        )
        [first] = await eventually(lambda: sleepers(family))
        cutoff = time.monotonic()
        await eventually(lambda: sleepers(family) not in ([], [first]))
        assert first not in sleepers(family)
        tasks.cancel_scope.cancel()
    assert asked.read_text() == "\n\n"
    await eventually(lambda: not family.members())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (" ", "empty"),
        ("serve 'x", "no closing quotation"),
        ("./no-such --api-key secret", "Cannot run ./no-such"),
    ],
)
async def test_a_command_that_cannot_run_is_refused(command, message):
    before = psutil.Process().children()
    with pytest.raises(InvalidRequest, match=message) as refusal:
        await supervise(command, stuck=lambda born: False)
    assert "secret" not in str(refusal.value)
    assert psutil.Process().children() == before
