import os
import re
import shlex
import subprocess
import tempfile
from types import SimpleNamespace

import pytest

from fabric.cli._print import table
from fabric.cli._rates import Rates, sparkline
from fabric.local import programs
from tests.support.rig import FABRIC
from tests.support.waiting import until


class Terminal:
    """A shell in a private tmux."""

    def __init__(self, rig):
        self._folder = tempfile.TemporaryDirectory()  # short enough for a socket's path
        program = programs.find(programs.Package("tmux", "tmux"))
        self._tmux = [program, "-u", "-f", "/dev/null", "-S", f"{self._folder.name}/tmux"]
        self.do("new-session", "-d", "-x", "100", "-y", "24", "-e", f"FABRIC_REDIS_URL={rig.url}", "sh")

    def do(self, *args):
        env = {name: value for name, value in os.environ.items() if name not in ("LINES", "COLUMNS")}
        return subprocess.check_output([*self._tmux, *args], encoding="utf-8", env=env)

    def shows(self, pattern):
        return until(lambda: re.search(pattern, self.do("capture-pane", "-p")))

    def close(self):
        self.do("kill-server")
        self._folder.cleanup()


@pytest.mark.standalone
def test_in_a_terminal_it_is_live_outlasts_redis_and_leaves_no_trace(rig, client):
    engine = rig.engine(pace=0.01)
    rig.worker(engine, "--name", "[red]a\x1b[2J", "--capacity", 2)
    terminal = rig.own(Terminal(rig))
    top = shlex.join([*FABRIC, "top", "--interval", "0.2"])
    for key in ("q", "C-c"):
        line = (
            f'clear; before=$(stty -g); {top}; echo "ended $?"; [ $before = $(stty -g) ] && echo as"" before'
        )
        terminal.do("send-keys", line, "Enter")
        terminal.shows(re.escape(r"[red]a\x1b[2J") + " +ready +·{10} 0/2")
        terminal.do("send-keys", key)
        assert "WORKER" not in terminal.shows("ended 0\nas before").string

    terminal.do("send-keys", top, "Enter")
    job = client.submit("hi", max_tokens=100_000)
    terminal.shows(r"running 1  queued 0  tokens/s [1-9]\d* [▁-█]*█")
    terminal.shows(r"ready +█{5}·{5} 1/2 +[1-9]\d* +[▁-█]+")
    job.cancel()

    rig.redis.freeze()
    terminal.shows("Out of date")
    rig.redis.thaw()
    terminal.shows(r"running 0.*\n\n")
    terminal.do("resize-window", "-x", "40", "-y", "5")
    assert terminal.shows(r"and \d+ more lines").string.split()[1] == "workers"


def test_into_a_pipe_it_prints_plain_frames(client, run):
    for flags, frames in (([], 1), (["--frames", 3], 3)):
        ran = run("top", "--interval", 0.05, *flags)
        assert (ran.status, ran.out.count("workers 0  running 0  queued 0")) == (0, frames)
        assert "\x1b" not in ran.out


def test_rates_are_steady_though_heartbeats_and_looks_are_out_of_step():
    rates = Rates()
    for now, tokens in enumerate([0, 0, 200, 300, 300, 500, 600]):
        rates.add(now, [SimpleNamespace(id="a", tokens=tokens)])
    assert list(rates.total)[2:] == [100] * 4

    rates.add(7, [SimpleNamespace(id="old", tokens=10**9)])
    assert rates.total[-1] == 0 and list(rates.workers) == ["old"]


def test_a_sparkline_tells_little_from_nothing():
    assert [sparkline(values) for values in ([], [0, 0], [0, 1, 400, 700])] == ["", "▁▁", "▁▂▅█"]


def test_columns_line_up_under_wide_characters():
    lines = table([{"NAME": "模型一", "N": 1, "EMPTY": None}, {"NAME": "m", "N": 20, "EMPTY": ""}])
    assert [line.text for line in lines] == ["NAME     N", "模型一   1", "m       20"]
