"""Who may call the admin routes, what they refuse, and how they are described."""

import re
from pathlib import Path

import httpx2
import jsonschema
import openapi_spec_validator
import pytest

from tests.gateway.web import DETACH, Web, chat, streamed, text
from tests.support import until
from tests.teams.users import run, serve


def operations(web, prefix):
    paths = web.get("/openapi.json").json["paths"]
    return [
        (m.upper(), path, paths[path][m]) for path in paths if path.startswith(prefix) for m in paths[path]
    ]


def test_the_description_is_valid_and_the_replies_fit_it(rig):
    serve(rig, "m")
    key = run(rig, "keys", "create", "root", "--admin", "--tokens-per-day", 999)
    run(rig, "models", "price", "m", "--input", 1)
    web = Web(rig, rig.gateway().port)
    description, root = web.get("/openapi.json").json, web.with_key(key)
    openapi_spec_validator.validate(description)
    assert all(declared["summary"] for *_, declared in operations(web, "/"))
    job, checked = root.post(streamed()).job, 0
    for method, path, declared in operations(web, ("/admin/v1", "/v1/account")):
        if method == "GET" and (content := declared["responses"]["200"]["content"].get("application/json")):
            reply = root.get(path.format(id=job)).json
            jsonschema.validate(reply, content["schema"] | {"components": description["components"]})
            checked += bool(reply)
    assert checked == 14


def test_the_manual_has_every_admin_route(rig):
    manual = (Path(__file__).parents[2] / "docs/admin-api.md").read_text()
    paths = {path for _, path, _ in operations(Web(rig, rig.gateway().port), ("/admin/v1", "/v1/account"))}
    assert [path for path in paths if f"{path.removeprefix('/admin/v1')}`" not in manual] == []


def test_every_admin_route_refuses_a_teams_key_and_no_key(rig):
    key = run(rig, "keys", "create", "ann")
    web = Web(rig, rig.gateway().port)
    for method, path, _ in operations(web, "/admin/v1"):
        calls = [
            who.post({}, path=re.sub(r"\{\w+\}", "ann", path), method=method)
            for who in (web, web.with_key(key))
        ]
        assert [call.status for call in calls] == [401, 403], path


def test_another_sites_page_is_refused_on_a_gateway_with_no_keys(rig):
    serve(rig, "m")
    web = Web(rig, rig.gateway("--cors-origin", "*").port)
    foreign = [
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site", "Origin": web.url},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": f"rebound.example:{web.port}"},
        {"Host": "rebound.example", "Origin": "http://rebound.example", "Sec-Fetch-Site": "same-origin"},
    ]
    for method, path, _ in operations(web, ("/admin/v1", "/v1/account")):
        for headers in foreign:
            call = web.post({"name": "x"}, headers, path=re.sub(r"\{\w+\}", "x", path), method=method)
            assert call.problem == (403, "forbidden"), (path, headers)
    engines = [web.get("/v1/sdk/fleet", headers).json["workers"][0]["engine"] for headers in ({}, *foreign)]
    assert engines[0] and not any(engines[1:])
    for headers in (
        {"Origin": web.url},
        {"Sec-Fetch-Site": "same-origin"},
        {"Host": "localhost"},
        {"Host": "[::1]:80"},
    ):
        assert web.get("/admin/v1/keys", headers).json == []

    key = web.post({"name": "root", "admin": True}, path="/admin/v1/keys").json["secret"]
    assert web.get("/admin/v1/keys").status == 401  # at once, on the gateway that made the key
    assert web.with_key(key).get("/admin/v1/keys", {"Host": "fabric.example"}).status == 200


def test_a_mistake_is_named_and_changes_nothing(rig):
    key = run(rig, "keys", "create", "root", "--admin")
    web = Web(rig, rig.gateway().port).with_key(key)
    for method, path, body, cause in [
        ("GET", "/jobs?state=asleep", None, "asleep"),
        ("GET", "/jobs?limit=0", None, "limit"),
        ("GET", "/jobs?tenat=x", None, "tenat"),
        ("GET", "/usage?by=colour", None, "colour"),
        ("GET", "/usage.csv?since=yesterday", None, "since"),
        ("POST", "/keys", {}, "name"),
        ("POST", "/keys", b"[]", "object"),
        ("POST", "/keys", {"name": "a\nb"}, "printable"),
        ("POST", "/keys", {"name": "a", "created": 0}, "created"),
        ("POST", "/keys", {"name": "a", "expires": 1e300}, "expires"),
        ("PATCH", "/keys/root", {"name": "other"}, "name"),
        ("PATCH", "/keys/root", {"defaults": [1]}, "defaults"),
        ("PATCH", "/keys/root", {"amdin": None}, "amdin"),
        ("PATCH", "/settings", {"shard": 1}, "shard"),
        ("PATCH", "/settings?shard=-1", {}, "shard"),
        ("PUT", "/config", {"tenants": {"a": {"max_job": 1}}}, "max_job"),
        ("PUT", "/config", {"tenants": []}, "tenants"),
    ]:
        call = web.post(body, path=f"/admin/v1{path}", method=method)
        assert call.problem == (400, "invalid_request") and cause in call.json["error"]["message"], path
    assert len(web.get("/admin/v1/audit").json) == 1


@pytest.mark.parametrize("kind", ["vllm", "llama.cpp"])
def test_an_answer_that_is_moved_is_the_same_answer(rig, kind):
    engine = serve(rig, "m", kind=kind)
    engine.inject("hold", after=10, when="story")
    web, request = Web(rig, rig.gateway().port), chat("story", max_tokens=30, temperature=0)
    call = web.start(request | {"stream": True}, DETACH)
    events, other = call.take(5), serve(rig, "m", kind=kind)
    until(lambda: web.post(None, path=f"/admin/v1/jobs/{call.job}/move").status == 200)  # after its probe
    assert text(events + call.events) == web.post(request).json["choices"][0]["message"]["content"]
    job = web.get(f"/admin/v1/jobs/{call.job}").json
    assert (job["worker"], job["setbacks"][0]["reason"]) == (other.worker.name, "an operator moved it")


def test_a_reply_is_shared_only_by_those_who_ask_for_that_and_may_see_it(rig):
    serve(rig, "m")
    keys = [run(rig, "keys", "create", *words) for words in (["root", "--admin"], ["ann"], ["bob"])]
    root, ann, bob = map(Web(rig, rig.gateway().port).with_key, keys)
    recent = {"Cache-Control": "max-age=60"}

    def jobs(who, headers, prefix="/v1/account"):
        return {job["id"] for job in who.get(f"{prefix}/jobs", headers).json}

    first = ann.post(chat()).job
    assert (jobs(ann, recent), jobs(bob, recent), jobs(root, recent, "/admin/v1")) == (
        {first},
        set(),
        {first},
    )
    second = ann.post(chat()).job
    assert (jobs(ann, recent), jobs(ann, {})) == ({first}, {first, second})
    assert ann.get("/admin/v1/jobs", recent).status == 403
    root.post({"weight": 2}, path="/admin/v1/tenants/ann", method="PATCH")
    assert jobs(ann, recent) == {first, second}


def test_null_puts_a_setting_back_to_its_default(rig):
    run(rig, "configure", "--caller-grace", 5, "--history", 7)
    reply = httpx2.patch(f"{rig.gateway().url}/admin/v1/settings", json={"caller_grace": None}, timeout=None)
    assert [(shard["caller_grace"], shard["history"]) for shard in reply.json()] == [(30, 7)]
