"""`fabric doctor`, on real servers."""

import json
import re

import pytest

from tests.support import free_port, until
from tests.support.access import AclRedis
from tests.support.servers import AOF, RedisServer

pytestmark = pytest.mark.standalone

SOUND = (*AOF, "--maxmemory", "1gb")


def doctor(run, *args):
    """The messages that are not `ok`, by result. A busy machine's slow round trip is left out."""
    ran = run("doctor", "--json", *args)
    found = {}
    for row in json.loads(ran.out):
        if row["result"] != "ok" and "TTFT" not in row["message"]:
            found.setdefault(row["result"], []).append(row["message"])
    assert ran.status == ("fail" in found)
    return found


def test_a_sound_fabric_passes_with_one_line_for_each_check(rig, run):
    rig.use(RedisServer, *SOUND)
    engine = rig.engine(kind="llama.cpp")
    rig.worker(engine)
    args = ("--redis", rig.url, "--engine", engine.url, "--gateway", f"{rig.gateway().url}/v1")
    assert doctor(run, *args) == {}
    out = run("doctor", *args).out
    assert {line.split()[1] for line in out.splitlines()} == {"redis", "engine", "gateway"}
    assert "m can take over an answer" in out


@pytest.mark.parametrize(
    ("setting", "value", "result", "says"),
    [
        ("maxmemory-policy", "volatile-lru", "fail", "noeviction"),
        ("min-replicas-to-write", 1, "fail", "NOREPLICAS"),
        ("maxmemory", 1, "fail", "new jobs are refused"),
        ("appendonly", "no", "warn", "appendonly"),
        ("maxmemory", 0, "warn", "maxmemory"),
    ],
)
def test_it_names_a_setting_to_change(rig, run, setting, value, result, says):
    server = rig.use(RedisServer, *SOUND).client
    server.config_set(setting, value)
    [(found, [message])] = doctor(run, "--redis", f"{rig.url}?patience=0").items()
    assert found == result and says in message
    server.config_set("min-replicas-to-write", 0)


@pytest.mark.parametrize(
    ("denied", "result", "says"),
    [
        ("ssubscribe", "fail", "'ssubscribe'"),
        ("pubsub", "fail", "(?i)pubsub"),
        ("evalsha", "fail", "evalsha"),
        ("info", "warn", "INFO"),
    ],
)
def test_it_names_a_command_to_allow(rig, run, denied, result, says):
    server = rig.use(AclRedis, *SOUND, rules=f"~* &* +@all -{denied}")
    assert re.search(says, doctor(run, "--redis", rig.url)[result][0])
    server.url = f"redis://127.0.0.1:{server.port}"


def test_what_is_absent_fails_and_the_rest_is_still_checked(run):
    port = free_port()
    web = f"http://127.0.0.1:{port}"
    found = doctor(run, "--redis", f"redis://me:hunter2@127.0.0.1:{port}", "--engine", web, "--gateway", web)
    assert len(found["fail"]) == 3 and "hunter2" not in str(found)


def test_an_engines_key_and_capacity(rig, run):
    engine = rig.engine(api_key="hunter2")
    [message] = doctor(run, "--engine", engine.url)["fail"]
    assert "--header" in message
    [(result, [message])] = doctor(
        run, "--engine", engine.url, "--header", "Authorization: Bearer hunter2"
    ).items()
    assert result == "warn" and "--capacity" in message


def test_it_loads_only_a_model_that_is_named(rig, run):
    engine = rig.engine(kind="ollama", models=["a:latest", "b:latest"], load_time=0.01, continues=False)
    assert "--model" in doctor(run, "--engine", engine.url)["warn"][-1]
    assert "does not list" in doctor(run, "--engine", engine.url, "--model", "c")["fail"][0]
    assert engine.stats().loads == 0
    assert "b:latest cannot continue" in doctor(run, "--engine", engine.url, "--model", "b")["warn"][-1]
    assert engine.stats().loads == 1


def test_a_gateway_with_no_worker_with_keys_or_with_no_writable_redis(rig, run):
    url = rig.gateway("--redis", f"{rig.url}?patience=0").url
    assert "no models" in doctor(run, "--gateway", url)["warn"][0]
    rig.redis.client.config_set("min-replicas-to-write", 1)
    assert "/ready answers 503" in doctor(run, "--gateway", url)["fail"][0]
    rig.redis.client.config_set("min-replicas-to-write", 0)
    run("keys", "create", "k", "--redis", rig.url)
    until(lambda: "It asks for an API key" in run("doctor", "--gateway", url).out)
    assert "not as a gateway does" in doctor(run, "--gateway", f"{url}/elsewhere")["fail"][0]


@pytest.mark.parametrize(
    ("args", "says"),
    [
        (["--gateway", "localhost:8080"], "http://"),
        (["--gateway", "http://me:hunter2@127.0.0.1:1"], "login"),
        (["--gateway", "http://[::1"], "http://"),
        (["--engine", "gpu"], "http://"),
        (["--engine", "http://127.0.0.1:1", "--header", "hunter2"], "Name: value"),
        (["--model", "m"], "--engine"),
    ],
)
def test_a_mistake_is_one_line(run, args, says):
    line = run("doctor", *args).mistake
    assert says in line and "hunter2" not in line
