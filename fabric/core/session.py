"""The core of every client: the SDK, the gateway and the commands all go through it."""

import contextlib
import functools
import warnings
from typing import TYPE_CHECKING, Literal, Self

import msgspec
from redis.asyncio import Redis, RedisCluster

from fabric import tracing
from fabric.bus import Bus, admin, producer
from fabric.bus.batcher import Batcher
from fabric.bus.errors import TooFewReplicas
from fabric.bus.keys import new_job_id, shard_of
from fabric.bus.schema import Submission
from fabric.core.feed import Feed, parse_cursor
from fabric.core.inbox import Inbox, not_found
from fabric.core.routing import Catalog
from fabric.core.spec import specify
from fabric.errors import BusUnavailable, InvalidRequest, UnknownModel
from fabric.fleet import Fleet, ShardSettings
from fabric.jobs import JobOptions, JobStatus, Request, State
from fabric.protocol import params, routes

if TYPE_CHECKING:
    from fabric.tracing.spans import Tracer

MAX_BODY = 32 << 20
MAX_NAME = 256


class Session:
    """Belongs to the event loop that first uses it.

    A `quota` is a name and the most unfinished jobs that it may have in a shard. A `label` is any
    text, stored with the job.
    """

    def __init__(
        self,
        redis: str | Redis | RedisCluster | None = None,
        *,
        name: str | None = None,
        max_body: int = MAX_BODY,
    ) -> None:
        self.bus = Bus(redis, name)
        self.max_body = max_body
        self._catalog = Catalog(self.bus)
        self._inboxes: dict[int, Inbox] = {}
        self._forgetting: dict[int, Batcher[str, None]] = {}

    async def call(
        self, request: Request, options: JobOptions, *, label: str = "", quota: tuple[str, int] | None = None
    ) -> Feed:
        """Submits an attached job, which lives as long as its feed is open."""
        if tracer := self._tracer:
            return await tracer.call(lambda r: self._call(r, options, label, quota), request, options)
        return await self._call(request, options, label, quota)

    async def submit(
        self, request: Request, options: JobOptions, *, label: str = "", quota: tuple[str, int] | None = None
    ) -> str:
        """Submits a detached job, and returns its id."""
        if tracer := self._tracer:
            return await tracer.submit(lambda r: self._submit(r, options, label, quota), request, options)
        return await self._submit(request, options, label, quota)

    async def follow(self, job_id: str, after: str | None = None) -> Feed:
        """Reads any job, from its start or after a cursor. Closing the feed never cancels it."""
        inbox = self._inbox(shard_of(job_id))
        return await inbox.follow(job_id, ("", 0) if after is None else parse_cursor(after))

    async def resolve(self, model: str | None, route: str) -> str:
        """The full name of a model, or of the only one."""
        return await self._catalog.resolve(model, route)

    async def status(self, job_id: str) -> JobStatus:
        return _status(await self._record(job_id))

    async def cancel(self, job_id: str, reason: str = "") -> JobStatus:
        """Has no effect on a job that has ended."""
        reason = reason[:1000].encode(errors="backslashreplace").decode() or "The job was cancelled."
        await producer.cancel(self.bus.shard(shard_of(job_id)), job_id, reason)
        return await self.status(job_id)

    async def retry(self, job_id: str) -> str:
        """Submits a failed or cancelled job's request again, as a new detached job."""
        _, spec, progress, _ = await self._record(job_id)
        if progress.phase not in ("failed", "cancelled"):
            raise InvalidRequest(
                f"Job {job_id} is {progress.phase}. Only a failed or cancelled job is retried."
            )
        body = await self.bus.shard(shard_of(job_id)).body(job_id, spec.volume)
        if body is None:
            raise InvalidRequest(f"The request of job {job_id} was not kept. Submit it again.", job_id=job_id)
        await self._catalog.refresh()
        shard = self._catalog.shard_for(spec.model, spec.route, JobOptions(requires=spec.requires))
        spec = msgspec.structs.replace(spec, detached=True, linger=None)
        return await self._inbox(shard).submit(Submission(new_job_id(shard), spec, body))

    async def forget(self, job_id: str) -> None:
        """Deletes a job now, if it has ended."""
        if (shard := shard_of(job_id)) not in self._forgetting:
            self._forgetting[shard] = Batcher(functools.partial(producer.forget, self.bus.shard(shard)))
        await self._forgetting[shard].put(job_id)

    async def jobs(self, *, state: State | None = None, limit: int = 100) -> list[JobStatus]:
        """Up to `limit` unfinished or kept jobs, the latest first."""
        await self._catalog.refresh()
        indexes: list[Literal["due", "kept"]] = ["due"] if state in ("queued", "running") else ["kept"]
        found: list[JobStatus] = []
        for shard in self._catalog.shards:
            for index in indexes if state else ["due", *indexes]:
                records = await producer.search(self.bus.shard(shard), index, state, limit)
                found += map(_status, records)
        return sorted({job.id: job for job in found}.values(), key=lambda job: -job.submitted)[:limit]

    async def models(self) -> list[str]:
        """The models that a worker has served in the last day."""
        await self._catalog.refresh()
        return sorted(self._catalog.routes)

    async def shards(self) -> list[int]:
        await self._catalog.refresh()
        return list(self._catalog.shards)

    async def fleet(self) -> Fleet:
        return await self._catalog.fleet()

    async def drain(self, worker: str, *, undo: bool = False) -> int:
        """Drains the live workers with this name or id, and returns how many there are."""
        await self._catalog.refresh()
        return sum([await admin.drain(self.bus.shard(n), worker, not undo) for n in self._catalog.shards])

    async def configure(self, shard: int = 0, **changes: object) -> ShardSettings:
        try:
            msgspec.convert(changes, ShardSettings)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"Bad setting: {str(error).replace('`$.', '`')}") from None
        return await admin.configure(self.bus.shard(shard), changes)

    async def ping(self) -> None:
        await self.bus.shard(0).link.call("PING")

    async def aclose(self) -> None:
        """Cancels the attached jobs that are still open."""
        inboxes, self._inboxes = self._inboxes, {}
        for inbox in inboxes.values():
            await inbox.aclose()
        for batcher in self._forgetting.values():
            batcher.close()
        self._catalog.close()
        await self.bus.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    @functools.cached_property
    def _tracer(self) -> "Tracer | None":
        """Decided at the first job, since a client is often made before its program sets a provider."""
        return tracing.tracer()

    async def _call(
        self, request: Request, options: JobOptions, label: str, quota: tuple[str, int] | None
    ) -> Feed:
        self._check(request)
        model = await self._catalog.resolve(request.model, request.route)
        shard, submission = await self._prepare(request, model, options, False, label, quota)
        return await self._inbox(shard).call(submission, options.replicas)

    async def _submit(
        self, request: Request, options: JobOptions, label: str, quota: tuple[str, int] | None
    ) -> str:
        self._check(request)
        try:
            model = await self._catalog.resolve(request.model, request.route)
        except UnknownModel as error:
            if not request.model:
                raise
            warnings.warn(f"{error} The job waits for such a worker.", stacklevel=2)
            model = request.model
        shard, submission = await self._prepare(request, model, options, True, label, quota)
        try:
            return await self._inbox(shard).submit(submission, options.replicas)
        except TooFewReplicas as error:  # nobody will learn its id, so it must not run
            await producer.cancel(self.bus.shard(shard), submission.job, str(error))
            raise

    def _check(self, request: Request) -> None:
        if len(request.body) > self.max_body:
            raise InvalidRequest(
                f"The request's body is {len(request.body):,} bytes; the limit is {self.max_body:,}."
            )
        if len(request.model or "") > MAX_NAME or len(request.route) > MAX_NAME:
            raise InvalidRequest(f"A model's name and a route are at most {MAX_NAME} characters.")

    async def _prepare(
        self,
        request: Request,
        model: str,
        options: JobOptions,
        detached: bool,
        label: str,
        quota: tuple[str, int] | None,
    ) -> tuple[int, Submission]:
        options, pinned = await self._pin_to_previous_response(request, options)
        try:
            spec = specify(request, model, options, detached, label, quota)
            # One job that cannot be encoded would fail all that are batched with it.
            msgspec.json.encode((spec.tenant, spec.content_type, spec.headers))
        except UnicodeEncodeError:
            raise InvalidRequest("A name, header or job option is not valid Unicode text.") from None
        shard = self._catalog.shard_for(model, request.route, options) if pinned is None else pinned
        if spec.once and self._catalog.shards[1:]:  # workers come and go, and with them where a key hashes to
            for other in self._catalog.shards:
                with contextlib.suppress(BusUnavailable):
                    shard = other if await producer.has_key(self.bus.shard(other), spec.once) else shard
        return shard, Submission(new_job_id(shard), spec, request.body)

    async def _pin_to_previous_response(
        self, request: Request, options: JobOptions
    ) -> tuple[JobOptions, int | None]:
        """A Responses turn that names an earlier one must run on the engine that stored it, in its shard."""
        if request.route == routes.RESPONSES and (previous := params.previous_response_id(request.body)):
            for shard in self._catalog.shards:
                with contextlib.suppress(BusUnavailable):
                    if engine := await producer.engine_of_response(self.bus.shard(shard), previous):
                        requires = (*options.requires, f"engine={engine}")
                        return msgspec.structs.replace(options, requires=requires), shard
        return options, None

    def _inbox(self, shard: int) -> Inbox:
        if shard not in self._inboxes:
            self._inboxes[shard] = Inbox(self.bus.shard(shard))
        return self._inboxes[shard]

    async def _record(self, job_id: str) -> producer.Record:
        if record := await producer.inspect(self.bus.shard(shard_of(job_id)), job_id):
            return record
        raise not_found(job_id)


def _status(record: producer.Record) -> JobStatus:
    job, spec, progress, waiting_for = record
    return JobStatus(
        id=job,
        state=progress.phase,
        model=spec.model,
        route=spec.route,
        tenant=spec.tenant,
        priority=spec.priority,
        requires=spec.requires,
        detached=spec.detached,
        streamed=spec.streamed,
        submitted=progress.submitted / 1000,
        started=progress.started and progress.started / 1000,
        began=progress.began and progress.began / 1000,
        ended=progress.ended and progress.ended / 1000,
        attempts=progress.attempts,
        worker=progress.worker_name,
        waiting_for=waiting_for,
        code=progress.code,
        reason=progress.reason,
        setbacks=progress.setbacks,
        label=spec.label,
    )
