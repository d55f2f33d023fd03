"""A client's side of one shard: one Pub/Sub channel for all its jobs, and the tasks behind their feeds."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import secrets
import time

import msgspec

from fabric.bus import journal, producer
from fabric.bus.admission import check_admission
from fabric.bus.batcher import MAX_ITEMS
from fabric.bus.errors import TooFewReplicas
from fabric.bus.schema import Admission, Position, Submission
from fabric.bus.schema.messages import READER_POLL
from fabric.bus.shard import Shard
from fabric.bus.versions import UpgradeRequired
from fabric.core.feed import Feed
from fabric.core.missing import why_deleted
from fabric.core.submitter import Submitter
from fabric.core.tasks import BackgroundTasks
from fabric.errors import (
    BusUnavailable,
    FabricError,
    JobNotFound,
    JobTimeout,
    QueueFull,
    StreamInterrupted,
)
from fabric.logs import RateLimitedLog

_TICK = 0.5


@dataclasses.dataclass(slots=True)
class _FeedState:
    deadline: float
    polled: float
    caller: str = ""
    """For an attached job, the id under which this call submitted it."""
    submission: Submission | None = None
    """Kept until output begins, to submit again should Redis forget the job."""
    admission: asyncio.Future[tuple[Admission, str]] | None = None
    """Redis's answer to the submission, until it has come."""
    remote: bool = False
    """Whether the caller is a gateway's client, which stays with the job when this feed is closed."""
    ephemeral: bool = False
    """Whether only this call knows the job, so that it can be deleted once it has been read."""
    refresh_deferred: bool = False
    """Whether the feed asked for a refresh before Redis had admitted its job."""


class Inbox:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._id = secrets.token_hex(8)
        self._states: dict[Feed, _FeedState] = {}
        self._feeds: dict[str, list[Feed]] = {}
        self._jobs: dict[str, str] = {}  # by attempt, which is all that a journal record names
        self._stale: dict[Feed, None] = {}
        self._leaves: list[tuple[str, str, bool]] = []
        self._sweep_sent: float | None = None  # since when a sweep has gone unanswered
        self._submitter = Submitter(shard, self._id)
        self._tasks = BackgroundTasks(self._fail_all)
        self._log = RateLimitedLog(logging.getLogger(__name__))

    async def submit(self, submission: Submission, replicas: int = 0) -> str:
        """Returns the id that the job goes by: another, if its idempotency key already stood for one."""
        admission, job = await self._submitter.send(submission, replicas)
        check_admission(submission.spec, admission)
        return job

    async def call(self, submission: Submission, replicas: int = 0, *, remote: bool = False) -> Feed:
        feed, now = Feed(self, submission.job, submission.spec), time.monotonic()
        self._add(feed, state := _FeedState(now + submission.spec.timeout / 1000, now, submission=submission))
        state.remote = remote
        state.ephemeral = not (remote or submission.spec.keep or submission.spec.idempotency_hash)
        try:
            await self._attach(feed, state, submission, replicas)
        except BaseException as error:
            state.remote &= not isinstance(error, TooFewReplicas)  # that job must not run
            feed.close()
            raise
        return feed

    async def follow(self, job: str, after: tuple[str, int]) -> Feed:
        [about] = await producer.read(self._shard, None, [Position(job, "", 0, 0, describe=True)])
        if not about.spec:
            raise not_found(job)
        feed, now = Feed(self, job, about.spec, after), time.monotonic()
        self._add(feed, _FeedState(now + about.seconds_left, now))
        feed.fall_behind()
        return feed

    async def touch(self, job: str) -> None:
        await producer.read(self._shard, self._id, [Position(job, "", 0, 0)])

    async def leave_for(self, callers: list[tuple[str, str]]) -> None:
        """Each is a job, and the id under which a remote caller submitted it."""
        await producer.leave(self._shard, self._id, [(job, caller, False, False) for job, caller in callers])

    async def aclose(self) -> None:
        with contextlib.suppress(TimeoutError):  # Redis then cancels the jobs after `caller_grace`
            async with asyncio.timeout(2):
                for feed in list(self._states):
                    feed.close()
                await self._submitter.settle()
                await asyncio.sleep(0)  # lets the callbacks that `release` set on those submits run
                self._send_leaves()
                await self._tasks.join("leave")
        self._submitter.close()
        await self._tasks.aclose()

    def refresh(self, feed: Feed) -> None:
        if state := self._states.get(feed):
            if state.admission is None:
                self._stale[feed] = None
                self._tasks.ensure("read", self._read_stale)
            else:
                state.refresh_deferred = True

    def release(self, feed: Feed) -> None:
        state = self._remove(feed)
        if state.admission is None:
            self._leave(feed.job_id, state, finished=bool(feed.outcome))
            return

        def leave(admission: asyncio.Future[tuple[Admission, str]]) -> None:
            answered = not admission.cancelled() and not admission.exception()
            job = admission.result()[1] if answered else feed.job_id
            self._leave(job, state, finished=bool(feed.outcome))

        # Leaving waits for the submit's reply: until then the submit may be retried, and recreate the job.
        state.admission.add_done_callback(leave)

    def _add(self, feed: Feed, state: _FeedState) -> None:
        self._states[feed] = state
        self._feeds.setdefault(feed.job_id, []).append(feed)
        self._tasks.ensure("listen", self._listen)
        self._tasks.ensure("tick", self._tick)

    def _remove(self, feed: Feed) -> _FeedState:
        self._stale.pop(feed, None)
        if others := [other for other in self._feeds.pop(feed.job_id) if other is not feed]:
            self._feeds[feed.job_id] = others
        return self._states.pop(feed)

    def _fail_all(self, crash: Exception) -> None:
        """A background task has crashed, so its feeds could wait for ever. The next job restarts it."""
        for feed in list(self._states):
            feed.end(_internal_error(crash, feed))

    def _fail_one(self, feed: Feed, error: Exception) -> None:
        """A feed runs its reader's callbacks. If one raises, output may be lost, so the feed cannot go on."""
        self._log.exception("The reader of job %s raised an error.", feed.job_id)
        feed.end(_internal_error(error, feed))

    async def _listen(self) -> None:
        await self._shard.subscribe(f"inbox:{self._id}", self._receive, self._refresh_all).run()

    def _receive(self, message: bytes) -> None:
        feeds = self._feeds
        for delivery in producer.deliveries(message):
            if not delivery.job:
                self._receive_records(delivery.data)
            for feed in feeds.get(delivery.job, ()):
                self._jobs[delivery.attempt] = delivery.job
                try:
                    feed.deliver(delivery)
                except Exception as error:
                    self._fail_one(feed, error)

    def _receive_records(self, packed: bytes) -> None:
        feeds, jobs = self._feeds, self._jobs
        for record in journal.records(packed):
            for feed in feeds.get(jobs.get(record[0], ""), ()):
                try:
                    feed.deliver_record(*record)
                except Exception as error:
                    self._fail_one(feed, error)

    def _refresh_all(self) -> None:
        for feed in self._states:
            feed.fall_behind()

    async def _attach(self, feed: Feed, state: _FeedState, submission: Submission, replicas: int = 0) -> None:
        state.admission, state.caller = self._submitter.send(submission, replicas), submission.job
        word, job = await asyncio.shield(state.admission)
        state.admission = None
        check_admission(submission.spec, word)
        if job != feed.job_id and not feed.ended:
            self._remove(feed)
            feed.job_id = job
            self._add(feed, state)
        if word == "joined" or state.refresh_deferred:
            feed.fall_behind()

    async def _recover(self, feed: Feed, state: _FeedState) -> None:
        """Redis no longer has this attached job."""
        try:
            error = await why_deleted(self._shard, feed.job_id, feed.confirmed)
        except BusUnavailable:  # the next poll comes here again
            return
        except FabricError as failure:
            feed.end(failure)
            return
        if error or feed.ended or feed.begun or not state.submission:
            message = "Redis lost this job in the middle of its answer. Send the request again."
            feed.end(error or StreamInterrupted(message, job_id=feed.job_id))
        else:
            await self._submit_again(feed, state, state.submission)

    async def _submit_again(self, feed: Feed, state: _FeedState, submission: Submission) -> None:
        feed.rewind()
        feed.confirmed = time.monotonic()
        left = max(1, round((state.deadline - time.monotonic()) * 1000))
        spec = msgspec.structs.replace(submission.spec, timeout=left)
        try:
            await self._attach(feed, state, Submission(feed.job_id, spec, submission.body))
        except FabricError as error:
            feed.end(error)

    async def _read_stale(self) -> None:
        while self._stale:
            feeds = list(itertools.islice(self._stale, MAX_ITEMS))
            for feed in feeds:
                del self._stale[feed]
            await self._read(feeds)

    async def _read(self, feeds: list[Feed]) -> None:
        positions, asked = [feed.position() for feed in feeds], time.monotonic()
        try:
            results = await producer.read(self._shard, self._id, positions)
        except (BusUnavailable, QueueFull) as error:
            self._log.info("%s Readers wait for it until their jobs' deadlines.", error)
            await asyncio.sleep(_TICK / 2)
            self._stale |= {feed: None for feed in feeds if not feed.ended}
        except FabricError as error:  # a damaged record must fail only its own readers
            if len(feeds) > 1:
                for feed in feeds:
                    await self._read([feed])
            else:
                self._log.error("Job %s cannot be read: %s", feeds[0].job_id, error)
                feeds[0].end(error)
        else:
            for feed, position, result in zip(feeds, positions, results, strict=True):
                if feed.ended:
                    continue
                if result.verdict == "missing":
                    self._missing(feed)
                    continue
                feed.confirmed = asked
                try:
                    feed.catch_up(position, result)
                    # A cursor is the caller's word. Its attempt is the job's only if Redis has found it so.
                    if result.verdict == "found" and (position.offset or result.pieces) and not feed.ended:
                        self._jobs[feed.attempt] = feed.job_id
                except Exception as error:
                    self._fail_one(feed, error)

    def _missing(self, feed: Feed) -> None:
        if (state := self._states[feed]).caller:
            self._tasks.ensure(feed, self._recover, feed, state)
        else:
            feed.end(not_found(feed.job_id))

    def _leave(self, job: str, state: _FeedState, *, finished: bool) -> None:
        """Tells Redis that a feed is gone: at once if that cancels its job, else batched at the next tick."""
        self._leaves.append((job, "" if state.remote else state.caller, finished and state.ephemeral))
        if not (finished and len(self._leaves) < MAX_ITEMS and "tick" in self._tasks):
            self._send_leaves()

    def _send_leaves(self) -> None:
        if self._leaves:
            self._tasks.ensure("leave", self._flush_leaves)

    async def _flush_leaves(self) -> None:
        while self._leaves:
            leaves, self._leaves = self._leaves[:MAX_ITEMS], self._leaves[MAX_ITEMS:]
            batch = [(job, caller, job not in self._feeds, delete) for job, caller, delete in leaves]
            try:
                await producer.leave(self._shard, self._id, batch)
            except FabricError as error:
                self._log.info("%s Jobs that were closed meanwhile end after `caller_grace`.", error)

    async def _tick(self) -> None:
        """Polls each job, which repairs a lost delivery and tells Redis that its reader is alive.

        It also runs the shard's sweep, so that jobs time out even with no worker. While that sweep does
        not get through, it enforces the deadlines itself.
        """
        while self._states or self._leaves:
            await asyncio.sleep(_TICK)
            self._send_leaves()
            self._jobs = {attempt: job for attempt, job in self._jobs.items() if job in self._feeds}
            now = time.monotonic()
            sweep_stuck = self._sweep_sent is not None and now - self._sweep_sent > 2 * _TICK
            for feed, state in list(self._states.items()):
                if sweep_stuck and now > state.deadline:
                    message = "Timed out waiting for Redis, which has stopped answering."
                    feed.end(JobTimeout(message, job_id=feed.job_id))
                elif now - state.polled >= READER_POLL - _TICK:
                    state.polled = now
                    state.submission = None if feed.begun else state.submission
                    self.refresh(feed)
            if self._states:
                self._tasks.ensure("sweep", self._sweep)

    async def _sweep(self) -> None:
        """Ends only once Redis has nothing left to sweep, or no feed is open."""
        self._sweep_sent = time.monotonic()
        try:
            while self._states:
                try:
                    if not await producer.sweep(self._shard):
                        return
                    self._sweep_sent = time.monotonic()
                except UpgradeRequired as error:  # no script will run for this process again
                    for feed in list(self._states):
                        feed.end(error)
                except FabricError as error:
                    self._log.info("%s The sweep for overdue jobs is tried again.", error)
                    await asyncio.sleep(_TICK)
        finally:
            self._sweep_sent = None


def _internal_error(cause: Exception, feed: Feed) -> FabricError:
    message = f"The job could not be read ({type(cause).__name__}). This process's log has the details."
    return FabricError(message, job_id=feed.job_id)


def not_found(job: str) -> JobNotFound:
    return JobNotFound(f"There is no job {job}. It has expired, or Redis lost it.", job_id=job)
