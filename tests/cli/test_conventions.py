"""What holds for every command."""

import json
import re
import signal
import subprocess
from pathlib import Path

import pytest
from typer.core import TyperOption

from fabric.cli import program
from tests.support.access import AclRedis
from tests.support.ports import free_port
from tests.support.rig import FABRIC
from tests.support.waiting import until

JOB = "job-0-" + "0" * 32
SECRET_URL = "redis://user:hunter2@127.0.0.1:1"
ASKING = [
    ["status"],
    ["top"],
    ["configure"],
    ["drain", "w"],
    ["jobs", "list"],
    ["jobs", "show", JOB],
    ["jobs", "cancel", JOB],
    ["jobs", "retry", JOB],
    ["keys", "list"],
    ["keys", "create", "k"],
    ["keys", "revoke", "k"],
    ["generate", "hi"],
]


def commands(group=None, path=()):
    for name, command in (group or program()).commands.items():
        yield " ".join((*path, name)), [flag for flag in command.params if isinstance(flag, TyperOption)]
        if hasattr(command, "commands"):
            yield from commands(command, (*path, name))


COMMANDS = dict(commands())


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_takes_redis_and_names_a_variable_for_each_flag(run, name):
    ran = run(*name.split(), "--help")
    assert ran.status == 0 and "--redis" in ran.out
    for flag in COMMANDS[name]:
        assert re.fullmatch(r"FABRIC_[A-Z_]+", flag.envvar)
        assert flag.envvar in ran.out


def test_the_manual_has_every_command_and_every_flag_of_those_it_describes():
    manual = (Path(__file__).parents[2] / "docs/commands.md").read_text()
    for name, flags in COMMANDS.items():
        assert f"`fabric {name.split()[0]}" in manual
        if name.split()[0] in ("worker", "status", "top", "jobs", "drain", "configure"):
            assert [flag.opts[0] for flag in flags if f"`{flag.opts[0]}" not in manual] == []


def test_redis_may_stand_anywhere_and_beats_the_variable(rig, run):
    for args in (
        ["jobs", "list", "--json", "--redis", rig.url],
        ["jobs", "list", f"--redis={rig.url}", "--json"],
        ["jobs", "--redis", rig.url, "list", "--json"],
        ["--redis", rig.url, "jobs", "list", "--json"],
        ["keys", "--redis", rig.url, "list", "--json"],
    ):
        assert run(*args, FABRIC_REDIS_URL=f"redis://127.0.0.1:{free_port()}") == (0, "[]\n", "")


def test_variables_stand_in_for_flags(client, run):
    variables = {"FABRIC_JSON": "1", "FABRIC_CONFIGURE_MAX_LANES": "7", "FABRIC_SHARD": "3"}
    [shard] = json.loads(run("configure", **variables).out)
    assert (shard["shard"], shard["max_lanes"]) == (0, 7)
    assert json.loads(run("configure", "--max-lanes", 8, **variables).out)[0]["max_lanes"] == 8
    assert "FABRIC_LIMIT" in run("jobs", "list", FABRIC_LIMIT="many").mistake


@pytest.mark.parametrize(
    ("args", "says"),
    [
        (["stats"], "stats"),
        (["status", "--jsno"], "--jsno"),
        (["status", "--redis"], "--redis"),
        (["status", "--redis", "localhost:6379"], "redis://"),
        (["status", "--redis", "redis://user:hunter2@127.0.0.1:port"], "malformed"),
        (["status", SECRET_URL], "fabric status --help"),
        (["status", "unix:///none?password=hunter2"], "fabric status --help"),
        (["status", "\x1b[2J\n[bold]"], "[bold]"),
        ([SECRET_URL], "No such command"),
        (["jobs", "show"], "JOB"),
        (["jobs", "show", SECRET_URL], "not a job id"),
        (["jobs", "show", "\udcff"], "not a job id"),
        (["jobs", "list", "--state", "lost"], "queued"),
        (["jobs", "list", "--limit", "0"], "--limit"),
        (["drain"], "WORKER"),
        (["drain", "w", "--undo", "--wait"], "--undo"),
        (["top", "--interval", "nan"], "--interval"),
        (["configure", "--policy", "random"], "round-robin"),
        (["configure", "--shard", "-1"], "shard"),
        (["worker"], "--engine"),
        (["worker", "--engine", "user:hunter2@gpu"], "http://"),
        (["worker", "--header", "Authorization:", "Bearer", "hunter2"], "fabric worker --help"),
        *(
            (["worker", "--engine", "http://127.0.0.1:1", *flags], says)
            for flags, says in [
                (["--capacity", "0"], "capacity"),
                (["--capacity", "9" * 30], "capacity"),
                (["--grace", "nan"], "grace"),
                (["--role", "both"], "Bad role: It is one of mixed, prefill, decode."),
                (["--name", "\udcff"], "Unicode"),
                (["--model", "\udcff"], "Unicode"),
                (["--header", "hunter2"], "Name: value"),
                (["--header", "K: hunter2\r\nX: y"], "line break"),
                (["--route", "generate"], "/generate"),
                (["--heartbeat", "9"], "heartbeat-ttl"),
                (["--metrics-port", "99999"], "--metrics-port"),
                (["--metrics-port", "9100", "--metrics-host", "a..b"], "a..b"),
            ]
        ),
    ],
    ids=ascii,
)
def test_a_mistake_is_one_line_with_no_secret(run, args, says):
    line = run(*args, FABRIC_REDIS_URL=f"redis://127.0.0.1:{free_port()}").mistake
    assert says in line and "hunter2" not in line


@pytest.mark.parametrize("args", ASKING, ids=" ".join)
def test_an_absent_redis_is_one_line(run, args):
    port = free_port()
    line = run(*args, "--redis", f"redis://user:hunter2@127.0.0.1:{port}").mistake
    assert f"127.0.0.1:{port} cannot be reached" in line and "hunter2" not in line


@pytest.mark.standalone
def test_a_wrong_password_is_one_line(rig, run):
    url = f"redis://fabric:hunter2@127.0.0.1:{rig.use(AclRedis).port}"
    for args in ASKING:
        line = run(*args, "--redis", url).mistake
        assert "refused the login" in line and "hunter2" not in line
    worker = rig.cli("worker", "--engine", rig.engine().url, "--redis", url)
    assert worker.returncode == 1 and worker.stderr.count("\n") == 1 and "hunter2" not in worker.stderr


def test_no_command_lists_them_and_fails(run):
    for args, listed in (([], "status"), (["jobs"], "retry")):
        ran = run(*args)
        assert (ran.status, ran.out) == (2, "") and listed in ran.err


def test_a_closed_pipe_ends_a_command_quietly(rig):
    argv = [*FABRIC, "top", "--frames", "1000", "--interval", "0.05", "--redis", rig.url]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as top:
        assert b"workers 0" in top.stdout.readline()
        top.stdout.close()
        assert top.stderr.read() == b""


def test_ctrl_c_ends_a_waiting_command_without_a_traceback(rig, client):
    engine = rig.engine()
    rig.worker(engine, "--name", "ada")
    engine.inject("hold", after=1)
    client.submit("hi")
    until(lambda: engine.stats().held)
    waiter = rig.spawn("drain", "ada", "--wait")
    waiter.until(lambda: waiter.log)
    waiter.signal(signal.SIGINT)
    assert (waiter.wait(), waiter.log.strip()) == (130, "Waiting for 1 running job(s).")
