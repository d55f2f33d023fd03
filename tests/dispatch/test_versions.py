"""A shard keeps out scripts older than its `min_version`, and releases read each other's settings."""

import json
from importlib import metadata

import pytest

from fabric.bus import admin, consumer, producer, scripts, versions
from fabric.bus.versions import SCRIPT_VERSION, UpgradeRequired
from fabric.cli import status
from fabric.core.session import Session
from fabric.errors import BusUnavailable, InvalidRequest
from fabric.jobs import JobOptions, Request
from fabric.protocol import routes
from tests.gateway.web import Web, chat
from tests.support.stage import submission

SETTINGS_OF_0_1_0 = {
    "policy",
    "warm_wait",
    "max_yields",
    "max_queued",
    "max_lanes",
    "caller_grace",
    "model_memory",
}


async def test_an_outdated_process_is_told_to_upgrade_and_writes_nothing(rig, stage):
    worker, job = await stage.worker(), await stage.submit()
    attempt, _ = await worker.start(job)
    redis, anchor = rig.redis.client, f"{stage.shard.prefix}shard"
    redis.hset(anchor, "min_version", SCRIPT_VERSION + 1)
    before = {key: redis.dump(key) for key in redis.keys("*")}
    async with Session(rig.url) as newcomer:
        for call in (
            producer.submit(newcomer.bus.shard(0), "", [submission()]),
            producer.submit(stage.shard, "", [submission()]),
            worker.flush(job, attempt, 0, b"text"),
            worker.jobs(),
            producer.sweep(stage.shard),
            producer.cancel(stage.shard, job, "no"),
            consumer.depart(stage.shard, worker.id),
            stage.session.configure(min_version=1),
        ):
            with pytest.raises(
                UpgradeRequired, match=f"version {SCRIPT_VERSION + 1} or later.*Upgrade"
            ) as error:
                await call
            assert not isinstance(error.value, BusUnavailable)
    assert {key: redis.dump(key) for key in redis.keys("*")} == before
    redis.hdel(anchor, "min_version")


async def test_an_operator_sets_the_minimum_no_higher_than_their_own_version(rig, stage):
    assert (await stage.session.configure()).min_version == 1
    with pytest.raises(InvalidRequest, match="min_version"):
        await stage.session.configure(min_version=SCRIPT_VERSION + 1)
    settings = await stage.session.configure(min_version=SCRIPT_VERSION, max_yields=7)
    assert (settings.min_version, settings.max_yields) == (SCRIPT_VERSION, 7)
    assert (await stage.session.fleet()).shards[0].settings == settings
    await stage.submit()
    assert (await stage.session.configure(min_version=1)).min_version == 1


async def test_a_release_that_needs_it_raises_the_minimum_itself(stage, monkeypatch):
    monkeypatch.setattr(versions, "OLDEST_COMPATIBLE", SCRIPT_VERSION)
    await stage.shard.run(scripts.Script("sweep"), {})
    assert (await stage.session.configure()).min_version == SCRIPT_VERSION


async def test_settings_stay_readable_to_earlier_and_later_releases(rig, stage):
    redis, anchor = rig.redis.client, f"{stage.shard.prefix}shard"
    settings = await stage.session.configure()
    await stage.session.configure(**{name: getattr(settings, name) for name in settings.__struct_fields__})
    assert json.loads(redis.hget(anchor, "settings")).keys() == SETTINGS_OF_0_1_0
    redis.hset(anchor, mapping={"settings": '{"max_yields": 9, "later": 1}', "later_still": "true"})
    assert (await admin.snapshot(stage.shard))[0].settings.max_yields == 9
    redis.hdel(anchor, "settings", "later_still")


async def test_status_shows_versions_what_resumes_and_weights_that_differ(rig, stage):
    resumes = {"m": {"text": "yes", "reasoning": "no", "json": "best-effort", "token_ids": "yes"}}
    await stage.worker("new", models=("m", "n"), resumes=resumes, weights={"m": "base", "n": "same"})
    await stage.worker("other", models=("m", "n"), weights={"m": "tuned", "n": "same"})
    old = await stage.worker("old")
    profiles = f"{stage.shard.prefix}profiles"
    profile = json.loads(rig.redis.client.hget(profiles, old.id))
    del profile["version"], profile["script_version"]
    rig.redis.client.hset(profiles, old.id, json.dumps(profile))

    _, new, old, other = (line.text for line in status._workers(await stage.session.fleet()))
    assert f" {metadata.version('inference-fabric')}/{SCRIPT_VERSION} " in new and " 0.1.0/1 " in old
    assert new.endswith("m (continues text+json?+token_ids; weights base), n (continues)")
    assert other.endswith("m (continues; weights tuned), n (continues)")


async def test_running_processes_that_become_outdated_say_so(rig):
    worker, web = rig.worker(rig.engine()), Web(rig, rig.gateway().port)
    async with Session(rig.url) as session:
        feed = await session.call(Request(routes.CHAT, b"{}", "m"), JobOptions(requires=("nobody",)))
        anchor = session.bus.shard(0).key("shard")
        rig.redis.client.hset(anchor, "min_version", SCRIPT_VERSION + 1)
        with pytest.raises(UpgradeRequired, match="Upgrade inference-fabric"):
            await feed.read()
    assert web.post(chat()).problem == (503, "upgrade_required")
    assert worker.wait() == 1
    assert "Upgrade inference-fabric" in worker.log and "Traceback" not in worker.log
    rig.redis.client.hdel(anchor, "min_version")
