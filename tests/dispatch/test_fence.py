"""Only the current attempt writes, and a write that is repeated or out of place changes nothing."""

import pytest

from fabric.bus import consumer, producer
from fabric.bus.schema import FlushMetadata
from fabric.bus.schema.messages import REFUSED
from fabric.errors import StreamInterrupted
from tests.support.stage import submission


async def output(stage, job, after=None):
    with await stage.session.follow(job, after) as feed:
        return b"".join([piece.data async for piece in pieces(feed)])


async def pieces(feed):
    while piece := await feed.read():
        yield piece


async def test_repeats_overlaps_and_gaps(stage):
    worker, job = await stage.worker(), await stage.submit()
    attempt, _ = await worker.start(job)
    writes = [(0, b"abc"), (0, b"abc"), (2, b"cde"), (9, b"gap"), (1, b"b")]
    assert [await worker.flush(job, attempt, *write) for write in writes] == [None, None, None, 5, None]
    ends = [await worker.flush(job, attempt, 5, b"\xff\x00", FlushMetadata(kind="done")) for _ in range(2)]
    assert ends == [None, REFUSED]
    assert await output(stage, job) == b"abcde\xff\x00"
    [status] = (await stage.session.fleet()).workers
    assert (status.requests, status.succeeded, status.running) == (1, 1, 0)


@pytest.mark.parametrize(("max_attempts", "before_start"), [(1, 0), (3, 1)])
async def test_a_repeated_submit_or_start_counts_once(stage, max_attempts, before_start):
    """A job's only attempt is not spent on a worker that may never read its order."""
    worker, job = await stage.worker(capacity=2), submission(max_attempts=max_attempts)
    assert [(await producer.submit(stage.shard, "", [job]))[0][0] for _ in range(2)] == ["accepted", "joined"]
    assert (await stage.session.status(job.job)).attempts == before_start
    for _ in range(2):
        await worker.start(job.job)
    assert (len(await worker.jobs()), (await stage.session.status(job.job)).attempts) == (1, 1)


async def test_an_attempt_that_was_replaced_cannot_write_end_or_start(stage):
    old, job = await stage.worker("old"), await stage.submit()
    await old.write(job, b"one ")
    stale = (await old.jobs())[job]
    new = await stage.worker("new")
    await stage.session.drain("old")
    assert await old.flush(job, stale, 4, b"stale", FlushMetadata(kind="done")) == REFUSED
    assert await consumer.start(stage.shard, old.id, [(job, stale)]) == [None]
    await new.write(job, b"two", kind="done")
    assert await output(stage, job) == b"one two"
    assert await output(stage, job, f"{stale}.2") == b"e two"
    with pytest.raises(StreamInterrupted):
        await output(stage, job, f"{stale}.6")


async def test_a_stream_with_every_finish_reason_is_done_when_its_worker_goes(stage):
    worker, job = await stage.worker(), await stage.submit()
    attempt, _ = await worker.start(job)
    await worker.flush(job, attempt, 0, b"all of it", FlushMetadata(resume="finished", trailer="."))
    await consumer.depart(stage.shard, worker.id)
    assert await output(stage, job) == b"all of it."
    with pytest.raises(StreamInterrupted):  # a reader with a byte of the worker's that Redis lost
        await output(stage, job, f"{attempt}.10")


async def test_half_an_unstreamed_reply_is_never_seen(stage):
    first, job = await stage.worker(), await stage.submit(streamed=False)
    with await stage.session.follow(job) as feed:
        await first.write(job, b"half of one", resume="restart")
        await consumer.depart(stage.shard, first.id)
        await (await stage.worker()).write(job, b"another", resume="restart", kind="done")
        assert [piece.data async for piece in pieces(feed)] == [b"another"]


@pytest.mark.parametrize(("handed_over", "state"), [(False, "failed"), (True, "queued")])
async def test_a_queue_timeout_holds_only_until_a_job_has_first_run(stage, handed_over, state):
    worker, job = await stage.worker("first"), await stage.submit(queue_timeout=60)
    if handed_over:
        await worker.write(job)
        await stage.rewrite(job, started=1)
        worker = await stage.worker("second")
        await stage.session.drain("first")
    submitted = (await stage.session.status(job)).submitted
    await stage.rewrite(job, submitted=round((submitted - 61) * 1000))
    await worker.end(job, "unreachable")
    await worker.jobs()
    assert await stage.where(job) == state


async def test_a_worker_that_cannot_resume_an_answer_says_why_once(stage):
    worker, job = await stage.worker(), await stage.submit()
    await worker.write(job)
    metadata = FlushMetadata(kind="interrupted", reason="The answer broke off for good")
    await worker.flush(job, (await worker.jobs())[job], 4, b"", metadata)
    with pytest.raises(StreamInterrupted, match=r"^The answer broke off for good\. Send the request again"):
        await output(stage, job)
