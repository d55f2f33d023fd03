"""A server, or a command, that this process starts, waits for and stops."""

import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from fabric.errors import FabricError
from fabric.processes import ProcessGroup, describe_exit

HOST = "127.0.0.1"
START_TIMEOUT = 120


def fabric_command(*arguments: str) -> list[str]:
    # -P keeps a redis.py or a fabric/ in the current folder from being imported in place of ours.
    return [sys.executable, "-P", "-m", "fabric", *arguments]


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])


def listening(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=1).close()
    except OSError:
        return False
    return True


class Server:
    """A child process. If `quiet`, its output is hidden, and only quoted in the error when it fails."""

    def __init__(
        self,
        name: str,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        quiet: bool = True,
        grace: float = 0,
    ) -> None:
        self.name = name
        self._quiet, self._grace = quiet, grace
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (unlinked, so even SIGKILL leaves no file)
        self.group = ProcessGroup(argv, env=env, output=self._log if quiet else None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._log:
            self.group.stop(self._grace)

    def check(self) -> None:
        """Raises if the process has exited, quoting the last line of its output."""
        if (status := self.group.process.poll()) is not None:
            if status > 0 and not self._quiet:
                sys.exit(status)  # the child has printed its own error
            raise FabricError(f"{self.name} {describe_exit(status)}{self._last_log_line()}")

    def wait_until(self, ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + START_TIMEOUT
        while not ready():
            self.check()
            if time.monotonic() > deadline:
                raise FabricError(f"{self.name} was not ready after {START_TIMEOUT} s{self._last_log_line()}")
            time.sleep(0.05)

    def finish(self) -> None:
        """Waits for a command that ends by itself, and raises unless it succeeds."""
        with self:
            if self.group.process.wait():
                self.check()

    def _last_log_line(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), 2000, max(0, size - 2000)).decode(errors="replace")
        last = tail.strip().rpartition("\n")[2]
        return f": {last}" if last else "."
