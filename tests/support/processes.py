"""Processes that a test starts, signals and reads the logs of."""

import os
import signal
from pathlib import Path

from fabric.processes import ProcessGroup
from tests.support.waiting import PATIENCE, until


class Process:
    """Signals go to the process alone, as a crash would have it. `close` ends its children too."""

    def __init__(self, argv, log: Path, env=None):
        self._argv, self._env, self.log_path = [str(word) for word in argv], env, log
        self._group = None
        self.start()

    def start(self):
        """Runs the same command again, after a `kill`. The log goes on."""
        self.close()
        env = os.environ | (self._env or {})
        with self.log_path.open("ab") as log:
            self._group = ProcessGroup(self._argv, env=env, cwd=self.log_path.parent, output=log)

    @property
    def pid(self):
        return self._group.process.pid

    @property
    def running(self):
        return self._group.process.poll() is None

    @property
    def log(self):
        """Its stdout and stderr so far."""
        return self.log_path.read_text(errors="replace")

    def until(self, condition):
        """Waits for the condition, but fails at once if this process ends first."""

        def holds():
            was_running = self.running
            value = condition()
            assert value or was_running, f"{self.log_path.stem} ended:\n{self.log[-3000:]}"
            return value

        return until(holds)

    def signal(self, number):
        self._group.process.send_signal(number)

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
        return self._group.process.wait(timeout)

    def close(self):
        if self._group:
            self._group.stop(grace=0)
