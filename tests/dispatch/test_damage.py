"""One damaged record, or one bad item of a batch, stops nothing else and leaks nothing.

The rig's leak check runs after each test, so no slot, count or index entry may be left either.
"""

import asyncio
import json

import msgspec
import pytest

from fabric.bus import consumer, producer
from fabric.bus.errors import ScriptError
from fabric.bus.schema import Position, Submission, Update
from fabric.bus.schema.messages import REFUSED
from fabric.core.inbox import Inbox
from fabric.core.operator import Operator
from fabric.errors import JobNotFound
from fabric.jobs import JobOptions, Request
from fabric.protocol.routes import CHAT
from tests.support.stage import submission
from tests.support.waiting import eventually

SECRET = "the prompt itself"

DAMAGE = {
    "deleted": lambda redis, key: redis.delete(key),
    "not json": lambda redis, key: redis.hset(key, "state", SECRET),
    "no fields": lambda redis, key: redis.hset(key, "spec", "{}"),
    "wrong type": lambda redis, key: redis.set(key, SECRET),
}


@pytest.fixture
def redis(rig):
    return rig.redis.client


async def sweep_now(stage, redis):
    redis.hdel(stage.shard.key("shard"), "swept", "grace", "beaten")
    await producer.sweep(stage.shard)


async def counts(stage):
    fleet = await stage.session.fleet()
    pools = fleet.shards[0].pools
    return sum(p.queued for p in pools), sum(p.running for p in pools), sum(w.running for w in fleet.workers)


@pytest.mark.parametrize("damage", DAMAGE)
async def test_the_dispatcher_skips_a_damaged_job(stage, redis, caplog, damage):
    first, bad, last = [await stage.submit(SECRET) for _ in range(3)]
    DAMAGE[damage](redis, stage.shard.key("job", bad))
    assert await (await stage.worker()).work_through() == [first, last]
    assert await counts(stage) == (0, 0, 0)
    with pytest.raises(JobNotFound):
        await stage.session.status(bad)
    assert bad in caplog.text and SECRET not in caplog.text


@pytest.mark.parametrize("damage", DAMAGE)
async def test_the_sweep_frees_a_damaged_jobs_slot_and_quota_and_ends_the_others(stage, redis, damage):
    await stage.worker()
    jobs = [submission(preemptible=True) for _ in range(3)]
    jobs = [job._replace(spec=msgspec.structs.replace(job.spec, quota="q", quota_limit=3)) for job in jobs]
    bad, overdue, waiting = [job for _, job in await producer.submit(stage.shard, "", jobs)]
    DAMAGE[damage](redis, stage.shard.key("job", bad))
    await stage.rewrite(overdue, submitted=1)
    redis.zadd(stage.shard.key("due"), {bad: 0, overdue: 1})
    await sweep_now(stage, redis)
    assert [await stage.where(job) for job in (overdue, waiting)] == ["failed", "w"]
    assert await counts(stage) == (0, 1, 1)
    assert int(redis.hget(stage.shard.key("quotas"), "q")) == 1


@pytest.mark.parametrize("call", ["flush", "start", "read", "leave"])
async def test_the_rest_of_a_batch_goes_through(stage, redis, call):
    worker = await stage.worker(capacity=2)
    bad, good = [job for _, job in await producer.submit(stage.shard, "", [submission(), submission()])]
    attempts = await worker.jobs()
    DAMAGE["wrong type"](redis, stage.shard.key("job", bad))
    both = [(job, attempts[job]) for job in (bad, good)]
    if call == "flush":
        updates = [Update(job, attempt, 0, b"text") for job, attempt in both]
        assert await worker.flush_all(updates) == {attempts[bad]: REFUSED}
        assert int(redis.hget(stage.shard.key("job", good), "size")) == 4
    elif call == "start":
        assert [bool(each) for each in await consumer.start(stage.shard, worker.id, both)] == [False, True]
    elif call == "read":
        readings = await producer.read(stage.shard, "inbox", [Position(job, "", 0, 9) for job, _ in both])
        assert [reading.verdict for reading in readings] == ["missing", "found"]
    else:
        redis.hset(stage.shard.key("job", good), "readers", "inbox")
        await producer.leave(stage.shard, "inbox", [(job, "", True, False) for job, _ in both])
        assert not redis.hget(stage.shard.key("job", good), "readers")
    assert list(await worker.jobs()) == [good]
    assert await counts(stage) == (0, 1, 1)


@pytest.mark.parametrize(
    ("offset", "metadata"), [("x", b""), (0, SECRET.encode()), (0, b'{"checkpoints": 1}')]
)
async def test_a_bad_update_fails_only_its_own_attempt(stage, caplog, offset, metadata):
    worker = await stage.worker(capacity=2)
    bad, good = await stage.submit(max_attempts=1), await stage.submit()
    attempts = await worker.jobs()
    updates = [
        Update(bad, attempts[bad], offset, SECRET.encode(), metadata=metadata),
        Update(good, attempts[good], 0, b"text", metadata=b'{"kind": "done"}'),
    ]
    assert await worker.flush_all(updates) == {attempts[bad]: REFUSED}
    assert [await stage.where(job) for job in (bad, good)] == ["failed", "done"]
    assert await counts(stage) == (0, 0, 0)
    assert "flush.lua:" in caplog.text and SECRET not in caplog.text


async def test_a_bad_submission_keeps_no_other_out(stage, caplog):
    bad, good = submission(), submission()
    bad = Submission(bad.job, msgspec.structs.replace(bad.spec, pool="not json"), bad.body)
    inbox = Inbox(stage.shard)
    for _ in range(3):
        refused, accepted = await asyncio.gather(*map(inbox.submit, [bad, good]), return_exceptions=True)
        assert isinstance(refused, ScriptError) and accepted == good.job
    await inbox.aclose()
    assert await (await stage.worker()).work_through() == [good.job]
    assert caplog.text.count("The script submit carried on") == 1


async def test_a_deleted_job_can_be_submitted_again(stage, redis):
    job = submission()
    await producer.submit(stage.shard, "", [job])
    redis.delete(stage.shard.key("job", job.job))
    assert await producer.submit(stage.shard, "", [job]) == [("accepted", job.job)]
    assert await counts(stage) == (1, 0, 0)
    assert await (await stage.worker()).work_through() == [job.job]


@pytest.mark.parametrize("keys", [["workers"], ["profiles"], ["workers", "profiles"]])
@pytest.mark.parametrize("value", [None, "not json"])
async def test_the_jobs_of_a_worker_with_no_record_fail_over(stage, redis, keys, value):
    lost, job = await stage.worker("lost"), await stage.submit()
    await lost.write(job)
    await stage.worker("other")
    for key in map(stage.shard.key, keys):
        redis.hset(key, lost.id, value) if value else redis.hdel(key, lost.id)
    await stage.submit(model="unserved")  # a new pool reads every profile
    await sweep_now(stage, redis)
    assert await stage.where(job) == "other"
    assert await consumer.heartbeat(stage.shard, lost.heartbeat, None) is None
    assert await consumer.heartbeat(stage.shard, lost.heartbeat, lost.profile) == {}
    assert await counts(stage) == (1, 1, 1)


@pytest.mark.parametrize("key", ["lanes", "pools"])
@pytest.mark.parametrize("value", [None, "not json"])
async def test_a_lane_or_pool_record_is_rebuilt(stage, redis, key, value):
    worker = await stage.worker(models=('m"]:1:',))
    jobs = [await stage.submit(model='m"]:1:', tenant='t"]:2:') for _ in range(3)]
    [field] = redis.hkeys(stage.shard.key(key))
    redis.hset(stage.shard.key(key), field, value) if value else redis.hdel(stage.shard.key(key), field)
    jobs.append(await stage.submit(model='m"]:1:', tenant='t"]:2:'))
    assert await worker.work_through() == jobs
    assert await counts(stage) == (0, 0, 0)


@pytest.mark.parametrize("blocked", [32, 150])
async def test_a_requeued_job_is_seen_behind_many_that_must_wait(stage, redis, blocked):
    first = await stage.worker(capacity=blocked + 1)
    admitted = await producer.submit(stage.shard, "", [submission() for _ in range(blocked + 1)])
    *waiting, last = [job for _, job in admitted]
    await consumer.depart(stage.shard, first.id)
    for job in waiting:
        await stage.rewrite(job, failed_on={"gone": True}, streak=2, retry_at=9 * 10**12)
    worker = await stage.worker()
    assert list(await eventually(worker.jobs)) == [last]


async def test_a_retired_shard_is_unlisted(stage, redis):
    bus = stage.session.bus
    retired, in_use = bus.shard(1), bus.shard(2)
    redis.hset(in_use.key("models"), "m", json.dumps({"seen": 9 * 10**12, "routes": {}}))
    for shard in (retired, in_use):
        await bus.announce(shard.number)
    assert await stage.session.shards() == [0, 1, 2]
    assert await stage.session.shards() == [0, 2]
    redis.delete(in_use.key("models"))


@pytest.mark.filterwarnings("ignore:No worker has served")
async def test_a_repair_leaves_a_queued_tenant_its_weight(stage, redis):
    await Operator(stage.session, "test").update("tenants", "large", {"weight": 4})
    await stage.session.models()
    tenants = {
        await stage.session.submit(Request(CHAT, b"{}", "m"), JobOptions(tenant=name)): name
        for name in ["large"] * 20 + ["small"] * 20
    }
    redis.delete(stage.shard.key("job", lost := await stage.submit()))
    redis.zadd(stage.shard.key("due"), {lost: 0})
    await sweep_now(stage, redis)
    assert await counts(stage) == (40, 0, 0)
    first = (await (await stage.worker()).work_through())[:20]
    assert [tenants[job] for job in first].count("large") == 16
