"""What one tenant can make Redis hold is bounded, and leaves room for the next tenant."""

import collections
import json
import re
import typing

import pytest
from msgspec.structs import replace

from fabric.bus import producer
from fabric.bus.admission import check_admission
from fabric.bus.schema import Admission
from fabric.errors import FabricError, JobCancelled, JobNotFound, StreamInterrupted
from fabric.jobs import JobOptions, Quota, Request
from fabric.protocol import routes
from tests.support.stage import submission
from tests.support.waiting import eventually

KB, MB = 1 << 10, 1 << 20


async def admit(stage, jobs):
    return collections.Counter(word for word, _ in await producer.submit(stage.shard, "", list(jobs)))


async def held(stage, resource, owner="default"):
    return int(await stage.shard.pool.call("ZSCORE", stage.shard.key("held", resource), owner) or 0)


async def sweep_until(stage, resource, amount):
    async def swept():
        await stage.shard.pool.call("HDEL", stage.shard.key("shard"), "swept")
        await producer.sweep(stage.shard)
        return await held(stage, resource) == amount

    await eventually(swept)


async def ledger_keys(stage):
    call, key = stage.shard.pool.call, stage.shard.key
    return await call("KEYS", key("held", "*")) + await call("KEYS", key("charges"))


@pytest.mark.parametrize(
    ("setting", "job", "refusals"),
    [
        ({"max_lanes": 50}, lambda n: {"requires": (f"r{n}",)}, ("tenant_lanes", "too_many_lanes")),
        ({"max_lanes": 50}, lambda n: {"priority": -n}, ("tenant_lanes", "too_many_lanes")),
        ({"max_jobs": 50}, lambda n: {}, ("tenant_jobs", "shard_jobs")),
        ({"max_jobs": 50}, lambda n: {"keep": 0}, ("tenant_jobs", "shard_jobs")),
        ({"max_bytes": MB}, lambda n: {"messages": "x" * 18_400}, ("tenant_bytes", "shard_bytes")),
    ],
)
async def test_a_tenant_alone_gets_most_of_a_shard_and_leaves_some(stage, setting, job, refusals):
    await stage.session.configure(**setting)
    assert await admit(stage, (submission(**job(n)) for n in range(60))) == {"accepted": 40, refusals[0]: 20}
    others = (submission(tenant=f"t{n}", **job(n)) for n in range(12))
    assert await admit(stage, others) == {"accepted": 10, refusals[1]: 2}
    assert await stage.session.cancel_tenant("default") == (40, 0)
    assert await admit(stage, (submission(**job(n)) for n in range(20))) == {"accepted": 20}


async def test_a_lane_with_a_long_name_counts_as_several(stage):
    await stage.session.configure(max_lanes=99)
    jobs = (submission(requires=tuple(f"{n}-{i}".ljust(240) for i in range(10))) for n in range(20))
    assert await admit(stage, jobs) == {"accepted": 8, "tenant_lanes": 12}


async def test_by_default_the_bytes_follow_maxmemory(rig, stage):
    await stage.shard.pool.call("CONFIG", "SET", "maxmemory", 40 * MB)
    words = collections.Counter()
    for _ in range(45):
        words += await admit(stage, [submission("x" * MB)])
    assert words.keys() == {"accepted", "tenant_bytes"} and words["accepted"] >= 16
    assert await admit(stage, [submission("x" * MB, tenant="other")]) == {"accepted": 1}


async def test_kept_results_count_until_they_expire_or_are_forgotten(stage):
    worker, quota = await stage.worker(), Quota("key", bytes=100 * KB)
    first = await stage.submit("x" * 60 * KB, quota=quota)
    assert await admit(stage, [submission("x" * 60 * KB, quota=quota)]) == {"quota_bytes": 1}
    await worker.write(first, b"x" * 50 * KB, kind="done")  # which frees its body
    assert 50 * KB < await held(stage, "quota", "key") < 60 * KB
    assert await admit(stage, [submission("x" * 60 * KB, quota=quota)]) == {"quota_bytes": 1}
    await stage.session.forget(first)
    await worker.write(await stage.submit("x" * 60 * KB, quota=quota, keep=0.001), kind="done")
    await sweep_until(stage, "bytes", 0)
    assert await ledger_keys(stage) == []


async def test_bodies_that_failed_jobs_keep_under_idempotency_keys_count_against_their_tenant(stage):
    await stage.session.configure(max_bytes=MB)
    worker, words = await stage.worker(), collections.Counter()
    for number in range(12):
        words += await admit(stage, [submission("x" * 100 * KB, idempotency_key=f"k{number}")])
        for job in await worker.jobs():
            await worker.end(job, "rejected")
    assert words.keys() == {"accepted", "tenant_bytes"}
    assert await admit(stage, [submission("x" * 100 * KB, tenant="other")]) == {"accepted": 1}
    assert await stage.session.cancel_tenant("default") == (0, words["accepted"])
    assert await held(stage, "bytes") == 0


async def test_a_short_interactive_job_is_not_charged(stage):
    worker = await stage.worker()
    job = await stage.submit(keep=0)
    await worker.write(job)
    assert await ledger_keys(stage) == []
    await worker.write(job, b"x" * 64 * KB)
    assert await held(stage, "bytes") > 64 * KB
    await worker.end(job)
    assert await ledger_keys(stage) == []


async def test_unread_output_counts_until_its_reader_leaves(stage):
    worker = await stage.worker()
    with await stage.session.call(Request(routes.CHAT, b"{}", "m", True), JobOptions()) as feed:
        await worker.write(feed.job_id, b"x" * 300 * KB)
        await worker.write(feed.job_id, b"x" * 300 * KB, kind="done")
        assert await held(stage, "bytes") > 600 * KB
    await sweep_until(stage, "bytes", 0)


@pytest.mark.parametrize("quota", [None, Quota("key", bytes=400 * KB)])
async def test_output_past_a_bound_fails_its_own_job_and_is_freed(stage, quota):
    await stage.session.configure(max_bytes=0 if quota else MB)
    worker, modest = await stage.worker(capacity=2), await stage.submit(tenant="modest")
    request = Request(routes.CHAT, b"{}", "m", True)
    with await stage.session.call(request, JobOptions(), quota=quota) as feed:
        await worker.write(feed.job_id, b"x" * 700 * KB)
        assert len((await feed.read()).data) == 700 * KB
        await worker.write(modest, b"x" * (70 if quota else 350) * KB)  # over the limit, but not by its fault
        await worker.write(feed.job_id, b"x" * 200 * KB)
        with pytest.raises(StreamInterrupted, match=r"dropped.*--max-bytes"):
            await feed.read()
        assert not await stage.shard.pool.call("EXISTS", stage.shard.key("output", feed.job_id))
    assert await worker.work_through() == [modest]


async def test_by_default_long_answers_are_dropped_before_redis_has_twice_its_maxmemory(stage):
    """Twice is what deploy/ gives it. Redis itself lets the output of running jobs pass `maxmemory`."""
    call = stage.shard.pool.call
    await call("CONFIG", "SET", "maxmemory", 32 * MB)
    worker = await stage.worker(capacity=8)
    jobs = [await stage.submit() for _ in range(8)]
    for _ in range(24):  # 96 MiB in all
        for job in jobs:
            if job in await worker.jobs():
                await worker.write(job, b"x" * 512 * KB)
    assert int(re.search(rb"used_memory_peak:(\d+)", await call("INFO", "memory"))[1]) < 64 * MB
    finished = await worker.work_through()
    assert finished
    assert {(await stage.session.status(job)).code for job in jobs if job not in finished} == {
        StreamInterrupted.code
    }


async def test_cancelling_a_tenant_frees_all_that_it_holds_and_nothing_else(stage):
    worker = await stage.worker()
    await worker.write(kept := await stage.submit(idempotency_key="k"), b"x" * MB, kind="done")
    await worker.end(others_kept := await stage.submit(tenant="other"))
    with await stage.session.call(Request(routes.CHAT, b"{}", "m", True), JobOptions()) as feed:
        await worker.write(feed.job_id)
        await feed.read()
        await admit(stage, (submission("x" * 9 * KB) for _ in range(300)))
        queued, others_queued = await stage.submit(), await stage.submit(tenant="other")
        assert await stage.session.cancel_tenant("default", "Too much.") == (302, 1)
        with pytest.raises(JobCancelled, match="Too much"):
            await feed.read()
    assert [await stage.where(job) for job in (queued, others_kept, others_queued)] == [
        "cancelled",
        "done",
        "w",
    ]
    with pytest.raises(JobNotFound):
        await stage.session.status(kept)
    assert await held(stage, "bytes") < MB
    assert 0 < await stage.shard.pool.call("TTL", stage.shard.key("job", queued)) <= 30
    assert await stage.submit(idempotency_key="k") != kept


@pytest.mark.parametrize("damage", ["charges", "held:total", "garbled", "left behind"])
async def test_the_sweep_puts_a_wrong_ledger_right(stage, damage):
    """Release 0.1.0 makes and ends jobs without telling the ledger, which looks the same."""
    await stage.session.configure(max_lanes=50)
    await stage.session.cancel(await stage.submit("x" * KB))
    jobs = [await stage.submit(priority=n) for n in range(4)]
    right, call, charges = await held(stage, "bytes"), stage.shard.pool.call, stage.shard.key("charges")
    if damage == "garbled":
        await call("HSET", charges, jobs[0], "not json")
    elif damage == "left behind":
        await call("HSET", charges, "gone", json.dumps({"tenant": "default", "bytes": 7}))
        for key, amount, member in ("total", 1, "charges"), ("total", 7, "bytes"), ("bytes", 7, "default"):
            await call("ZINCRBY", stage.shard.key("held", key), amount, member)
    else:
        await call("DEL", stage.shard.prefix + damage)
    for resource, amount in ("bytes", right), ("jobs", 4), ("lanes", 4):
        await sweep_until(stage, resource, amount)
    assert await (await stage.worker()).work_through() == jobs[::-1]
    await sweep_until(stage, "jobs", 0)


@pytest.mark.parametrize(
    "word", sorted(set(typing.get_args(Admission)) - {"accepted", "joined", "clash", "error", "needs_body"})
)
def test_each_refusal_names_its_limit(word):
    with pytest.raises(FabricError, match="--max-"):
        check_admission(replace(submission(quota=Quota("key", 1, 1)).spec, tenant_bytes=1), word)
