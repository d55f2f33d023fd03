"""Makes jobs of a batch's requests, in the name of the key that made the batch and within its limits.

A request's job is detached, and has an idempotency key from the batch and the line's number. So it goes on
when its gateway dies, and the next run finds it again.
"""

import asyncio
import contextlib
import sys
from collections.abc import Container, Sequence

from msgspec.structs import replace

from fabric.bus.api_keys import ApiKey, ApiKeys
from fabric.bus.batcher import MAX_ITEMS
from fabric.bus.file_index import FileIndex
from fabric.bus.schema.files import BatchError
from fabric.core.session import Session
from fabric.core.spec import HOUR, idempotency_hash
from fabric.errors import BusUnavailable, FabricError, InvalidRequest, JobNotFound, JobTimeout, QueueFull
from fabric.gateway.auth import Grant
from fabric.gateway.batches.lease import Lease
from fabric.gateway.batches.parts import Answer
from fabric.gateway.errors import Forbidden, Unauthorized
from fabric.gateway.rate_limits import RateLimits
from fabric.gateway.routes.models import ModelRoutes
from fabric.jobs import JobOptions, Request
from fabric.protocol.batch import RequestLine
from fabric.protocol.json import dumps

PRIORITY = -10
_RETRY_IN = 0.5
_GRACE = 60  # seconds by which a job outlives its batch, so that the batch's expiry is what ends it


class BatchJobs:
    def __init__(self, session: Session, index: FileIndex, pipelines: Container[str], lease: Lease) -> None:
        self._session, self._index, self._pipelines, self._lease = session, index, pipelines, lease
        self._models, self._rate_limits = ModelRoutes(session, ()), RateLimits(session)
        self._grant = Grant()
        self._options = JobOptions(tenant=lease.batch.tenant)
        self.requires: tuple[str, ...] = ()
        self.max_jobs = sys.maxsize
        """The lower of the key's and the tenant's."""

    async def authorize(self) -> None:
        """Reads the limits as they are now. Fails the batch if they do not let it go on."""
        batch = self._lease.batch
        tenant = (await self._session.config()).tenants.get(batch.tenant)
        try:
            key = await self._key()
            self._grant = Grant(key, tenant) if key else Grant()
            options = self._grant.options({"preemptible": "true", **batch.options}, True)
        except (Unauthorized, Forbidden) as error:
            return await self._lease.end_as("failed", BatchError(error.code, str(error)))
        time_left = max(batch.expires - self._lease.now, 0) + _GRACE
        owners = [limits for limits in (key, tenant) if limits]
        self._options = replace(
            options,
            priority=options.priority if "priority" in batch.options else min(options.priority, PRIORITY),
            timeout=min(options.timeout or time_left, time_left),
            # A job must last until its line is saved, also with no reader. If Redis loses it, it runs again.
            keep=min([HOUR, *(limits.max_keep or HOUR for limits in owners)]),
            linger=None,
            replicas=0,
        )
        self.requires = (*options.requires, *(key.requires if key else ()))
        self.max_jobs = min((limits.max_jobs for limits in owners if limits.max_jobs), default=sys.maxsize)
        return None

    async def resolve(self, line: RequestLine) -> str:
        if line.model in self._pipelines:
            raise InvalidRequest("A pipeline runs in one gateway, so a batch cannot use it")
        return await self._models.resolve(self._grant, Request(line.route, dumps(line.body), line.model))

    async def submit(self, number: int, line: RequestLine) -> str:
        request = Request(line.route, dumps(line.body), line.model or self._lease.batch.models[""])
        request = replace(request, model=await self._models.resolve(self._grant, request))
        options = self._keyed(number)
        await self._rate_limits.count(self._grant, options, headers={})
        await self._lease.confirm()
        return await self._session.submit(request, options, quota=self._grant.quota, budgets_checked=True)

    async def result(self, job: str) -> Answer | FabricError | None:
        """How a job ends. None if it must be submitted again: Redis lost it, or it timed out in the queue."""
        while True:
            try:
                feed = await self._session.follow(job)
                break
            except JobNotFound:
                return None
            except (BusUnavailable, QueueFull):
                await asyncio.sleep(_RETRY_IN)
        with feed:
            try:
                piece = await feed.read()
            except FabricError as error:
                if feed.outcome and (feed.outcome.attempts or not isinstance(error, JobTimeout)):
                    return error
                await self.forget([job])
                return None
        assert feed.outcome
        content_type = feed.head.content_type if feed.head else ""
        tokens = feed.outcome.input_tokens, feed.outcome.output_tokens
        return Answer(job, piece.data if piece else b"", content_type, *tokens)

    async def stop(self, numbers: Sequence[int]) -> dict[int, Answer]:
        """Cancels the jobs that any run has submitted for these lines, and returns the answers so far."""
        await self._lease.confirm()
        hashes = [idempotency_hash(self._keyed(number)) or "" for number in numbers]
        jobs: dict[int, str] = {}
        for shard in await self._session.shards():
            with contextlib.suppress(BusUnavailable):  # the jobs of a shard that is down will time out
                found = await self._index.find_jobs(shard, hashes)
                jobs |= {number: job for number, job in zip(numbers, found, strict=True) if job}
        answers = await asyncio.gather(*map(self._stop, jobs.values()))
        return {number: answer for number, answer in zip(jobs, answers, strict=True) if answer}

    async def forget(self, jobs: Sequence[str]) -> None:
        """One call to Redis at a time, so other requests get their turn. If one fails, the rest expire."""
        for start in range(0, len(jobs), MAX_ITEMS):
            calls = map(self._session.forget, jobs[start : start + MAX_ITEMS])
            if any(await asyncio.gather(*calls, return_exceptions=True)):
                return

    async def _stop(self, job: str) -> Answer | None:
        with contextlib.suppress(JobNotFound):
            if (await self._session.cancel(job, "Its batch has ended.")).state == "done":
                return result if isinstance(result := await self.result(job), Answer) else None
        await self.forget([job])
        return None

    async def _key(self) -> ApiKey | None:
        batch = self._lease.batch
        if batch.key is None:
            return None
        name, created = batch.key
        key = await ApiKeys(self._session.bus).named(name)
        if not (key and (key.created, key.tenant) == (created, batch.tenant)):
            raise Unauthorized("The key that made this batch has been revoked")
        if key.expires and key.expires <= self._lease.now:
            raise Unauthorized("The key that made this batch has expired")
        return key

    def _keyed(self, number: int) -> JobOptions:
        return replace(self._options, idempotency_key=f"{self._lease.batch.id}:{number}")
