"""A client's dealings with one shard: one channel for all its jobs, and the upkeep of their feeds."""

import asyncio
import contextlib
import dataclasses
import itertools
import secrets
import time
from collections.abc import Coroutine
from typing import Any

import msgspec

from fabric.bus import producer
from fabric.bus.batcher import MAX_ITEMS, Batcher
from fabric.bus.schema import Admission, Position, Spec, Submission
from fabric.bus.scripts import READER_POLL
from fabric.bus.shard import Shard
from fabric.core.feed import Feed
from fabric.errors import (
    FabricError,
    InvalidRequest,
    JobNotFound,
    JobTimeout,
    QueueFull,
    StreamInterrupted,
)

_TICK = 0.5


@dataclasses.dataclass(slots=True)
class _Reader:
    deadline: float
    polled: float
    caller: str = ""
    """For an attached job, the id under which this call submitted it."""
    submission: Submission | None = None
    """Kept until output begins, to submit again should Redis forget the job."""
    admission: asyncio.Future[tuple[Admission, str]] | None = None
    """Redis's answer to the submission, until it has come."""
    passing: bool = False
    """Whether the job is this call's alone, and is not to be kept."""
    missed: bool = False
    """Whether it needed a refresh before Redis had admitted its job."""


class Inbox:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._id = secrets.token_hex(8)
        self._readers: dict[Feed, _Reader] = {}
        self._feeds: dict[str, list[Feed]] = {}
        self._stale: dict[Feed, None] = {}
        self._leaves: list[tuple[str, str, bool]] = []
        self._answered = 0.0  # when Redis last did
        self._submits: dict[int, Batcher[Submission, tuple[Admission, str]]] = {}
        self._tasks: dict[object, asyncio.Task[None]] = {}

    async def submit(self, submission: Submission, replicas: int = 0) -> str:
        """Returns the id that the job goes by: another, if its idempotency key already stood for one."""
        return _admitted(submission.spec, *await self._send(submission, replicas))

    async def call(self, submission: Submission, replicas: int = 0) -> Feed:
        feed, now = Feed(self, submission.job, submission.spec), time.monotonic()
        self._add(feed, reader := _Reader(now + submission.spec.timeout / 1000, now, submission=submission))
        reader.passing = not (submission.spec.keep or submission.spec.once)
        try:
            await self._attach(feed, reader, submission, replicas)
        except BaseException:
            feed.close()
            raise
        return feed

    async def follow(self, job: str, after: tuple[str, int]) -> Feed:
        [about] = await producer.read(self._shard, None, [Position(job, "", 0, 0, describe=True)])
        if not about.spec:
            raise not_found(job)
        feed, now = Feed(self, job, about.spec, after), time.monotonic()
        self._answered = now
        self._add(feed, _Reader(now + about.seconds_left, now))
        feed.fall_behind()
        return feed

    async def aclose(self) -> None:
        with contextlib.suppress(TimeoutError):  # what Redis is not told, it finds out from our silence
            async with asyncio.timeout(2):
                for feed in list(self._readers):
                    feed.close()
                for submits in self._submits.values():
                    await submits.settle()
                await asyncio.sleep(0)  # for the calls that were waiting to leave
                self._send_leaves()
                if leaving := self._tasks.get("leave"):
                    await asyncio.wait([leaving])
        for submits in self._submits.values():
            submits.close()
        if tasks := list(self._tasks.values()):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def refresh(self, feed: Feed) -> None:
        if reader := self._readers.get(feed):
            if reader.admission is None:
                self._stale[feed] = None
                if "read" not in self._tasks:
                    self._spawn("read", self._read_stale())
            else:
                reader.missed = True

    def release(self, feed: Feed) -> None:
        reader = self._remove(feed)
        if reader.admission is None:
            self._leave(feed.job_id, reader, finished=bool(feed.outcome))
            return

        def leave(admission: asyncio.Future[tuple[Admission, str]]) -> None:
            answered = not admission.cancelled() and not admission.exception()
            job = admission.result()[1] if answered else feed.job_id
            self._leave(job, reader, finished=bool(feed.outcome))

        # A job must be there before it can be left, and stay until its submit can no longer be repeated.
        reader.admission.add_done_callback(leave)

    def _add(self, feed: Feed, reader: _Reader) -> None:
        self._readers[feed] = reader
        self._feeds.setdefault(feed.job_id, []).append(feed)
        if "listen" not in self._tasks:
            subscription = self._shard.subscribe(f"inbox:{self._id}", self._receive, self._refresh_all)
            self._spawn("listen", subscription.run())
        if "tick" not in self._tasks:
            self._spawn("tick", self._tick())

    def _remove(self, feed: Feed) -> _Reader:
        self._stale.pop(feed, None)
        if others := [other for other in self._feeds.pop(feed.job_id) if other is not feed]:
            self._feeds[feed.job_id] = others
        return self._readers.pop(feed)

    def _spawn(self, role: object, work: Coroutine[Any, Any, None]) -> None:
        async def run() -> None:
            try:
                await work
            finally:
                del self._tasks[role]

        self._tasks[role] = task = asyncio.create_task(run())
        task.add_done_callback(lambda _: work.close())  # it may be cancelled before it begins

    def _receive(self, message: bytes) -> None:
        feeds = self._feeds
        for delivery in producer.deliveries(message):
            for feed in feeds.get(delivery.job, ()):
                feed.deliver(delivery)

    def _refresh_all(self) -> None:
        for feed in self._readers:
            feed.fall_behind()

    def _send(self, submission: Submission, replicas: int) -> asyncio.Future[tuple[Admission, str]]:
        if replicas not in self._submits:  # a job that waits for replicas holds up only its like
            self._submits[replicas] = Batcher(
                lambda jobs: producer.submit(self._shard, self._id, jobs, replicas)
            )
        return self._submits[replicas].put(submission, len(submission.body))

    async def _attach(self, feed: Feed, reader: _Reader, submission: Submission, replicas: int = 0) -> None:
        reader.admission, reader.caller = self._send(submission, replicas), submission.job
        word, job = await asyncio.shield(reader.admission)
        reader.admission, self._answered = None, time.monotonic()
        _admitted(submission.spec, word, job)
        if job != feed.job_id and not feed.ended:
            self._remove(feed)
            feed.job_id = job
            self._add(feed, reader)
        if word == "joined" or reader.missed:
            feed.fall_behind()

    async def _submit_again(self, feed: Feed, reader: _Reader, submission: Submission) -> None:
        feed.rewind()
        left = max(1, round((reader.deadline - time.monotonic()) * 1000))
        spec = msgspec.structs.replace(submission.spec, timeout=left)
        try:
            await self._attach(feed, reader, Submission(feed.job_id, spec, submission.body))
        except FabricError as error:
            feed.end(error)

    async def _read_stale(self) -> None:
        while self._stale:
            feeds = list(itertools.islice(self._stale, MAX_ITEMS))
            for feed in feeds:
                del self._stale[feed]
            positions = [feed.position() for feed in feeds]
            try:
                readings = await producer.read(self._shard, self._id, positions)
            except FabricError:  # readers wait for Redis until their jobs' deadlines
                await asyncio.sleep(_TICK / 2)
                self._stale |= {feed: None for feed in feeds if not feed.ended}
                continue
            self._answered = time.monotonic()
            for feed, position, reading in zip(feeds, positions, readings, strict=True):
                if feed.ended:
                    continue
                if reading.verdict == "missing":
                    self._lost(feed)
                else:
                    feed.catch_up(position, reading)

    def _lost(self, feed: Feed) -> None:
        reader = self._readers[feed]
        if not reader.caller:
            feed.end(not_found(feed.job_id))
        elif feed.begun or not reader.submission:
            message = "Redis lost this job in the middle of its answer. Send the request again."
            feed.end(StreamInterrupted(message, job_id=feed.job_id))
        elif feed not in self._tasks:
            self._spawn(feed, self._submit_again(feed, reader, reader.submission))

    def _leave(self, job: str, reader: _Reader, *, finished: bool) -> None:
        """Nobody waits for a finished job's deletion, so many go in one call, at the next tick."""
        self._leaves.append((job, reader.caller, finished and reader.passing))
        if not (finished and len(self._leaves) < MAX_ITEMS and "tick" in self._tasks):
            self._send_leaves()

    def _send_leaves(self) -> None:
        if self._leaves and "leave" not in self._tasks:
            self._spawn("leave", self._tell_leaves())

    async def _tell_leaves(self) -> None:
        while self._leaves:
            leaves, self._leaves = self._leaves[:MAX_ITEMS], self._leaves[MAX_ITEMS:]
            with contextlib.suppress(FabricError):  # then Redis finds out from our silence
                told = [(job, caller, job not in self._feeds, spent) for job, caller, spent in leaves]
                await producer.leave(self._shard, self._id, told)

    async def _tick(self) -> None:
        """Reads each job now and then, which repairs a lost delivery and shows that we are here.

        It sweeps too, so that jobs end on time with no worker to see to it; and it keeps their
        deadlines itself while Redis is silent.
        """
        while self._readers or self._leaves:
            await asyncio.sleep(_TICK)
            self._send_leaves()
            now = time.monotonic()
            silent = now - self._answered > 3 * _TICK
            for feed, reader in list(self._readers.items()):
                if silent and now > reader.deadline and "sweep" in self._tasks:
                    message = "Timed out waiting for Redis, which has stopped answering."
                    feed.end(JobTimeout(message, job_id=feed.job_id))
                elif now - reader.polled >= READER_POLL - _TICK:
                    reader.polled = now
                    reader.submission = None if feed.begun else reader.submission
                    self.refresh(feed)
            if self._readers and "sweep" not in self._tasks:
                self._spawn("sweep", self._sweep())

    async def _sweep(self) -> None:
        """Ends only once Redis has answered, or nobody is waiting."""
        more = True
        while more and self._readers:
            try:
                more = await producer.sweep(self._shard)
                self._answered = time.monotonic()
            except FabricError:
                await asyncio.sleep(_TICK)


def not_found(job: str) -> JobNotFound:
    return JobNotFound(f"There is no job {job}. It has expired, or Redis lost it.", job_id=job)


def _admitted(spec: Spec, word: Admission, job: str) -> str:
    match word:
        case "accepted" | "joined":
            return job
        case "clash":
            raise InvalidRequest("That idempotency key stands for a different request. Use a new key.")
        case "over_quota":
            raise QueueFull(f"The limit of {spec.quota_limit} jobs at once is reached. Wait for one to end.")
        case "lane_full":
            raise QueueFull(f"The queue for {spec.model} is full. Try again later, or start more workers.")
        case "too_many_lanes":
            raise QueueFull("Too many distinct models, priorities and tenants are queued. Try again later.")
