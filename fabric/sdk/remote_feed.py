"""Fills one job's feed from a gateway, and from another whenever that connection breaks."""

import asyncio
import contextlib
import math
import time
from typing import Any, NamedTuple

import aiohttp
import msgspec

from fabric.bus.errors import BusRefused
from fabric.core.budgets import TokenLimitReached
from fabric.core.feed import Feed
from fabric.errors import (
    BusUnavailable,
    FabricError,
    JobCancelled,
    JobNotFound,
    JobTimeout,
    StreamInterrupted,
)
from fabric.sdk import retries, wire
from fabric.sdk.gateways import Gateways, Unanswered, segment
from fabric.sdk.retries import Backoff


class JobRequest(NamedTuple):
    """The request for a new job."""

    token: str
    query: dict[str, Any]
    headers: dict[str, str]
    body: bytes
    patience: float
    deadline: float

    def arguments(self, *, repeat: bool) -> dict[str, Any]:
        """For `Gateways.open`. A repeat says that it is one, so that its job is looked for first."""
        return {
            "query": self.query,
            "headers": self.headers | ({wire.REPEAT: "true"} if repeat else {}),
            "body": self.body,
            "repeatable": repeat,
            "timeout": retries.READ_TIMEOUT,
        }


async def wait_to_retry(backoff: Backoff, error: FabricError, *, makes_job: bool = True) -> None:
    """Raises the error, unless it may pass and there is time left."""
    backoff.may_have_job |= makes_job and isinstance(error, Unanswered)
    outage = isinstance(error, BusUnavailable) and not isinstance(error, BusRefused)
    # A gateway that has too many open requests says so before it looks for the job.
    busy = backoff.may_have_job and error.code == TokenLimitReached.code
    if not (outage or busy) or (pause := backoff.pause()) is None:
        raise error
    await asyncio.sleep(pause)


class FeedReader:
    """The task behind a feed: that of a new attached job, or of the job with an id."""

    def __init__(self, gateways: Gateways, job: JobRequest | str, after: tuple[str, int] = ("", 0)) -> None:
        self.leave: wire.CallerLeave | None = None
        """What to tell a gateway once the task has ended, if this may be the caller of a job."""
        self._gateways, self._job, self._after = gateways, job, after
        new = job if isinstance(job, JobRequest) else None
        self._backoff = Backoff(new.patience if new else retries.PATIENCE)
        self._deadline = new.deadline if new else math.inf
        self._feed: Feed | None = None
        self._opened: asyncio.Future[Feed] = asyncio.get_running_loop().create_future()
        self._room = asyncio.Event()
        self._touched = time.monotonic()
        self.task = asyncio.create_task(self._run())

    async def opened(self) -> Feed:
        try:
            return await self._opened
        except asyncio.CancelledError:
            self.close()
            raise

    def close(self) -> None:
        """A submit that is under way still waits for its reply, or the leave could arrive before it."""
        if self._feed:
            self._feed.close()
        else:
            self._fail(JobCancelled("The client was closed during this call"))

    def refresh(self, feed: Feed) -> None:
        self._room.set()

    def release(self, feed: Feed) -> None:
        if asyncio.current_task() is not self.task:
            self.task.cancel()

    async def _run(self) -> None:
        try:
            while not (self._feed.ended if self._feed else self._opened.done()):
                try:
                    await self._read()
                except FabricError as error:
                    await self._recover(error)
        except FabricError as error:
            self._fail(error)
        except Exception as error:  # its reader would wait for ever
            self._fail(failure := FabricError(f"The job could not be read ({type(error).__name__})."))
            failure.__cause__ = error
        finally:
            self.close()

    async def _recover(self, error: FabricError) -> None:
        if isinstance(self._job, JobRequest) and isinstance(error, Unanswered):
            self.leave = wire.CallerLeave(self._job.token)
        if self._feed and self.leave and isinstance(error, JobNotFound):
            raise StreamInterrupted(wire.JOB_GONE.message)
        if self._feed and time.monotonic() > self._deadline and isinstance(error, BusUnavailable):
            raise JobTimeout(f"Timed out waiting for a gateway. {error}")
        await wait_to_retry(self._backoff, error)

    def _fail(self, error: FabricError) -> None:
        error.job_id = self._job if isinstance(self._job, str) else error.job_id
        if self._feed:
            self._feed.end(error)
        elif not self._opened.done():
            self._opened.set_exception(error)

    def _connect(self) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        if isinstance(self._job, JobRequest):
            return self._gateways.open("POST", wire.JOBS, **self._job.arguments(repeat=self._backoff.tried))
        attempt, offset = self._feed.position()[1:3] if self._feed else self._after
        query = {"after": f"{attempt}.{offset}" if offset and attempt else None}
        return self._gateways.open("GET", self._path("feed"), query=query, timeout=retries.READ_TIMEOUT)

    def _path(self, action: str) -> str:
        return f"{wire.JOBS}/{segment(str(self._job))}/{action}"

    async def _read(self) -> None:
        """Returns once the feed has ended, or should move to another gateway."""
        decoder = wire.FrameDecoder()
        async with self._connect() as response:
            if response.content_type != wire.FRAMES:
                raise BusRefused(f"{response.url.origin()} does not answer as a gateway does")
            async for data in response.content.iter_any():
                try:
                    frames = decoder.feed(data)
                except msgspec.DecodeError as error:
                    raise BusRefused(f"The gateway's reply cannot be read: {error}") from None
                for frame in frames:
                    if self._take(frame).ended:
                        return
                if frames and isinstance(frames[-1], wire.Stalled):
                    self._gateways.avoid(response)
                    if await self._touch():
                        return
                while self._feed and self._feed.full():
                    await self._wait_for_reader(self._feed)
        raise Unanswered(f"The gateway at {response.url.origin()} broke off its reply")

    def _take(self, frame: wire.Frame) -> Feed:
        if isinstance(frame, wire.Opened):
            self._backoff.connected()
            return self._feed or self._open(frame)
        feed = self._feed
        assert feed
        if isinstance(frame, wire.Output):
            feed.take(frame.attempt, frame.data)
        elif isinstance(frame, wire.Began):
            feed.head = frame.head
        elif isinstance(frame, wire.Stalled):
            pass
        elif frame.outcome:
            feed.conclude(frame.outcome)
        elif frame.failure:
            raise frame.failure.refusal.error(frame.failure.status)
        return feed

    def _open(self, frame: wire.Opened) -> Feed:
        if isinstance(self._job, JobRequest):
            self.leave = wire.CallerLeave(self._job.token, frame.job_id)
        self._job = frame.job_id  # which also frees the request's body
        feed = self._feed = Feed(self, frame.job_id, frame, self._after)
        if self._opened.done():
            feed.close()
        else:
            self._opened.set_result(feed)
        return feed

    async def _wait_for_reader(self, feed: Feed) -> None:
        """Backpressure. A gateway drops a connection that is not read, so this keeps the job alive itself."""
        self._room.clear()
        feed.fall_behind()
        try:
            async with asyncio.timeout(self._touched + wire.HEARTBEAT_SECONDS - time.monotonic()):
                await self._room.wait()
        except TimeoutError:
            await self._touch()

    async def _touch(self) -> bool:
        """Tells Redis that the job still has its reader. False unless some gateway finds the job there."""
        self._touched = time.monotonic()
        try:
            await self._gateways.call(
                "POST", self._path("touch"), repeatable=True, timeout=retries.READ_TIMEOUT
            )
        except FabricError:
            return False
        return True
