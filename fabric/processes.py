"""Child processes that cannot outlive their parent, and the supervision of an engine's."""

import asyncio
import contextlib
import logging
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO, NoReturn

import anyio

from fabric.errors import InvalidRequest

log = logging.getLogger(__name__)

FIRST_BACKOFF = 0.5
LONGEST_BACKOFF = 30.0
STEADY_AFTER = 60.0
"""Seconds of uptime after which the restart backoff is reset."""

# Nobody writes to the watchdog's stdin, so `read` returns when the parent is gone, however it went.
# SIGTERM comes first because a wrapper such as `docker run` must pass it on to what it started.
_WATCHDOG = "trap '' HUP INT TERM; read _; kill -s TERM 0; sleep 2; kill -s KILL 0"


class ProcessGroup:
    """A command and all that it starts. They end on `stop()`, or when this process dies.

    The group's leader is a watchdog shell that waits for this process to exit. It starts before the command
    and is reaped after it, so the command is always watched, and the group's id cannot be reused meanwhile.
    """

    def __init__(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: os.PathLike[str] | None = None,
        output: IO[bytes] | int | None = None,
    ) -> None:
        """`output` takes both stdout and stderr. Without it they are this process's own."""
        if sys.platform == "win32":
            raise InvalidRequest("Starting servers needs Linux or macOS. On Windows, use WSL.")
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG],
            env={"PATH": os.defpath},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        try:
            self.process = subprocess.Popen(
                argv,
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=self._watchdog.pid,
            )
        except OSError as error:
            self._kill()
            raise InvalidRequest(f"Cannot run {argv[0]}: {error.strerror}.") from None

    def signal(self, number: int) -> None:
        """Signals every process of the group."""
        if self._watchdog.returncode is None:
            with contextlib.suppress(PermissionError):  # macOS, when only zombies are left
                os.killpg(self._watchdog.pid, number)

    def stop(self, grace: float = 10) -> None:
        """Gives the command `grace` seconds to obey SIGTERM, then kills whatever is left."""
        try:
            if grace:
                self.signal(signal.SIGTERM)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.process.wait(grace)
        finally:
            self._kill()
            self.process.wait()

    def _kill(self) -> None:
        self.signal(signal.SIGKILL)
        with self._watchdog:  # closes its pipe and reaps it
            pass


def describe_exit(status: int) -> str:
    """A `returncode` in words."""
    return f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"


async def supervise(command: str, *, stuck: Callable[[float], bool]) -> NoReturn:
    """Keeps `command` running until cancelled, and restarts it if it exits or `stuck(start_time)`.

    Raises InvalidRequest if the command is malformed or cannot be run at all.
    """
    argv = _split(command)
    backoff = FIRST_BACKOFF
    while True:
        group, started = ProcessGroup(argv), time.monotonic()
        # Only the program is logged: its arguments may hold an API key.
        log.info("started the engine", extra={"fields": {"program": argv[0], "pid": group.process.pid}})
        try:
            while (status := group.process.poll()) is None and not stuck(started):
                await asyncio.sleep(0.1)
        finally:
            with anyio.CancelScope(shield=True):
                await asyncio.to_thread(group.stop)
        if time.monotonic() - started > STEADY_AFTER:
            backoff = FIRST_BACKOFF
        cause = "stayed unhealthy" if status is None else describe_exit(status)
        log.warning("the engine %s; starting it again in %g s", cause, backoff)
        await asyncio.sleep(backoff)
        backoff = min(2 * backoff, LONGEST_BACKOFF)


def _split(command: str) -> list[str]:
    try:
        argv = shlex.split(command)
    except ValueError as error:
        raise InvalidRequest(f"The engine's command is malformed: {str(error).lower()}.") from None
    if not argv:
        raise InvalidRequest("The engine's command is empty.")
    return argv
