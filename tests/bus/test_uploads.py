"""A large body goes to Redis outside any script, and only if its job will be taken."""

import pytest

from fabric.bus import producer
from fabric.bus.schema.messages import INLINE
from fabric.core.submitter import Submitter
from fabric.errors import QueueFull
from tests.support.stage import submission

LARGE = "x" * INLINE


def bodies(rig):
    return {key.decode().rpartition(":")[2] for key in rig.redis.client.keys("*:body:*")}


@pytest.mark.standalone
async def test_only_the_body_of_an_accepted_job_stays(rig, stage):
    rig.cli("configure", "--max-queued", 1).check_returncode()
    first, again = (submission(LARGE, idempotency_key="once") for _ in range(2))
    replies = await producer.submit(stage.shard, "", [first, again, refused := submission(LARGE)])
    assert replies == [("accepted", first.job), ("joined", first.job), ("lane_full", refused.job)]
    assert bodies(rig) == {first.job}
    assert await stage.shard.pool.call("PTTL", stage.shard.key("body", first.job)) > first.spec.timeout

    assert await producer.submit(stage.shard, "", [first]) == [("joined", first.job)]
    assert await stage.shard.pool.call("PTTL", stage.shard.key("body", first.job)) > first.spec.timeout
    await stage.session.cancel(first.job)


async def test_a_body_that_redis_loses_before_its_submit_is_sent_again(stage, monkeypatch):
    async def lose_it(*_):
        monkeypatch.undo()

    monkeypatch.setattr(stage.shard.pool, "upload", lose_it)
    job = submission(LARGE)
    assert await producer.submit(stage.shard, "", [job]) == [("accepted", job.job)]
    assert await stage.shard.body(job.job, job.spec.body_size) == job.body
    await stage.session.cancel(job.job)


@pytest.mark.standalone
async def test_a_body_that_fills_redis_is_taken_back_and_fails_only_its_own_job(rig, stage, monkeypatch):
    async def fill(*args):
        await upload(*args)
        rig.redis.client.config_set("maxmemory", 1)

    upload = stage.shard.pool.upload
    monkeypatch.setattr(stage.shard.pool, "upload", fill)
    accepted, refused = await producer.submit(stage.shard, "", [small := submission(), submission(LARGE)])
    assert accepted == ("accepted", small.job) and isinstance(refused, QueueFull)
    assert bodies(rig) == {small.job}
    rig.redis.client.config_set("maxmemory", 0)
    await stage.session.cancel(small.job)


async def test_the_body_of_a_refused_job_is_never_sent(rig, stage, monkeypatch):
    rig.cli("configure", "--max-bytes", INLINE // 2).check_returncode()
    monkeypatch.setattr(stage.shard.pool, "upload", None)
    job = submission(LARGE)
    assert await producer.submit(stage.shard, "", [job]) == [("too_large_for_shard", job.job)]


async def test_bodies_go_unasked_only_while_they_are_being_accepted(rig, stage, monkeypatch):
    async def note(key, *rest):
        uploaded.append(key.rpartition(":")[2])
        await upload(key, *rest)

    uploaded, upload = [], stage.shard.pool.upload
    monkeypatch.setattr(stage.shard.pool, "upload", note)
    rig.cli("configure", "--max-queued", 2).check_returncode()
    submitter, jobs = Submitter(stage.shard, ""), [submission(LARGE) for _ in range(5)]
    words = [(await submitter.send(job, 0))[0] for job in jobs]
    assert words == ["accepted"] * 2 + ["lane_full"] * 3
    assert uploaded == [job.job for job in jobs[:3]]
    kept = [await stage.shard.body(job.job, job.spec.body_size) for job in jobs]
    assert kept == [jobs[0].body, jobs[1].body, None, None, None]
    await stage.session.cancel_tenant("default")
