"""A key's life: changes, rotation, expiry, admin rights, and the audit log of it all."""

import asyncio
import itertools
import time

from fabric.bus.api_keys import ApiKey, ApiKeys
from fabric.core.operator import Operator
from tests.gateway.web import Web
from tests.support import until
from tests.teams.users import Load, ask_json, chat, client, run, serve, status_of


def test_a_rotation_under_load_fails_no_request(rig):
    serve(rig, "m", pace=0)
    old, gateways = run(rig, "keys", "create", "ann"), [rig.gateway(), rig.gateway()]
    apis = [client(rig, gateway, old) for gateway in gateways]
    turns = itertools.cycle([0, 1])
    with Load(lambda: chat(apis[next(turns)]).model) as load:
        load.sample(10)
        new = run(rig, "keys", "rotate", "ann", "--overlap", 3600)
        assert status_of(client(rig, rig.gateway(), old)) == 200  # on a gateway that has not cached it
        load.sample(30)
        retired, apis = apis[0], [client(rig, gateway, new) for gateway in gateways]
        load.sample(30)
        run(rig, "keys", "update", "ann", "--max-priority", 0)
        until(lambda: status_of(retired, extra_headers={"X-Fabric-Priority": "1"}) == 403)
    [row] = ask_json(rig, "usage", "--by", "key")
    assert row["key"] == "ann" and row["requests"] > len(load.results)

    newest = client(rig, gateways[0], run(rig, "keys", "rotate", "ann", "--overlap", 0.5))
    until(lambda: status_of(retired) == status_of(apis[0]) == 401)
    assert status_of(newest) == 200
    run(rig, "keys", "revoke", "ann")
    assert rig.redis.client.hkeys("fabric:1:{keys}:table") == [b"salt"]


def test_a_key_expires_can_be_extended_and_shows_its_last_use(rig):
    serve(rig, "m")
    api = client(rig, gateway := rig.gateway(), run(rig, "keys", "create", "ann", "--expires", "30d"))
    [key] = ask_json(rig, "keys", "list")
    assert key["last_used"] is None and abs(key["expires"] - time.time() - 30 * 86_400) < 600
    assert "last-used=never" in run(rig, "keys", "list")
    began = time.time()
    until(lambda: chat(api) and ask_json(rig, "keys", "list")[0]["last_used"])
    assert began - 1 <= ask_json(rig, "keys", "list")[0]["last_used"] <= time.time() + 1

    run(rig, "keys", "update", "ann", "--expires", "1s")
    until(lambda: status_of(api) == 401)
    assert b"expired" in Web(rig, gateway.port).with_key(api.api_key).get("/v1/models").body
    run(rig, "keys", "update", "ann", "--unset", "expires")
    until(lambda: status_of(api) == 200)


def test_an_update_changes_only_what_it_names(rig):
    flags = "--max-jobs", 2, "--default", "timeout=9", "--requires", "eu, gpu", "--admin"
    run(rig, "keys", "create", "ann", *flags)
    [before] = ask_json(rig, "keys", "list")
    assert before["requires"] == ["eu", "gpu"]
    flags = "--default", "hold=true", "--tpm", 5, "--unset", "max-jobs", "--no-admin"
    run(rig, "keys", "update", "ann", *flags)
    changes = {
        "defaults": {"timeout": "9", "hold": "true"},
        "tokens_per_minute": 5,
        "max_jobs": None,
        "admin": False,
        "spent": {"minute": 0, "day": 0, "month": 0},
    }
    assert ask_json(rig, "keys", "list") == [before | changes]
    assert run(rig, "keys", "update", "ann", "--tpm", 5) == "No changes."


async def test_changes_at_the_same_moment_all_hold(stage):
    operator, keys = Operator(stage.session, "test"), ApiKeys(stage.session.bus)
    await asyncio.gather(*(keys.create(ApiKey(name=name, tenant="t")) for name in "abc"))
    limits = {"max_jobs": 1, "max_bytes": 2, "tokens_per_day": 3, "tokens_per_month": 4}
    secret, *_ = await asyncio.gather(
        keys.rotate("a", 0),
        *(operator.update_key("a", {name: value}) for name, value in limits.items()),
        *(operator.update("tenants", "t", {name: value}) for name, value in limits.items()),
    )
    await stage.session.models()
    for changed in ((await keys.find(secret)).key, (await stage.session.config()).tenants["t"]):
        assert {name: getattr(changed, name) for name in limits} == limits
    assert [key.name for key in await keys.all()] == ["a", "b", "c"]


def test_an_admin_key_steers_the_fleet_and_each_change_says_who_made_it(rig):
    serve(rig, "m", "--name", "gpu/1")
    web = Web(rig, rig.gateway().port)
    assert web.get("/admin/v1/status").json.keys() == ask_json(rig, "status").keys()
    drain = "/admin/v1/workers/gpu/1/drain"
    assert web.post(None, {"Origin": "https://example.com"}, path=drain, method="PUT").problem == (
        403,
        "forbidden",
    )

    secrets = [
        rig.cli("keys", "create", *words, env={"FABRIC_OPERATOR": "ops"}).stdout.strip()
        for words in (["root", "--admin"], ["ann"])
    ]
    root, ann = map(web.with_key, secrets)
    until(lambda: web.get("/admin/v1/status").status == 401)
    job = ann.post({"model": "m", "messages": [{"role": "user", "content": "hi"}]}).job
    calls = [
        ("GET", "/admin/v1/status", None, 200),
        ("GET", f"/admin/v1/jobs/{job}", None, 200),
        ("PUT", "/admin/v1/models/chat", {"to": {"m": 1}}, 200),
        ("PUT", "/admin/v1/models/chat", {"to": {"nothing": 1}}, 400),
        ("PUT", "/admin/v1/models/chat", b"[", 400),
        ("DELETE", "/admin/v1/models/chat", None, 200),
        ("PUT", drain, None, 204),
    ]
    for method, path, body, status in calls:
        assert [who.post(body, path=path, method=method).status for who in (ann, root)] == [403, status], path
    assert rig.fleet().workers[0].state == "draining"
    run(rig, "drain", "gpu/1", "--undo")
    run(rig, "tenants", "set", "ann", "--weight", 2)
    run(rig, "tenants", "set", "ann", "--weight", 3)

    log = ask_json(rig, "audit")[::-1]
    assert [(entry["action"], entry["kind"], entry["name"]) for entry in log] == [
        ("create", "key", "root"),
        ("create", "key", "ann"),
        ("create", "model name", "chat"),
        ("remove", "model name", "chat"),
        ("drain", "worker", "gpu/1"),
        ("undrain", "worker", "gpu/1"),
        ("create", "tenant", "ann"),
        ("update", "tenant", "ann"),
    ]
    assert [entry["who"] for entry in log[:5]] == ["ops"] * 2 + ["key root"] * 3 and "@" in log[5]["who"]
    assert log[-1]["changes"] == {"weight": [2, 3]} and "weight: 2 -> 3" in run(rig, "audit")
    assert not any(secret in str(log) for secret in secrets)
