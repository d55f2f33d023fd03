"""The harness itself: a forked command behaves as one in a new interpreter, and which skips CI allows."""

import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import free_port, until
from tests.support.processes import FABRIC

IN_REPOSITORY = {"PYTHONPATH": str(Path(__file__).parents[2])}


@pytest.mark.parametrize("args", [["--version"], ["status", "--no-such-flag"], ["batch", "absent.jsonl"]])
def test_a_forked_command_has_the_output_and_status_of_a_new_interpreter(rig, args):
    fresh = rig.process(*FABRIC, *args, env={"FABRIC_REDIS_URL": rig.url})
    forked, ran = rig.spawn(*args), rig.cli(*args)
    assert (
        (fresh.wait(), fresh.log) == (forked.wait(), forked.log) == (ran.returncode, ran.stdout + ran.stderr)
    )


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_forked_command_takes_signals(rig, number, status):
    worker = rig.worker(rig.engine())
    worker.signal(number)
    assert worker.wait() == status


def test_a_forked_command_dies_with_its_test_runner(rig):
    code = f"""if True:
        import pathlib, signal
        from tests.support.processes import FabricProcess
        args = "gateway", "--port", {free_port()}, "--redis", "{rig.url}"
        gateway = FabricProcess(args, pathlib.Path.cwd() / "gateway.log")
        print(gateway.pid, flush=True)
        signal.pause()
    """
    runner = rig.process(sys.executable, "-c", code, env=IN_REPOSITORY)
    runner.until(lambda: runner.log.endswith("\n"))
    gateway = psutil.Process(int(runner.log))
    runner.kill()

    def gone():
        try:
            return gateway.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(gone)


def test_a_strict_run_lets_a_test_skip_for_want_of_a_chat_tuned_model(rig):
    (rig.folder / "test_it.py").write_text(
        "import pytest\ndef test(): pytest.skip('needs a chat-tuned model: x')"
    )
    env = IN_REPOSITORY | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "FABRIC_TEST_STRICT": "1"}
    run = rig.process(sys.executable, "-m", "pytest", "-p", "tests.conftest", env=env)
    assert run.wait() == 0
    assert "1 skipped" in run.log
