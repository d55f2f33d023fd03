"""Keys, tenants and limits, with two gateways on one fabric."""

import asyncio
import functools
import json

import pytest

from fabric.bus.api_keys import ApiKey, ApiKeys
from fabric.core.session import Session
from fabric.gateway.auth import Grant
from fabric.protocol.routes import STANDARD
from fabric.testing import read
from tests.gateway.web import ASYNC, DETACH, Web, chat, form, streamed, text
from tests.support import until

SITE = {"engine": {"models": ["m", "secret-model"]}, "gateway": ["--cors-origin", "*"]}
UNAUTHORIZED = (401, "invalid_api_key")


def create(rig, *arguments):
    made = rig.cli("keys", "create", *arguments)
    assert made.returncode == 0, made.stderr
    [key] = made.stdout.splitlines()
    return key


@pytest.fixture(scope="module")
def keys(shared):
    made = {name: create(shared.rig, name) for name in ("ann", "bob")}
    until(lambda: shared.web.get("/v1/models").status == 401)
    return made


@pytest.fixture(scope="module")
def second(shared, keys):
    return shared.another_gateway()[1]


@pytest.fixture
def ann(web, keys):
    return web.with_key(keys["ann"])


@pytest.fixture
def bob(web, keys):
    return web.with_key(keys["bob"])


def test_a_key_is_a_bearer_token_or_x_api_key(site, web, engine, keys):
    key = keys["ann"]
    for headers in (
        {"Authorization": f"bearer {key}"},
        {"x-api-key": key},
        {"Authorization": "Bearer -", "X-Api-Key": key},
    ):
        assert web.post(chat(), headers).status == 200
        assert key not in repr(engine.requests()[-1])
    for wrong in ["", "Bearer", f"Bearer {key[:-1]}", f"Basic {key}", key, "Bearer ann", b"Bearer \xff"]:
        reply = web.post(chat(), {"Authorization": wrong})
        assert (reply.problem, reply.headers["WWW-Authenticate"]) == (UNAUTHORIZED, "Bearer")
    assert key[:-1] not in site.gateway.log + site.worker.log


def test_every_v1_route_needs_a_key_and_the_probes_do_not(web, ann):
    job = ann.post(streamed(), DETACH).job
    for path in STANDARD:
        assert web.post(chat(), path=path).status == 401
    for path in "models", "models/m", f"jobs/{job}", f"jobs/{job}/stream", "anything":
        assert web.get(f"/v1/{path}").problem == UNAUTHORIZED
    assert web.delete(f"/v1/jobs/{job}").problem == UNAUTHORIZED
    assert [web.get(path).status for path in ("/health", "/ready", "/metrics")] == [200] * 3
    assert web.post(None, {"Origin": "https://app.example"}, method="OPTIONS").status == 204


@pytest.mark.standalone
def test_keys_are_random_and_are_neither_stored_nor_shown_again(site, keys):
    assert keys["ann"] != keys["bob"] and len(keys["ann"]) > 40
    redis = site.rig.redis.client
    redis.config_set("rdbcompression", "no")
    redis.save()
    stored = (site.rig.redis.folder / "dump.rdb").read_bytes()
    listed = site.rig.cli("keys", "list").stdout
    assert b"name:ann" in stored and "tenant=ann" in listed
    assert keys["ann"][3:].encode() not in stored and keys["ann"][3:] not in listed


def test_a_stream_url_reads_its_own_job_and_nothing_else(web, second, ann):
    first, other = (ann.post(streamed(), ASYNC).json for _ in range(2))
    assert read(text(second.get(first["stream_url"]).events)).tokens == 8
    path, query = first["stream_url"].split("?")
    ticket = query.partition("=")[2]
    assert web.get(f"/v1/jobs/{other['id']}/stream?{query}").problem == UNAUTHORIZED
    assert web.get(f"{path}?{query[:-1]}").problem == UNAUTHORIZED
    assert web.get(f"/v1/jobs/{first['id']}?{query}").problem == UNAUTHORIZED
    assert web.delete(f"/v1/jobs/{first['id']}?{query}").problem == UNAUTHORIZED
    assert web.with_key(ticket).get("/v1/models").problem == UNAUTHORIZED


def test_a_repeated_async_request_gets_a_stream_url_that_works(web, second, ann, keys):
    headers = {"Idempotency-Key": "again"}
    job = ann.post(streamed(), headers).job
    again = second.with_key(keys["ann"]).post(streamed(), headers | ASYNC)
    assert again.job == job
    assert read(text(web.get(again.json["stream_url"]).events)).tokens == 8


def test_a_tenant_cannot_read_or_cancel_anothers_job(site, web, engine, ann, bob):
    engine.inject("hold", after=1)
    job = ann.post(streamed(), ASYNC | {"X-Fabric-Tenant": "bob"}).job
    posing = {"X-Fabric-Tenant": "ann"}
    absent = bob.get(f"/v1/jobs/job-0-{'0' * 32}")
    for reply in bob.get(f"/v1/jobs/{job}", posing), bob.follow(job), bob.delete(f"/v1/jobs/{job}"):
        assert (reply.status, reply.body) == (404, absent.body)

    colleague = web.with_key(create(site.rig, "ann's colleague", "--tenant", "ann"))
    assert colleague.get(f"/v1/jobs/{job}").json["tenant"] == "ann"
    engine.release()
    assert read(text(colleague.follow(job).events)).tokens == 8


def test_tenants_idempotency_keys_do_not_collide(ann, bob):
    headers = {"Idempotency-Key": "1", "X-Fabric-Tenant": "ann"}
    hers, his = ann.post(chat(), headers), bob.post(chat("another"), headers)
    assert (hers.status, his.status) == (200, 200)
    assert hers.job != his.job
    assert ann.post(chat(), headers).body == hers.body


def test_a_key_gives_defaults_and_a_highest_priority(site, web, keys):
    flags = ["--default", "priority=-5", "--default", "keep=60", "--max-priority", -1]
    client = web.with_key(create(site.rig, "modest", *flags))

    def priority(headers):
        return client.get(f"/v1/jobs/{client.post(chat(), headers).job}").json["priority"]

    assert (priority({}), priority({"X-Fabric-Priority": "-1"})) == (-5, -1)
    assert client.post(chat(), {"X-Fabric-Priority": "0"}).problem == (403, "forbidden")
    assert client.post(chat(), {"X-Fabric-Replicas": "1"}).problem == (403, "forbidden")


def test_a_key_bounds_how_long_its_jobs_last_and_are_kept(site, web, engine, keys):
    client = web.with_key(create(site.rig, "brief", "--max-timeout", 1, "--max-keep", 1))
    for option in "Timeout", "Keep":
        assert client.post(chat(), {f"X-Fabric-{option}": "1.5"}).problem == (403, "forbidden")

    engine.inject("hold", times=None)
    kept = [client.post(chat(), ASYNC).job, client.post(chat(), ASYNC | {"X-Fabric-Keep": "1"}).job]
    attached = client.post(chat(), {"Idempotency-Key": "brief"})
    assert attached.problem == (504, "job_timeout")
    until(lambda: all(client.get(f"/v1/jobs/{job}").status == 404 for job in [*kept, attached.job]))


def test_a_keys_longest_times_lengthen_nothing():
    grant = Grant(ApiKey(name="k", tenant="k", max_timeout=7200, max_keep=60))
    attached, detached = grant.options({}, detached=False), grant.options({}, detached=True)
    assert (attached.timeout, attached.keep, detached.timeout, detached.keep) == (3600, 0, 7200, 60)


def test_a_key_limits_the_models_that_it_can_use_and_see(site, web, keys):
    client = web.with_key(create(site.rig, "narrow", "--model", "m"))
    assert client.post(chat()).status == 200
    assert client.post({"messages": chat()["messages"]}).json["model"] == "m"
    assert [model["id"] for model in client.get("/v1/models").json["data"]] == ["m"]
    assert client.get("/v1/models/secret-model").status == 404
    assert client.post(chat(model="secret-model")).problem == (403, "forbidden")
    assert client.post(*form(model=b"secret-model"), path="/v1/audio/transcriptions").status == 403
    assert client.post(b'{"model": "m", "model": "secret-model"}').status == 403
    assert client.post(chat(Model="secret-model")).status == 400  # Ollama reads names in any case
    assert b"secret-model" not in client.post(chat(model="other")).body


def test_a_model_that_nobody_serves_is_pointed_out(site, keys):
    made = site.rig.cli("keys", "create", "typo", "--model", "m", "--model", "m,e")
    [warning] = made.stderr.splitlines()
    assert "'m,e'" in warning and made.stdout.startswith("fk-")


def test_requests_per_minute_are_counted_across_gateways(site, web, second, ann):
    key = create(site.rig, "slow", "--requests-per-minute", 5)
    calls = [gateway.with_key(key).start(chat()) for gateway in [web, second] * 6]
    assert sorted(call.status for call in calls) == [200] * 5 + [429] * 7
    refused = next(call for call in calls if call.status == 429)
    assert refused.problem == (429, "rate_limit_exceeded")
    assert 1 <= int(refused.headers["Retry-After"]) <= 60
    assert ann.post(chat()).status == 200


async def test_a_spent_rate_comes_back_when_it_says(site):
    async with Session(site.rig.url) as caller:
        spend = functools.partial(ApiKeys(caller.bus).spend, [("key", "brief", 2)], window=0.2)
        for _ in range(3):
            counted = True
            while counted:
                counted, [(_, wait)] = await spend()
            await asyncio.sleep(wait + 0.002)
            assert (await spend())[0]


def test_concurrent_jobs_are_counted_across_gateways(site, web, second, engine, ann):
    key = create(site.rig, "two at once", "--max-jobs", 2)
    here, there = web.with_key(key), second.with_key(key)
    engine.inject("hold", after=1, times=2)
    attached, _ = here.start(streamed()), there.post(chat(), ASYNC)
    site.held(2)
    for client in here, there:
        assert client.post(chat()).problem == (429, "queue_full")
    assert ann.post(chat()).status == 200
    attached.close()
    until(lambda: there.post(chat()).status == 200)


def test_list_shows_each_keys_settings(site, keys):
    create(site.rig, "listed", "--tenant", "t", "--model", "m", "--rpm", 7, "--default", "Queue-Timeout=5")
    [key] = (
        key for key in json.loads(site.rig.cli("keys", "list", "--json").stdout) if key["name"] == "listed"
    )
    assert (key["tenant"], key["models"], key["requests_per_minute"]) == ("t", ["m"], 7)
    assert key["defaults"] == {"queue_timeout": "5"}


@pytest.mark.parametrize(
    "arguments",
    [
        ["create", "ann"],
        ["create", ""],
        ["create", "a\x1b[2Jb"],
        ["create", "x", "--max-jobs", "0"],
        ["create", "x", "--default", "timeout"],
        ["create", "x", "--default", "timeout=soon"],
        ["create", "x", "--default", "tenant=bob"],
        ["create", "x", "--default", "priority=2", "--max-priority", "1"],
        ["create", "x", "--default", "keep=2", "--max-keep", "1"],
        ["create", "x", "--max-timeout", "nan"],
        ["revoke", "x"],
    ],
    ids=repr,
)
def test_a_mistake_gives_one_line_and_no_key(site, keys, arguments):
    ended = site.rig.cli("keys", *arguments)
    assert (ended.returncode, ended.stdout, ended.stderr.count("\n")) == (1, "", 1)


def test_the_first_key_locks_every_gateway_for_good(own_site):
    site = own_site()
    rig, web = site.rig, site.web
    assert web.with_key("anything").post(chat()).status == 200
    holder = web.with_key(create(rig, "only"))
    until(lambda: web.post(chat()).status == 401)
    assert holder.post(chat()).status == 200

    assert rig.cli("keys", "revoke", "only").returncode == 0
    until(lambda: holder.post(chat()).status == 401)
    assert web.post(chat()).status == 401
    assert site.another_gateway("--no-auth")[1].post(chat()).status == 401


@pytest.mark.standalone
def test_a_redis_that_loses_its_keys_opens_nothing(rig):
    key = create(rig, "only")
    web = Web(rig, rig.gateway().port)
    assert web.with_key(key).get("/v1/models").status == 200
    rig.redis.client.flushall()
    until(lambda: web.with_key(key).get("/v1/models").status == 401)
    assert web.get("/v1/models").status == 401


def test_beyond_loopback_it_needs_a_key_or_no_auth(rig):
    everywhere = ["--host", "0.0.0.0"]
    refused = rig.cli("gateway", "--port", 0, *everywhere)
    [line] = refused.stderr.splitlines()
    assert refused.returncode == 1
    assert "--no-auth" in line and "fabric keys create" in line

    told = rig.gateway(*everywhere, "--no-auth")
    assert Web(rig, told.port).get("/v1/models").status == 200
    told.close()
    create(rig, "first")
    assert Web(rig, rig.gateway(*everywhere).port).get("/v1/models").status == 401
