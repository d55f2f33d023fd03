"""Processes that a test starts, signals and reads the logs of."""

import os
import signal
import sys
from pathlib import Path

from fabric.processes import ProcessGroup
from tests.support.forkserver import ForkedCommand, can_fork
from tests.support.waiting import PATIENCE, until

FABRIC = (sys.executable, "-m", "fabric")


class Process:
    """Signals go to the process alone, as a crash would have it. `close` ends its children too."""

    def __init__(self, argv, log: Path, env=None):
        self._argv, self._env, self.log_path = [str(word) for word in argv], env, log
        self._process = self._stop = None
        self.start()

    def start(self):
        """Runs the same command again, after a `kill`. The log goes on."""
        self.close()
        env = os.environ | (self._env or {})
        with self.log_path.open("ab") as log:
            self._process, self._stop = self._launch(env, log)

    def _launch(self, env, log):
        """The new process, and a function that kills it and its children."""
        group = ProcessGroup(self._argv, env=env, cwd=self.log_path.parent, output=log)
        return group.process, lambda: group.stop(grace=0)

    @property
    def pid(self):
        return self._process.pid

    @property
    def running(self):
        return self._process.poll() is None

    @property
    def log(self):
        """Its stdout and stderr so far."""
        return self.log_path.read_text(errors="replace")

    def until(self, condition, timeout=PATIENCE):
        """Waits for the condition, but fails at once if this process ends first."""

        def holds():
            was_running = self.running
            value = condition()
            assert value or was_running, f"{self.log_path.stem} ended:\n{self.log[-3000:]}"
            return value

        return until(holds, timeout)

    def signal(self, number):
        self._process.send_signal(number)

    def terminate(self):
        self.signal(signal.SIGTERM)

    def freeze(self):
        self.signal(signal.SIGSTOP)

    def thaw(self):
        self.signal(signal.SIGCONT)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.wait()

    def wait(self, timeout=PATIENCE):
        """Its exit status."""
        return self._process.wait(timeout)

    def close(self):
        if self._stop:
            self._stop()


class FabricProcess(Process):
    """`fabric ARGS`, from the fork server if that can serve its environment."""

    def __init__(self, args, log: Path, env=None):
        super().__init__([*FABRIC, *args], log, env)

    def _launch(self, env, log):
        if not can_fork(env):
            return super()._launch(env, log)
        with open(os.devnull) as nothing:
            args = self._argv[len(FABRIC) :]
            command = ForkedCommand(args, env=env, cwd=self.log_path.parent, stdio=(nothing, log, log))
        return command, command.close
