"""Starts `fabric` commands by forking a process that has imported Fabric already.

The tests run hundreds of commands, and importing takes most of a short command's CPU time. A forked
command is still a process of its own, with real signals, exit status, stdio, folder and environment.
It differs in three ways: the system shows the fork server's command line and environment for it, all
of Fabric is imported in it, and it shares its hash seed with its siblings. A test to which that matters
runs `rig.process(*FABRIC, ...)`. FABRIC_TEST_NO_FORK=1 turns forking off.

    pytest ── fork server ── monitor ── command
                          └─ monitor ── command

A monitor leads its command's process group. It reports the command's pid and exit status on a socket,
and kills the group when the test closes that socket or dies.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

_PRELOADED = ("cli", "worker", "gateway", "batch")
_READ_AT_STARTUP = ("PYTHON", "LANG", "LC_", "TZ", "LD_", "SSL_", "PROMETHEUS_")
"""Prefixes of the variables that the interpreter or a library reads only once, before the fork."""
_NUMBER = struct.Struct("i")
_ENVIRONMENT = dict(os.environ)


def can_fork(env):
    """Whether a forked command would behave as a new interpreter does in this environment."""
    changed = {name for name, _ in env.items() ^ _ENVIRONMENT.items()}
    enabled = sys.platform == "linux" and not os.environ.get("FABRIC_TEST_NO_FORK")
    return enabled and not any(name.startswith(_READ_AT_STARTUP) for name in changed)


class ForkedCommand:
    """`fabric ARGS`, with the part of Popen's interface that the tests use. `stdio` is three open files."""

    def __init__(self, args, *, env, cwd, stdio):
        self.args, self.returncode = args, None
        self._monitor, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(_server(), [b"."], [file.fileno() for file in (theirs, *stdio)])
        request = json.dumps({"args": args, "env": env, "cwd": str(cwd)})
        self._monitor.sendall(f"{request}\n".encode())
        self.pid = self._receive()

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self.returncode is None:
            poller = select.poll()
            poller.register(self._monitor, select.POLLIN)
            if not poller.poll(None if timeout is None else 1000 * timeout):
                raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = self._receive()
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def close(self):
        """Kills the command and all that it started."""
        if self._monitor.fileno() >= 0:
            with self._monitor:
                self.send_signal(signal.SIGKILL)
                self.wait()
                self._monitor.shutdown(socket.SHUT_WR)
                self._monitor.recv(1)  # returns when the monitor has died with its group

    def _receive(self):
        data = self._monitor.recv(_NUMBER.size)
        assert data, f"the monitor of `fabric {' '.join(self.args)}` has died"
        return _NUMBER.unpack(data)[0]


def run(args, *, input, env, cwd, timeout):
    """As `subprocess.run` with `capture_output` and `text`."""

    def write(pipe):
        with contextlib.suppress(BrokenPipeError), open(pipe, "w") as file:
            file.write(input)

    def read(pipe):
        with open(pipe) as file:
            return file.read()

    (stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr) = os.pipe(), os.pipe(), os.pipe()
    with open(stdin) as stdin, open(stdout, "w") as stdout, open(stderr, "w") as stderr:
        command = ForkedCommand(args, env=env, cwd=cwd, stdio=(stdin, stdout, stderr))
    with ThreadPoolExecutor() as threads, contextlib.closing(command):
        written = threads.submit(write, to_stdin)
        outputs = threads.map(read, (from_stdout, from_stderr))
        status = command.wait(timeout)
    written.result()
    return subprocess.CompletedProcess(args, status, *outputs)


@functools.cache
def _server():
    """The socket of this process's fork server, which ends when the socket closes."""
    ours, theirs = socket.socketpair()
    with theirs:
        # Python notes at startup whether its stdio can seek. Pipes make it assume the least.
        server = subprocess.Popen(
            [sys.executable, "-P", __file__],
            env=_ENVIRONMENT,
            stdin=theirs,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            process_group=0,
        )
    atexit.register(server.communicate)
    atexit.register(ours.close)
    return ours


# The rest runs in the fork server and its children.


def _preload():
    # A module that cannot be imported is left for the command, which then shows the error to its test.
    for package in _PRELOADED:
        with contextlib.suppress(Exception):
            path = importlib.import_module(f"fabric.{package}").__path__
            for module in pkgutil.walk_packages(path, f"fabric.{package}."):
                importlib.import_module(module.name)
    with contextlib.suppress(Exception):  # Typer imports its validators when it first parses arguments
        importlib.import_module("fabric.cli").program().make_context("fabric", ["--redis", "x", "status"])
    importlib.import_module("uvloop")
    gc.freeze()  # or each child's collector would touch, and so copy, every page


def _reap(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _serve():
    """Returns only in a new monitor, with its socket and its command's stdio."""
    signal.signal(signal.SIGCHLD, _reap)
    with socket.socket(fileno=os.dup(0)) as control:
        while descriptors := socket.recv_fds(control, 1, 4)[1]:
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return descriptors
            for descriptor in descriptors:
                os.close(descriptor)
    sys.exit()


def _monitor(channel, *stdio):
    """Returns only in the command's process, with the test's request."""
    os.setpgid(0, 0)
    for number, descriptor in enumerate(stdio):
        os.dup2(descriptor, number)
        os.close(descriptor)
    with socket.socket(fileno=channel) as test:
        with test.makefile() as lines:
            request = json.loads(lines.readline())
        if not (pid := os.fork()):
            return request

        def report_exit():
            test.sendall(_NUMBER.pack(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))

        try:
            os.closerange(0, 3)
            test.sendall(_NUMBER.pack(pid))
            threading.Thread(target=report_exit).start()
            test.recv(1)
        finally:
            os.killpg(0, signal.SIGKILL)


def _run_command(args, env, cwd):
    """Does what `python -m fabric` does. The interpreter then exits in its usual way."""
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path.insert(0, cwd)
    sys.argv[1:] = args
    runpy.run_module("fabric", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _preload()
    _run_command(**_monitor(*_serve()))
