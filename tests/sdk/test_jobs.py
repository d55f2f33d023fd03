"""Detached jobs, their readers and their cursors."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import fabric
from fabric.core.session import Session
from fabric.jobs import JobOptions, Request
from fabric.testing import read
from tests.support import until


def test_a_job_outlives_its_client_and_every_reader(url, client, engine):
    engine.inject("hold", after=3)
    with fabric.Client(url) as submitter:
        job = client.job(submitter.submit("hi", model="m").id)
    with job.stream() as left:
        next(left)
    with pytest.raises(fabric.JobTimeout, match="running") as caught:
        job.result(timeout=0.05)
    assert caught.value.job_id == job.id
    engine.release()
    assert read(job.result().text).tokens == 16
    assert left.result() == job.result(timeout=0)
    assert (job.status().state, engine.stats().aborted) == ("done", 0)


def test_a_wait_that_times_out_says_what_the_job_lacks(client):
    job = client.submit("hi", model="m", requires=["tpu"])
    with pytest.raises(fabric.JobTimeout, match=r"queued.*tpu"):
        job.result(timeout=0)
    assert job.cancel().state == "cancelled"


def test_every_cursor_resumes_just_after_its_chunk(client):
    job = client.submit("hi", model="m", max_tokens=6)
    chunks = list(job.stream())
    for count, chunk in enumerate(chunks, start=1):
        with job.stream(after=chunk.cursor) as rest:
            assert [later.raw for later in rest] == [later.raw for later in chunks[count:]]
            assert read(rest.result().text).tokens == 6


def test_a_reader_that_reconnects_after_each_chunk_across_a_fault(client, engine):
    engine.inject("cut", after=4)
    job, text, cursor = client.submit("hi", model="m"), "", None
    while chunk := next(job.stream(after=cursor), None):
        text, cursor = text + chunk.text, chunk.cursor
    assert (read(text).tokens, job.result().attempts) == (16, 2)


async def test_readers_at_once_and_after_the_end_each_get_everything(aclient, engine):
    engine.inject("hold", after=3)
    job = await aclient.submit("hi", model="m")
    async with job.stream() as one, aclient.job(job.id).stream() as two:
        await anext(one), await anext(two)
        engine.release()
        first, second = await asyncio.gather(one.result(), two.result())
    assert first == second == await job.result()
    assert read(first.text).tokens == 16


def test_cancelling_frees_the_slot_and_tells_readers_why(client, engine):
    engine.inject("hold", after=3)
    job = client.submit("hi", model="m")
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(job.result)
        until(lambda: engine.stats().held)
        job.cancel(reason="not needed")
        with pytest.raises(fabric.JobCancelled, match="not needed"):
            waiting.result()
    until(lambda: engine.stats().aborted)
    assert job.status().state == "cancelled"


def test_cancelling_a_job_that_is_not_kept_still_gives_its_status(client):
    job = client.submit("hi", model="m", requires=["nobody"], keep=0)
    assert job.cancel("Not needed.").reason == "Not needed."
    with pytest.raises(fabric.JobNotFound):
        job.status()


def test_cancelling_a_finished_job_changes_nothing(client):
    job = client.submit("hi", model="m")
    result = job.result()
    assert (job.cancel().state, job.result()) == ("done", result)


def test_a_lingering_job_is_cancelled_when_nobody_reads(client, engine):
    engine.inject("hold", after=1)
    job = client.submit("hi", model="m", linger=0.3)
    until(lambda: job.status().state == "cancelled")


def test_an_unknown_model_is_queued_with_a_warning(client):
    with pytest.warns(UserWarning, match="not-yet"):
        job = client.submit("hi", model="not-yet")
    assert job.status().state == "queued"
    job.cancel()


def test_an_unstreamed_job_that_is_kept_reads_as_one_chunk(client):
    result = client.generate("hi", model="m", keep=60)
    (chunk,) = client.job(result.job_id).stream()
    assert (chunk.text, chunk.raw) == (result.text, result.raw)
    assert client.job(result.job_id).result() == result
    assert list(client.job(result.job_id).stream(after=chunk.cursor)) == []


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("content_type", "content", "raw"),
    [
        ("audio/wav", b"RIFF\xff\n\n\x00", b"RIFF\xff\n\n\x00"),
        ("application/json; charset=utf-8", b'{"score": 1}', {"score": 1}),
        ("text/event-stream", b'data: {"a": 1}\n\ndata: plain\n\n', [{"a": 1}, b"plain"]),
    ],
)
async def test_a_job_of_any_route_has_a_result(pool, aclient, engine, streamed, content_type, content, raw):
    engine.reply(content, content_type=content_type)
    async with Session(pool.url) as caller:
        job = aclient.job(await caller.submit(Request("/speak", b"{}", "m", streamed), JobOptions()))
    result = await job.result()
    assert (result.content, result.raw, result.text) == (content, raw, "")
    assert [chunk async for chunk in job.stream()]


@pytest.mark.standalone
@pytest.mark.parametrize("method", ["stream", "submit"])
def test_a_job_that_too_few_replicas_have_is_refused_and_does_not_run(client, method):
    """The fixture fails a test that leaves a job queued."""
    with pytest.raises(fabric.BusUnavailable):
        getattr(client, method)("hi", model="m", requires="tpu", replicas=1)
