"""A bug or a damaged record shows in the log, and hangs no reader."""

import asyncio

import pytest

import fabric
from fabric.bus.errors import ScriptError
from fabric.core.session import Session
from tests.support import eventually


@pytest.fixture
async def session(rig):
    async with Session(rig.url) as session:
        yield session


@pytest.mark.parametrize("broken", ["read", "sweep"])
async def test_a_crashed_task_fails_its_readers_and_the_next_job_restarts_it(
    stage, session, monkeypatch, caplog, broken
):
    worker = await stage.worker()
    job = await stage.submit()
    feed = await session.follow(job)
    with monkeypatch.context() as patch:
        patch.setattr(f"fabric.bus.producer.{broken}", lambda *_: 1 / 0)
        with pytest.raises(fabric.FabricError, match="ZeroDivisionError"):
            await feed.read()
    assert f"'{broken}' crashed" in caplog.text

    feed = await session.follow(job)
    await worker.write(job, b"text")
    assert (await feed.read()).data == b"text"


async def test_a_message_that_cannot_be_decoded_is_logged_and_skipped(rig, stage, session, caplog):
    worker, call = await stage.worker(), stage.shard.pool.call
    job = await stage.submit()
    feed = await session.follow(job)
    [inbox] = await eventually(lambda: call("PUBSUB", "SHARDCHANNELS", "*:inbox:*"))
    await call("SPUBLISH", inbox, b"\xc1")
    await worker.write(job, b"text")
    assert (await feed.read()).data == b"text"
    await eventually(lambda: "could not be handled" in caplog.text)
    assert await call("PUBSUB", "SHARDNUMSUB", inbox) == [inbox, 1]


async def test_a_damaged_job_fails_only_its_own_reader(stage, session, caplog):
    worker, call = await stage.worker(capacity=2), stage.shard.pool.call
    bad, good = await stage.submit(), await stage.submit()
    feeds = [await session.follow(job) for job in (bad, good)]
    await call("HSET", f"{stage.shard.prefix}job:{bad}", "head", b"\xc1")
    for feed in feeds:  # so that one call reads both
        feed.fall_behind()
    with pytest.raises(fabric.JobNotFound, match="Redis lost it"):
        await feeds[0].read()
    assert "damaged read result" in caplog.text
    await worker.write(good, b"text")
    assert (await feeds[1].read()).data == b"text"


async def test_a_job_times_out_though_the_sweep_always_fails(stage, session, monkeypatch):
    async def fail(_):
        raise ScriptError("broken")

    with monkeypatch.context() as patch:
        patch.setattr("fabric.bus.producer.sweep", fail)
        feed = await session.follow(await stage.submit(timeout=1))
        with pytest.raises(fabric.JobTimeout):
            await feed.read()


async def test_a_reader_whose_callback_raises_gets_an_error_and_not_a_gap(stage, session):
    worker, job = await stage.worker(), await stage.submit()
    broken, sound = await session.follow(job), await session.follow(job)
    reading = asyncio.create_task(broken.read(lambda _: 1 / 0))
    await worker.write(job, b"text")
    with pytest.raises(fabric.FabricError, match="ZeroDivisionError"):
        await reading
    assert (await sound.read()).data == b"text"
