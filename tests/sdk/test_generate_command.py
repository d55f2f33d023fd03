import signal
import subprocess
import sys

import pytest

from fabric.testing import read
from tests.sdk.events import DONE, say
from tests.support import free_port, until


def test_it_prints_the_answer_and_nothing_else(pool, engine, variables):
    done = pool.cli(
        "generate", "-", "--model", "m", "--max-tokens", 3, input="\ufeffPourquoi é?", env=variables
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert read(done.stdout.removesuffix("\n")).tokens == 3
    assert engine.requests()[0].json["messages"] == [{"role": "user", "content": "Pourquoi é?"}]


def test_it_streams_and_ctrl_c_cancels(pool, engine, url, transport):
    engine.inject("hold", after=2)
    command = pool.spawn(
        "generate", "hi", "--model", "m", "--redis" if transport == "redis" else "--url", url
    )
    command.until(lambda: command.log.endswith(".1"))
    command.signal(signal.SIGINT)
    assert command.wait() == 130
    assert read(command.log.rstrip()).tokens == 2
    until(lambda: engine.stats().aborted, timeout=20)


def test_a_closed_pipe_ends_it_quietly(pool, engine):
    engine.inject("hold", after=1)
    argv = sys.executable, "-m", "fabric", "generate", "hi", "--model", "m", "--redis", pool.url
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as command:
        command.stdout.read(1)
        command.stdout.close()
        engine.release(tokens=1)
        assert command.stderr.read() == b""
    until(lambda: engine.stats().aborted, timeout=20)


def test_control_codes_do_not_reach_a_terminal(pool, engine):
    engine.reply(say("a\x1b[2J\tb", "stop"), DONE)
    argv = [sys.executable, "-m", "fabric", "generate", "hi", "--model", "m", "--redis", pool.url]
    terminal = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"]
    assert subprocess.check_output(terminal + argv, stdin=subprocess.DEVNULL) == b"a\\x1b[2J\tb\r\n"


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["hi", "--model", "other"], "other"),
        (["-"], "empty"),
        (["hi", "--timeout", "-1"], "timeout"),
        (["hi", "--redis", "redis://127.0.0.1:{port}"], "127.0.0.1"),
        (["hi", "--url", "127.0.0.1:{port}"], "http://"),
    ],
)
def test_a_mistake_gives_one_line(pool, args, named):
    done = pool.cli("generate", *(arg.format(port=free_port()) for arg in args))
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert named in done.stderr
