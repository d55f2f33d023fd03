"""A session over HTTP, for a client that has gateways' URLs and a key but no Redis login."""

import asyncio
import contextlib
import functools
import logging
import math
import time
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

import msgspec

from fabric import tracing
from fabric.bus.batcher import Batcher
from fabric.bus.keys import shard_of
from fabric.core.feed import Feed, parse_cursor
from fabric.core.session import check_size
from fabric.errors import FabricError, JobNotFound
from fabric.fleet import Fleet
from fabric.jobs import JobOptions, JobStatus, Request
from fabric.sdk import retries, wire
from fabric.sdk.bodies import GivenOptions
from fabric.sdk.gateways import Gateways
from fabric.sdk.remote_feed import FeedReader, JobRequest, wait_to_retry

if TYPE_CHECKING:
    from fabric.tracing.spans import Tracer

_CLOSE_SECONDS = 2
_DEFAULTS = msgspec.structs.asdict(JobOptions())

log = logging.getLogger(__name__)


class HttpSession:
    """Does what core's `Session` does for the SDK. It belongs to the event loop that first uses it."""

    def __init__(self, urls: str | Iterable[str], api_key: str | None, max_body: int) -> None:
        self._gateways = Gateways(urls, api_key)
        self._max_body = max_body
        self._readers: set[FeedReader] = set()
        self._leaves = Batcher[wire.CallerLeave, None](self._send_leaves)

    async def call(self, request: Request, options: JobOptions) -> Feed:
        if tracer := self._tracer:
            return await tracer.call(lambda r: self._call(r, options), request, options)
        return await self._call(request, options)

    async def submit(self, request: Request, options: JobOptions) -> str:
        if tracer := self._tracer:
            return await tracer.submit(lambda r: self._submit(r, options), request, options)
        return await self._submit(request, options)

    async def follow(self, job_id: str, after: str | None = None) -> Feed:
        shard_of(job_id)
        position = ("", 0) if after is None else parse_cursor(after)
        return await self._read(FeedReader(self._gateways, job_id, position))

    async def status(self, job_id: str) -> JobStatus:
        return await self._about(job_id, "GET", "")

    async def cancel(self, job_id: str, reason: str = "") -> JobStatus:
        return await self._about(job_id, "POST", "/cancel", json=wire.Cancellation(reason[:1000]))

    async def resolve(self, model: str | None, route: str) -> str:
        return cast(str, await self._ask("GET", wire.MODEL, str, query={"model": model, "route": route}))

    async def fleet(self) -> Fleet:
        """Not tried again: its callers have something else to do when no gateway answers."""
        return cast(
            Fleet, await self._gateways.call("GET", wire.FLEET, reply=Fleet, timeout=retries.READ_TIMEOUT)
        )

    async def aclose(self) -> None:
        """Cancels the attached jobs that are still open."""
        with contextlib.suppress(TimeoutError):  # Redis then cancels the jobs after `caller_grace`
            async with asyncio.timeout(_CLOSE_SECONDS):
                for reader in self._readers:
                    reader.close()
                while self._readers:
                    await asyncio.wait([reader.task for reader in self._readers])
                await self._leaves.settle()
        for reader in self._readers:
            reader.task.cancel()
        self._leaves.close()
        await self._gateways.aclose()

    @functools.cached_property
    def _tracer(self) -> "Tracer | None":
        return tracing.tracer()

    async def _call(self, request: Request, options: JobOptions) -> Feed:
        return await self._read(FeedReader(self._gateways, self._job_request(request, options)))

    async def _submit(self, request: Request, options: JobOptions) -> str:
        job = self._job_request(request, options)
        job.headers["Prefer"] = "respond-async"
        backoff = retries.Backoff(job.patience)
        while True:
            try:
                accepted: wire.Accepted = await self._gateways.call(
                    "POST", wire.JOBS, reply=wire.Accepted, **job.arguments(repeat=backoff.tried)
                )
                break
            except FabricError as error:
                await wait_to_retry(backoff, error)
        if accepted.warning:
            warnings.warn(accepted.warning, stacklevel=2)
        return accepted.id

    def _job_request(self, request: Request, options: JobOptions) -> JobRequest:
        check_size(request, self._max_body)
        token, texts = wire.new_token(), msgspec.json.encode(_as_text(options)).decode()
        query = wire.JobQuery(
            route=request.route, model=request.model, stream=request.streamed, options=texts
        )
        return JobRequest(
            token,
            msgspec.structs.asdict(query),
            {**request.headers, "Content-Type": request.content_type, wire.CALLER: token},
            request.body,
            # A job that too few replicas confirmed is cancelled, and a repeat would find that one.
            patience=0 if options.replicas else retries.PATIENCE,
            deadline=time.monotonic() + (options.timeout or math.inf),
        )

    async def _read(self, reader: FeedReader) -> Feed:
        def ended(task: asyncio.Task[None]) -> None:
            self._readers.discard(reader)
            if reader.leave:
                self._leaves.put(reader.leave)

        self._readers.add(reader)
        reader.task.add_done_callback(ended)
        return await reader.opened()

    async def _send_leaves(self, leaves: list[wire.CallerLeave]) -> list[None]:
        try:
            await self._ask("POST", wire.LEAVE, Any, json=leaves)
        except FabricError as error:
            log.info("%s. Jobs that were closed meanwhile end after `caller_grace`.", error)
        return [None] * len(leaves)

    async def _about(self, job_id: str, method: str, action: str, **options: Any) -> JobStatus:
        shard_of(job_id)  # refuses a malformed id, which must not get into the path
        try:
            return cast(
                JobStatus, await self._ask(method, f"{wire.JOBS}/{job_id}{action}", JobStatus, **options)
            )
        except JobNotFound as error:
            error.job_id = job_id
            raise

    async def _ask(self, method: str, path: str, reply: Any, **options: Any) -> Any:
        """A request that is safe to repeat, and makes no job."""
        backoff = retries.Backoff()
        while True:
            try:
                return await self._gateways.call(
                    method, path, reply=reply, repeatable=True, timeout=retries.READ_TIMEOUT, **options
                )
            except FabricError as error:
                await wait_to_retry(backoff, error, makes_job=False)


def _as_text(options: JobOptions) -> dict[str, str]:
    """Only the options that the caller chose, so that the key's defaults stand for the others."""
    given = options.given if isinstance(options, GivenOptions) else ()
    return {
        name: wire.requires_text(value) if isinstance(value, tuple) else str(value)
        for name, default in _DEFAULTS.items()
        if (value := getattr(options, name)) != default or name in given
    }
