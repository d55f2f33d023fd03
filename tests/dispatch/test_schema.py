"""The schema lists all that the scripts store, and the scripts cannot use what it lacks."""

import re

import msgspec
import pytest

from fabric.bus import catalog, consumer, linker, producer
from fabric.bus.api_keys import ApiKey, ApiKeys
from fabric.bus.schema import FlushMetadata, FlushParams
from fabric.bus.schema.layout import GATEWAY_KEYS, SHARD_KEYS
from fabric.core.operator import Operator
from fabric.jobs import Checkpoint, JobOptions, ModelIdentity, Request
from fabric.protocol.routes import CHAT
from tests.support.stage import submission
from tests.support.stored import listed_key, unlisted


async def test_a_busy_shard_holds_what_the_schema_lists_and_nothing_else(rig, stage):
    shard, redis = stage.shard, rig.redis.client
    await stage.session.configure(min_version=2, warm_wait=1)
    worker = await stage.worker(capacity=4, pace=0.01, weights={"m": "base"})
    await stage.worker("p", models=("pd",), role="prefill", pairs_with=("x",))
    await stage.worker("d", models=("pd",), role="decode", pairs_with=("x",))
    await stage.submit(model="pd")
    await stage.submit(model="unserved", queue_timeout=60)
    await stage.session.cancel(await stage.submit(model="idle"))
    await catalog.list_as_retired(stage.session.bus, 2)
    operator = Operator(stage.session, "test")
    await operator.set("models", "name", {"to": {"m": 1}, "fallback": ["pd"], "overflow_after": 60})
    await operator.set("prices", "m", {"input": 1, "output": 2})
    await operator.update("tenants", "default", {"weight": 2, "max_jobs": 100})
    await stage.session.models()
    await stage.session.submit(Request(CHAT, b"{}", "name"), JobOptions(requires=("nobody",)))
    await worker.end(await stage.submit(), input_tokens=1, output_tokens=1)
    await worker.write(await stage.submit(), kind="crashed")
    job = submission(preemptible=True, session="s", idempotency_key="k")
    job = job._replace(spec=msgspec.structs.replace(job.spec, quota="q", quota_limit=1))
    await producer.submit(shard, "", [job])
    metadata = FlushMetadata(
        resume="never",
        needs=("json",),
        model=ModelIdentity("base", "tokenizer"),
        checkpoints=(Checkpoint(0, 4, "text", 1, None),),
        response=("resp_1", "engine"),
        compact=True,
    )
    assert await worker.flush(job.job, (await worker.jobs())[job.job], 0, b"text", metadata) is None
    assert (await consumer.flush(shard, FlushParams(worker.id, "stale", 1), [], {b"": [b""]})).epoch
    await stage.session.bus.announce(1)

    assert await unlisted(shard.pool, shard.prefix, check_types=True) == []
    names = [
        key.decode().removeprefix(shard.prefix) for key in await shard.pool.call("KEYS", f"{shard.prefix}*")
    ]
    unseen = {key.pattern for key in SHARD_KEYS.values() if key.kind != "channel"}
    unseen -= {listed_key(name).pattern for name in names}
    assert unseen <= {
        "never",
        "warm:old",
        "responses:old",
        "fallbacks",
        "idle",
    }  # a sweep may have emptied the last

    await stage.rewrite(job.job, surprise=1)
    redis.hset(shard.key("shard"), "surprise", 1)
    redis.set(f"{shard.prefix}surprise", 1)
    assert sorted(await unlisted(shard.pool, shard.prefix)) == [
        "job:JOB state surprise",
        "shard surprise",
        "surprise",
    ]
    redis.flushall()


async def test_a_repeated_key_call_counts_once(stage, monkeypatch):
    """Each script is run twice, as after a lost reply."""
    link, keys = stage.session.bus.pool("{keys}"), ApiKeys(stage.session.bus)
    run = link.run

    async def twice(*args, **options):
        await run(*args, **options)
        return await run(*args, **options)

    monkeypatch.setattr(link, "run", twice)
    await keys.create(ApiKey(name="a", tenant="t"))
    assert [(await keys.spend([("key", "a", 2)]))[0] for _ in range(3)] == [True, True, False]
    assert (await keys.find(await keys.rotate("a", 60))).key.name == "a"
    await keys.note_use("a")
    assert await unlisted(link, f"{stage.session.bus.prefix}{{keys}}:", GATEWAY_KEYS, check_types=True) == []
    await keys.revoke("a")
    assert await keys.all() == []


@pytest.mark.parametrize(
    ("code", "problem"),
    [
        ("return KEY.surprise", "surprise"),
        ("return CONST.Position.surprise", "surprise"),
        ("return PACK.InlineJob { submitted = 1, spec = s }", "body"),
        ("local unsaved = import 'jobs'", "does not export unsaved"),
    ],
)
def test_a_script_cannot_use_what_is_not_there(tmp_path, monkeypatch, code, problem):
    (tmp_path / "lua").mkdir()
    (tmp_path / "lua/lib").symlink_to(linker.resources.files("fabric.bus") / "lua/lib")
    (tmp_path / "lua/bad.lua").write_text(code)
    monkeypatch.setattr(linker.resources, "files", lambda _: tmp_path)
    with pytest.raises(linker.LinkError, match=re.escape(problem)):
        linker.link("bad")
