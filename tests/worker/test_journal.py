"""Tokens go through the worker's journal, and every promise holds as if they were in the job's stream."""

import asyncio
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabric.bus import consumer, journal
from fabric.errors import JobCancelled, StreamInterrupted
from fabric.jobs import AttemptResult, Head
from fabric.protocol import sse
from fabric.worker import outbox as outboxes
from fabric.worker.attempt import Attempt
from fabric.worker.outbox import Outbox
from tests.support.stage import Stage


def event(text):
    return b'data: {"id":"chatcmpl-1","choices":[{"delta":{"content":"%b"}}]}\n\n' % str(text).encode()


def events(*texts):
    return b"".join(map(event, texts))


class Writer:
    """A worker's outbox and one attempt, which flush only when the test says so."""

    @classmethod
    async def start(cls, stage, job, worker):
        self, active = cls(), {}
        self.worker, self.released = worker, []
        self.outbox = Outbox(stage.shard, worker.id, self.released.append, active, max_delay=0)
        token, self.assignment = await worker.start(job)
        self.active = active
        self.attempt = active[token] = Attempt(job, token, False, self.outbox)
        self.attempt.streamed = True
        self.attempt.start_at(self.assignment.info.base)
        self.attempt.begin(Head(200, sse.CONTENT_TYPE))
        return self

    async def say(self, *texts):
        """One flush for each."""
        for text in texts:
            self.attempt.write(event(text), "continue", 1, token_ids=b"<%d>" % text)
            self.outbox.release()
            await self.outbox.flush()

    async def fold(self):
        self.outbox._request_fold()
        await self.outbox.flush()

    async def end(self):
        self.attempt.end(AttemptResult("done"))
        await self.outbox.flush()


@pytest.fixture
async def stage(rig, monkeypatch):
    monkeypatch.setattr(outboxes, "_FOLD_EVERY", 3600)
    async with Stage(rig.url) as stage:
        yield stage


@pytest.fixture
async def writer(stage):
    worker = await stage.worker("first")
    return await Writer.start(stage, await stage.submit(), worker)


async def take(feed, expected):
    output = b""
    while len(output) < len(expected):
        output += (await feed.read()).data
    assert output == expected


async def stored_size(stage, job):
    return int(await stage.shard.pool.call("HGET", stage.shard.key("job", job), "compact_size"))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.lists(st.sampled_from([b"\0", b"a", b"ab", b"\xff"])).map(b"".join), min_size=2))
def test_deltas_give_back_the_bytes(writes):
    recorder, base = journal.Recorder("a" * 20), b""
    for at in range(0, len(writes), 2):
        pair = writes[at : at + 2]
        packed = recorder.record(7, base, pair, b"ids")
        assert list(journal.records(packed * 2)) == 2 * [found := next(journal.records(packed))]
        assert found[:3] == ("a" * 20, 7, len(base))
        assert journal.expand(base, found[3]) == b"".join(pair)
        base = b"" if at == 4 else pair[-1]


async def test_a_reader_gets_tokens_that_only_the_journal_has_and_a_fold_compresses_them(stage, writer):
    job, call = writer.attempt.job, stage.shard.pool.call
    with await stage.session.follow(job) as feed:
        for text in range(200):
            await writer.say(text)
            await take(feed, event(text))
        assert await stored_size(stage, job) < len(events(*range(10)))
        await writer.fold()
        assert await stored_size(stage, job) == len(events(*range(200)))
        assert await call("XLEN", stage.shard.key("journal", writer.worker.id)) == 0
        [(_, (_, data, *_))] = await call(
            "XREVRANGE", stage.shard.key("compact_output", job), "+", "-", "COUNT", 1
        )
        assert len(data) < len(events(*range(200))) / 10
        await writer.say(200, 201)
        await writer.end()
        await take(feed, events(200, 201))
        assert await feed.read() is None


@pytest.mark.parametrize("seen", [1, 3, 5, 7, 8])
@pytest.mark.parametrize("ended", [False, True])
async def test_a_cursor_holds_wherever_its_output_is_stored(stage, writer, seen, ended):
    await writer.say(0, 1, 2, 3, 4)
    await writer.fold()
    await writer.say(5, 6, 7)
    if ended:
        await writer.end()
    cursor = f"{writer.attempt.token}.{len(events(*range(seen)))}"
    with await stage.session.follow(writer.attempt.job, cursor) as feed:
        await take(feed, events(*range(seen, 8)))
        if not ended:
            await writer.say(8, 9)
            await take(feed, events(8, 9))
            await writer.end()
        assert await feed.read() is None


async def test_the_next_worker_gets_what_only_the_journal_had_and_the_first_is_fenced_out(stage, writer):
    job = writer.attempt.job
    with await stage.session.follow(job) as feed:
        await writer.say(0, 1, 2)
        await writer.fold()
        await writer.say(3, 4, 5)
        second = await stage.worker("second")
        await stage.session.drain("first")
        await writer.say(99)
        assert writer.released == [writer.attempt]

        successor = await Writer.start(stage, job, second)
        delivered = await consumer.delivered(stage.shard, job, successor.assignment.info)
        assert delivered.tail == events(*range(6))
        ids = re.findall(rb"\d", delivered.token_ids)  # storing some twice does no harm
        assert list(dict.fromkeys(map(int, ids))) == list(range(6))
        await successor.say(6, 7, 8)
        await successor.end()
        await take(feed, events(*range(9)))
        assert await feed.read() is None


async def test_a_cancelled_job_keeps_all_that_a_reader_could_have_had(stage, writer):
    await writer.say(0, 1, 2, 3)
    await stage.session.cancel(writer.attempt.job)
    await writer.say(4)
    with await stage.session.follow(writer.attempt.job) as feed:
        await take(feed, events(0, 1, 2, 3))
        with pytest.raises(JobCancelled):
            await feed.read()


async def test_a_flush_that_is_repeated_after_a_lost_reply_changes_nothing(stage, writer, monkeypatch):
    flush, repeats = consumer.flush, iter([False, False, False, True, False, False, True, True])

    async def maybe_twice(*arguments):
        if next(repeats, False):
            await flush(*arguments)
        return await flush(*arguments)

    monkeypatch.setattr(consumer, "flush", maybe_twice)
    await writer.say(*range(10))
    await stage.session.cancel(writer.attempt.job)
    with await stage.session.follow(writer.attempt.job) as feed:
        await take(feed, events(*range(10)))


async def test_a_fold_keeps_a_record_whose_reply_was_lost(stage, writer, monkeypatch):
    flush = consumer.flush

    async def repeated_while_a_fold_falls_due(*arguments):
        monkeypatch.setattr(consumer, "flush", then_killed)
        await flush(*arguments)
        writer.outbox._request_fold()
        return await flush(*arguments)

    async def then_killed(*arguments):
        await flush(*arguments)
        raise InterruptedError

    await writer.say(0, 1, 2)
    monkeypatch.setattr(consumer, "flush", repeated_while_a_fold_falls_due)
    with pytest.raises(InterruptedError):
        await writer.say(3)
    await stage.session.cancel(writer.attempt.job)
    assert await stored_size(stage, writer.attempt.job) == len(events(0, 1, 2, 3))


async def test_a_token_of_a_stopped_attempt_does_not_go_out_in_a_later_epoch(stage):
    worker = await stage.worker(capacity=2)
    stopped = await Writer.start(stage, await stage.submit(), worker)
    other = await Writer.start(stage, await stage.submit(), worker)
    other.attempt._outbox = other.outbox = stopped.outbox
    stopped.active |= other.active
    for writer in (stopped, other):
        await writer.say(0, 1, 2)

    other.attempt.write(event(3), "continue", 1)
    other.outbox.release()
    await stage.session.cancel(stopped.attempt.job)
    stopped.attempt.write(event(99), "continue", 1)
    del stopped.active[stopped.attempt.token]  # as its command to stop does
    await other.outbox.flush()
    await other.say(4)
    entries = await stage.shard.pool.call("XRANGE", stage.shard.key("journal", worker.id), "-", "+")
    assert stopped.attempt.token.encode() not in entries[-1][1][1]
    assert stopped.released == [stopped.attempt]
    await other.end()


async def test_another_jobs_cursor_does_not_divert_its_records(stage, writer):
    other = await stage.submit()
    with await stage.session.follow(writer.attempt.job) as feed:
        await writer.say(0, 1)
        await take(feed, events(0, 1))
        with await stage.session.follow(other, f"{feed.attempt}.5") as mistaken:
            with pytest.raises(StreamInterrupted):
                await mistaken.read()
            assert feed._owner._jobs[feed.attempt] == writer.attempt.job
    await stage.session.cancel(other)
    await writer.end()


@pytest.mark.parametrize("damage", ["XDEL", "DEL", "SET"])
async def test_the_worker_makes_good_what_its_journal_loses(stage, writer, damage):
    call, key = stage.shard.pool.call, stage.shard.key("journal", writer.worker.id)
    await writer.say(0, 1, 2, 3)
    [(newest, _)] = await call("XREVRANGE", key, "+", "-", "COUNT", 1)
    await call(damage, key, *([] if damage == "DEL" else [newest]))
    await writer.say(4, 5)
    with await stage.session.follow(writer.attempt.job) as feed:
        reading = asyncio.create_task(take(feed, events(*range(7))))
        await writer.say(6)
        await writer.end()
        await reading
        assert await feed.read() is None


async def test_a_shard_that_an_older_release_may_use_gets_only_plain_output(stage):
    worker = await stage.worker()
    await stage.session.configure(min_version=1)
    writer = await Writer.start(stage, job := await stage.submit(), worker)
    await writer.say(0, 1, 2)
    entries = await stage.shard.pool.call("XRANGE", stage.shard.key("output", job), "-", "+")
    assert b"".join(fields[1] for _, fields in entries) == events(0, 1, 2)
