"""A team's client, which has a gateway's URL and a key."""

import asyncio
import json
import ssl
import sys

import msgspec
import pytest
import trustme

import fabric
from fabric.sdk import wire
from fabric.sdk.gateways import Gateways
from fabric.testing import read
from tests.gateway.web import form
from tests.support import free_port, until
from tests.support.rig import Rig
from tests.teams.users import run

KEYS = {
    "admin": ["--admin"],
    "acme": ["--default", "priority=-5", "--max-priority", 0, "--max-timeout", 500],
    "other": [],
    "only-m": ["--model", "m"],
    "only-name": ["--model", "chat"],
    "slow": ["--requests-per-minute", 1],
    "two": ["--max-jobs", 2],
    "spent": ["--tokens-per-day", 1],
}
PIPELINE = "from fabric.pipeline import Model, Pipeline\nask = Pipeline().add('answer', Model('m'))\n"


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("keys"))
    try:
        rig.sim = rig.engine(models=["m", "secret"], pace=0)
        rig.worker(rig.sim, "--name", "10.0.0.7:8000", "--capacity", 4, "--route", "/speak")
        run(rig, "models", "set", "chat", "--to", "secret")
        rig.keys = {name: run(rig, "keys", "create", name, *flags) for name, flags in KEYS.items()}
        (rig.folder / "mine.py").write_text(PIPELINE)
        rig.front = rig.gateway("--pipeline", "ask=mine:ask")
        yield rig
        assert "Traceback" not in rig.front.log
    finally:
        rig.close(check_leaks=True)


@pytest.fixture
def team(pool, engine):
    return lambda name: pool.own(fabric.Client(pool.front.url, api_key=pool.keys[name]))


@pytest.mark.parametrize("key", ["fk-hunter2", ""])
def test_a_wrong_key_is_refused_as_a_wrong_redis_login_is(pool, key):
    with fabric.Client(pool.front.url, api_key=key) as client, pytest.raises(fabric.BusUnavailable) as caught:
        client.generate("hi", model="m")
    assert caught.value.code == "invalid_api_key"
    assert "hunter2" not in str(caught.value)


def test_an_argument_wins_over_fabric_url_and_that_over_redis(pool, engine, monkeypatch):
    monkeypatch.setenv("FABRIC_REDIS_URL", pool.url)
    monkeypatch.setenv("FABRIC_URL", f"http://127.0.0.1:{free_port()}, {pool.front.url}/v1/")
    monkeypatch.setenv("FABRIC_API_KEY", pool.keys["acme"])
    for arguments, tenant in [
        ({}, "acme"),
        ({"api_key": pool.keys["other"]}, "other"),
        ({"url": pool.url}, "mine"),
    ]:
        with fabric.Client(**arguments) as client:
            assert client.submit("hi", model="m", tenant="mine").status().tenant == tenant


async def test_a_job_is_invisible_to_other_tenants(pool, team, engine):
    engine.inject("hold", after=1)
    with team("acme").stream("hi", model="m") as stream:
        job = team("other").job(stream.job_id)
        for use in (job.status, job.result, job.stream, job.cancel):
            with pytest.raises(fabric.JobNotFound) as caught:
                use()
            assert caught.value.job_id == job.id
        async with Gateways(pool.front.url, pool.keys["other"]) as gateways:
            await gateways.call("POST", wire.LEAVE, json=[wire.CallerLeave(job.id[-32:], job.id)])
            with pytest.raises(fabric.JobNotFound):
                await gateways.call("POST", f"{wire.JOBS}/{job.id}/touch")
        until(lambda: engine.stats().held)
        engine.release()
        assert read(stream.result().text).tokens == 16


def test_a_job_goes_on_while_another_caller_with_its_idempotency_key_stays(team, engine):
    engine.inject("hold", after=1)
    leaving = team("acme")
    first, second = (each.stream("hi", model="m", idempotency_key=" é\n") for each in (leaving, team("acme")))
    assert first.job_id == second.job_id
    until(lambda: engine.stats().held)
    leaving.close()
    assert team("acme").job(second.job_id).status().state == "running"
    second.close()
    until(lambda: engine.stats().aborted, timeout=20)


def test_a_keys_defaults_and_limits_apply(team):
    client = team("acme")
    assert [client.submit("hi", model="m", priority=p).status().priority for p in (None, 0)] == [-5, 0]
    for option in {"priority": 1}, {"timeout": 501}:
        with pytest.raises(fabric.InvalidRequest, match="highest") as caught:
            client.generate("hi", model="m", **option)
        assert caught.value.code == "forbidden"


SECRET = {"model": "secret"}


@pytest.mark.parametrize("route", ["/speak", "/tokenize", "/v1/chat/completions"])
@pytest.mark.parametrize(
    "body, content_type",
    [
        (SECRET, None),
        ({"model": "m", "Model": "secret"}, None),
        (b"\xef\xbb\xbf" + json.dumps(SECRET).encode(), "audio/wav"),
        (json.dumps(SECRET).encode("utf-16"), None),
        (json.dumps(SECRET).encode() + b" and more", None),
        (b"a=1&model=secret", "application/x-www-form-urlencoded"),
        (form(model=b"secret")[0], form()[1]["Content-Type"]),
    ],
)
def test_a_body_cannot_name_a_model_that_the_key_may_not_use(team, engine, route, body, content_type):
    with pytest.raises(fabric.InvalidRequest, match=r"may not use|lower case|Bad JSON"):
        team("only-m").request(route, body, model="m", content_type=content_type)
    assert engine.requests() == []


def test_a_limited_key_may_send_any_other_body(team, engine):
    engine.reply(b"ok", content_type="text/plain", times=2)
    for body in b"{\x01\xff", {"model": "m"}:
        assert team("only-m").request("/speak", body) == b"ok"
    with pytest.raises(fabric.InvalidRequest, match="may not use"):
        team("only-m").submit("hi", model="not-yet")


def test_a_team_sees_only_the_workers_offer(pool, team):
    team("other").generate("hi", model="m")
    (whole,) = until(lambda: [worker for worker in team("admin").workers() if worker.requests])
    assert (whole.name, bool(whole.engine)) == ("10.0.0.7:8000", True)
    for name, models in ("only-m", ("m",)), ("only-name", ("chat",)):
        client = team(name)
        (worker,) = client.workers()
        assert (worker.models, worker.capacity, worker.requests, worker.engine) == (models, 4, 0, "")
        shown = msgspec.json.encode(worker).decode()
        assert "secret" not in shown and whole.name not in shown
        assert client.available(models[0]) and not client.available("secret")
        assert [result.attempts for result in client.map(["ab"])] == [1]


def test_a_model_name_is_available_on_redis_too(pool):
    with fabric.Client(pool.url) as client:
        assert client.available("chat") and not client.available("chat", requires="tpu")


def test_limits_are_a_full_queue(team):
    for name, code in ("slow", "rate_limit_exceeded"), ("spent", "insufficient_quota"):
        client = team(name)
        client.generate("hi", model="m")
        with pytest.raises(fabric.QueueFull) as caught:
            client.generate("hi", model="m")
        assert (caught.value.code, caught.value.retry_after > 0) == (code, True)


def test_a_map_waits_out_429s(team, engine):
    prompts = [f"prompt {n};" for n in range(20)]
    results = team("two").map(prompts, model="m")
    assert all(read(result.text).answers(prompt) for result, prompt in zip(results, prompts, strict=True))
    assert engine.stats().requests == len(prompts)


def test_pipelines_run_in_the_callers_process_or_in_the_gateway(team):
    client, pipeline = team("acme"), {}
    exec(PIPELINE, pipeline)
    text = pipeline["ask"].run({"text": "hi"}, client=client).text
    assert read(text).answers("hi")
    for result in client.generate("hi", model="ask"), client.stream("hi", model="ask").result():
        assert (read(result.text).answers("hi"), result.model, result.usage.output_tokens) == (
            True,
            "ask",
            16,
        )


async def test_https_by_name_and_a_cancel_at_exit(pool, engine, tmp_path):
    """The name is looked up again at exit, when Python starts no more threads."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("localhost").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")

    async def pump(reader, writer):
        try:
            while data := await reader.read(2**16):
                writer.write(data)
        except OSError:
            pass
        finally:
            writer.close()

    async def terminate_tls(requests, to_client):
        replies, to_gateway = await asyncio.open_connection("127.0.0.1", pool.front.port)
        await asyncio.gather(pump(requests, to_gateway), pump(replies, to_client))

    engine.inject("hold", after=2)
    code = """if True:
        import fabric
        chunks = iter(fabric.stream("hi", model="m"))
        next(chunks)
        (session,) = fabric.sdk.default.client.portal.client._sessions._by_loop.values()
        session._gateways._http.connector.clear_dns_cache()
    """
    async with await asyncio.start_server(terminate_tls, "127.0.0.1", port := free_port(), ssl=context):
        url = f"https://localhost:{port}"
        async with fabric.AsyncClient(url, api_key=pool.keys["acme"]) as untrusting:
            assert not await untrusting.available()
        env = {
            "FABRIC_URL": url,
            "FABRIC_API_KEY": pool.keys["acme"],
            "SSL_CERT_FILE": str(tmp_path / "ca.pem"),
        }
        script = pool.process(sys.executable, "-c", code, env=env)
        assert (await asyncio.to_thread(script.wait), script.log) == (0, "")
    until(lambda: engine.stats().aborted, timeout=20)
