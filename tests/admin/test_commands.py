"""The commands through a gateway, with a key and no Redis."""

import json
import re

import pytest

from tests.gateway.web import ASYNC, Web, chat, streamed
from tests.support import until
from tests.support.ports import free_port
from tests.teams.users import ask_json, run, serve

ODD = "a/b %2F?c#ü=+"


class Remote:
    def __init__(self, rig, gateway, key):
        self._rig, self.web = rig, Web(rig, gateway.port).with_key(key)
        nowhere = f"redis://127.0.0.1:{free_port()}"
        self._env = {"FABRIC_URL": gateway.url, "FABRIC_API_KEY": key, "FABRIC_REDIS_URL": nowhere}

    def cli(self, *arguments, **variables):
        return self._rig.cli(*arguments, env=self._env | variables)


@pytest.fixture
def fleet(rig):
    serve(rig, "m", "--name", ODD)
    keys = run(rig, "keys", "create", "root", "--admin"), run(rig, "keys", "create", "ann")
    gateway = rig.gateway()
    return [Remote(rig, gateway, key) for key in keys]


def test_each_change_is_made_and_is_logged_under_the_key(rig, fleet):
    root, _ = fleet
    (rig.folder / "fleet.toml").write_text("[tenants.filed]\nweight = 4\n")
    run(root, "models", "set", ODD, "--to", "m=2")
    run(root, "models", "price", "m", "--input", 1, "--output", 2)
    run(root, "tenants", "set", ODD, "--tokens-per-day", 100, "--max-jobs", 3)
    run(root, "tenants", "set", ODD, "--unset", "max-jobs")
    first = run(root, "keys", "create", ODD, "--default", "timeout=9", "--expires", "1d")
    run(root, "keys", "update", ODD, "--rpm", 50)
    second = run(root, "keys", "rotate", ODD)
    run(root, "apply", "fleet.toml")
    assert run(root, "drain", ODD, "--wait") == f"{ODD} is draining, with 0 job(s) running."
    run(root, "drain", ODD, "--undo")
    assert ask_json(root, "configure", "--max-yields", 7)[0]["max_yields"] == 7
    assert [root.web.with_key(key).post(chat(model=ODD)).status for key in (first, second)] == [401, 200]
    tenants = {tenant["name"]: tenant for tenant in ask_json(rig, "tenants", "list")}
    assert (tenants[ODD]["tokens_per_day"], tenants[ODD]["max_jobs"], tenants["filed"]["weight"]) == (
        100,
        None,
        4,
    )
    assert tenants[ODD]["spent"]["day"] > 0

    for words in (["keys", "revoke"], ["tenants", "remove"], ["models", "remove"]):
        run(root, *words, ODD)
    run(root, "models", "price", "m", "--remove")
    assert run(rig, "export") == "[tenants.filed]\nweight = 4"
    assert [entry["who"] for entry in ask_json(rig, "audit")[:-2]] == ["key root"] * 14


def test_what_they_show_and_refuse_is_the_same_as_on_redis(rig, fleet):
    root, ann = fleet
    run(rig, "models", "set", "chat", "--to", "m")
    run(rig, "models", "price", "m", "--input", 1)
    run(rig, "tenants", "set", "ann", "--tokens-per-month", 10**9)
    job = ann.web.post(streamed()).job
    run(root, "status")  # which notes the key's use
    until(lambda: rig.fleet().workers[0].tokens)
    for words in (
        ["jobs", "list"],
        ["jobs", "list", "--json", "--state", "done", "--model", "m", "--since", "1h"],
        ["jobs", "show", job],
        ["jobs", "cancel", job],
        ["models", "list"],
        ["models", "list", "--json"],
        ["keys", "list"],
        ["tenants", "list"],
        ["usage", "--by", "day", "--by", "key", "--since", "2d"],
        ["usage", "--csv"],
        ["audit", "--json"],
        ["export"],
        ["configure"],
        ["jobs", "show", "job-0-" + "0" * 32],
        ["jobs", "show", "not/a/job"],
        ["jobs", "retry", job],
        ["jobs", "move", job],
        ["drain", "nobody"],
        ["keys", "create", "ann"],
        ["keys", "rotate", "ann", "--overlap", "-1"],
        ["keys", "revoke", "../audit"],
        ["tenants", "set", "x", "--weight", "0"],
        ["tenants", "remove", "x"],
        ["models", "set", "x", "--to", "nothing"],
        ["configure", "--max-jobs", "0"],
    ):
        direct, remote = rig.cli(*words), root.cli(*words)
        assert direct.stdout or direct.returncode
        assert (remote.returncode, remote.stdout, remote.stderr) == (
            (direct.returncode, direct.stdout, direct.stderr)
        ), words
    assert "cannot be part of a URL" in root.cli("keys", "revoke", "..").stderr
    assert ask_json(root, "status").keys() == ask_json(rig, "status").keys()
    assert re.search(r"workers 1 +running 0", run(root, "top", "--interval", 0.05))


def test_a_teams_key_gets_its_own_jobs_and_usage_and_steers_nothing(rig, fleet):
    root, ann = fleet
    others, own = (who.web.post(chat()).job for who in fleet)
    waiting = [who.web.post(chat(), ASYNC | {"X-Fabric-Requires": "none"}).job for who in fleet]
    assert [job["id"] for job in ask_json(ann, "jobs", "list")] == [waiting[1], own]
    assert [job["id"] for job in ask_json(ann, "jobs", "list", "--tenant", "root")] == []
    assert [row["tenant"] for row in ask_json(ann, "usage")] == ["ann"]
    assert ask_json(ann, "usage", "--tenant", "root") == []
    for words in (["show", others], ["show", waiting[0]], ["cancel", waiting[0]]):
        assert "There is no job" in ann.cli("jobs", *words).stderr
    assert ask_json(ann, "jobs", "cancel", waiting[1])["state"] == "cancelled"
    assert ask_json(root, "jobs", "show", waiting[0])["state"] == "queued"
    for words in (
        ["status"],
        ["keys", "list"],
        ["jobs", "cancel", "--tenant", "root"],
        ["jobs", "retry", own],
    ):
        assert "--admin" in ann.cli(*words).stderr
    assert "unknown or has been revoked" in ann.cli("usage", FABRIC_API_KEY="wrong").stderr


def test_a_flag_beats_a_variable_and_a_gateway_that_is_down_is_passed_over(rig, fleet):
    root, _ = fleet
    down = f"http://127.0.0.1:{free_port()}"
    assert down in root.cli("status", FABRIC_URL=down).stderr
    for words in (
        ["audit", "--redis", rig.url],
        ["--redis", rig.url, "audit"],
        ["audit", "--url", down, "--url", root.web.url],
        ["--url", f"{down},{root.web.url}/v1", "audit"],
        ["keys", "--url", root.web.url, "list"],
    ):
        assert len(json.loads(root.cli(*words, "--json", FABRIC_URL=down).stdout)) == 2


def test_a_change_passes_over_a_frozen_gateway_and_says_when_its_fate_is_unknown(rig):
    key = run(rig, "keys", "create", "root", "--admin")
    run(rig, "keys", "create", "ann")
    frozen, gateway = rig.gateway(), rig.gateway()
    frozen.freeze()
    root = Remote(rig, gateway, key)
    assert root.cli("keys", "rotate", "ann", FABRIC_URL=f"{frozen.url},{gateway.url}").returncode == 0
    frozen.kill()
    proxy = rig.proxy(gateway.port)
    proxy.swallow_reply(b"/rotate")
    lost = root.cli("keys", "rotate", "ann", FABRIC_URL=f"http://127.0.0.1:{proxy.port}")
    assert lost.returncode == 1 and "not known whether the change took effect" in lost.stderr


def test_no_new_name_is_a_dot_segment(rig, fleet):
    root, _ = fleet
    for arguments in [
        ("keys", "create", ".."),
        ("keys", "create", "bob", "--tenant", "."),
    ]:
        assert "cannot be `.` or `..`" in root.cli(*arguments).stderr
    for arguments in [("tenants", "set", "..", "--weight", 2), ("models", "set", ".", "--to", "m")]:
        assert "cannot be `.` or `..`" in rig.cli(*arguments).stderr
