"""The chaos command, briefly: it passes on each kind of Redis, and fails when the fence is gone."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fabric

pytestmark = [pytest.mark.slow, pytest.mark.standalone, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[2]
FENCES = {
    "attempt": " or job.attempt ~= attempt",
    "journal": "if call('GET', epoch_key) ~= params.epoch then return false end",
}


def chaos(folder, *flags):
    """Runs in the folder, whose `fabric` it uses if there is one."""
    env = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}", "TMPDIR": str(folder)}
    command = [sys.executable, "-m", "tests.chaos", *map(str, flags)]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("redis", "kinds", "seed"), [("single", 15, 0), ("sentinel", 12, 1), ("cluster", 13, 2)]
)
def test_every_promise_holds_through_one_fault_of_each_kind(tmp_path, redis, kinds, seed):
    run = chaos(tmp_path, "--redis", redis, "--jobs", 300, "--faults", kinds, "--seed", seed)
    assert run.returncode == 0, run.stderr + run.stdout
    assert f" jobs and {kinds} faults" in run.stdout


@pytest.mark.parametrize("fence", FENCES)
def test_it_catches_the_fence_being_removed(tmp_path, fence):
    shutil.copytree(Path(fabric.__file__).parent, tmp_path / "fabric")
    script = tmp_path / "fabric/bus/lua/flush.lua"
    assert script.read_text().count(FENCES[fence]) == 1
    script.write_text(script.read_text().replace(FENCES[fence], ""))
    run = chaos(tmp_path, "--jobs", 5000, "--faults", 60, "--only", "worker")
    assert run.returncode == 1, run.stderr + run.stdout
    assert "BROKEN: " in run.stdout
