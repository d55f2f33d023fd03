"""The core of every client: the SDK, the gateway and the commands all go through it."""

import functools
import warnings
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

import msgspec
from redis.asyncio import Redis, RedisCluster

from fabric import tracing
from fabric.bus import Bus, producer
from fabric.bus.errors import TooFewReplicas
from fabric.bus.keys import new_job_id, shard_of
from fabric.bus.schema import Submission
from fabric.bus.shard import Shard
from fabric.config import Limits
from fabric.core.budgets import Allowance, Budgets, TokenLimitReached
from fabric.core.feed import Feed, parse_cursor
from fabric.core.inbox import Inbox
from fabric.core.inspector import Inspector
from fabric.core.spec import idempotency_hash, make_spec
from fabric.errors import BusUnavailable, InvalidRequest, UnknownModel
from fabric.jobs import JobOptions, Quota, Request
from fabric.protocol import params, routes

if TYPE_CHECKING:
    from fabric.tracing.spans import Tracer

T = TypeVar("T")

MAX_BODY = 32 << 20
MAX_NAME = 256


class Session(Inspector):
    """Submits and reads jobs. It belongs to the event loop that first uses it.

    A `label` is any text, stored with the job.
    """

    def __init__(
        self,
        redis: str | Redis | RedisCluster | None = None,
        *,
        name: str | None = None,
        max_body: int = MAX_BODY,
    ) -> None:
        super().__init__(Bus(redis, name))
        self.max_body = max_body
        self._budgets = Budgets(self.bus, self._routing.all_shards)
        self._inboxes: dict[int, Inbox] = {}

    async def call(
        self, request: Request, options: JobOptions, *, label: str = "", quota: Quota | None = None
    ) -> Feed:
        """Submits an attached job, which lives as long as its feed is open."""
        if tracer := self._tracer:
            return await tracer.call(lambda r: self._call(r, options, label, quota), request, options)
        return await self._call(request, options, label, quota)

    async def submit(
        self, request: Request, options: JobOptions, *, label: str = "", quota: Quota | None = None
    ) -> str:
        """Submits a detached job, and returns its id."""
        if tracer := self._tracer:
            return await tracer.submit(lambda r: self._submit(r, options, label, quota), request, options)
        return await self._submit(request, options, label, quota)

    async def follow(self, job_id: str, after: str | None = None) -> Feed:
        """Reads any job, from its start or after a cursor. Closing the feed never cancels it."""
        inbox = self._inbox(shard_of(job_id))
        return await inbox.follow(job_id, ("", 0) if after is None else parse_cursor(after))

    async def check_budgets(self, options: JobOptions, *owners: tuple[str, str, Limits]) -> Allowance | None:
        """As `Budgets.check`, but the repeat of a job that exists costs nothing, and so is let through."""
        try:
            return await self._budgets.check(*owners)
        except TokenLimitReached as error:
            key = idempotency_hash(options)
            if key and await self._search_shards(lambda shard: producer.has_key(shard, key)):
                return error.allowance
            raise

    async def retry(self, job_id: str) -> str:
        """Submits a failed or cancelled job's request again, as a new detached job."""
        _, spec, progress, _ = await self._record(job_id)
        if progress.phase not in ("failed", "cancelled"):
            raise InvalidRequest(
                f"Job {job_id} is {progress.phase}. Only a failed or cancelled job is retried."
            )
        body = await self.bus.shard(shard_of(job_id)).body(job_id, spec.body_size)
        if body is None:
            raise InvalidRequest(f"The request of job {job_id} was not kept. Submit it again.", job_id=job_id)
        await self._routing.refresh()
        shard = self._routing.shard_for(spec.model, spec.route, JobOptions(requires=spec.requires))
        spec = msgspec.structs.replace(spec, detached=True, linger=None)
        return await self._inbox(shard).submit(Submission(new_job_id(shard), spec, body))

    async def aclose(self) -> None:
        """Cancels the attached jobs that are still open."""
        inboxes, self._inboxes = self._inboxes, {}
        for inbox in inboxes.values():
            await inbox.aclose()
        self._budgets.close()
        await super().aclose()

    @functools.cached_property
    def _tracer(self) -> "Tracer | None":
        """Decided at the first job, since a client is often made before its program sets a provider."""
        return tracing.tracer()

    async def _call(self, request: Request, options: JobOptions, label: str, quota: Quota | None) -> Feed:
        self._check(request)
        model = await self._routing.resolve(request.model, request.route)
        shard, submission = await self._prepare(request, model, options, False, label, quota)
        return await self._inbox(shard).call(submission, options.replicas)

    async def _submit(self, request: Request, options: JobOptions, label: str, quota: Quota | None) -> str:
        self._check(request)
        try:
            model = await self._routing.resolve(request.model, request.route)
        except UnknownModel as error:
            if not request.model:
                raise
            warnings.warn(f"{error} The job waits for such a worker.", stacklevel=2)
            model = request.model
        shard, submission = await self._prepare(request, model, options, True, label, quota)
        try:
            return await self._inbox(shard).submit(submission, options.replicas)
        except TooFewReplicas as error:  # the caller never learns the job's id, so it must not run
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
        quota: Quota | None,
    ) -> tuple[int, Submission]:
        options, pinned = await self._pin_to_previous_response(request, options)
        tenant, choice = self._routing.config.tenants.get(options.tenant), None
        if quota and quota.requires:
            options = msgspec.structs.replace(options, requires=(*options.requires, *quota.requires))
        if tenant and not quota:  # a gateway checks a key's budgets and its tenant's together
            await self.check_budgets(options, ("tenant", options.tenant, tenant))
        if model in self._routing.config.models:
            choice = self._routing.choose(model, request.route, options, any_target=pinned is not None)
            model = choice.first
        try:
            spec = make_spec(request, model, options, detached, label, quota, choice, tenant)
            # One job that cannot be encoded would fail all that are batched with it.
            msgspec.json.encode((spec.tenant, spec.content_type, spec.headers))
        except UnicodeEncodeError:
            raise InvalidRequest("A name, header or job option is not valid Unicode text.") from None
        shard = self._routing.shard_for(model, request.route, options) if pinned is None else pinned
        if (key := spec.idempotency_hash) and self._routing.shards[1:]:
            # Where a key hashes to changes as workers come and go, so its job may be in any shard.
            found = await self._search_shards(lambda shard: producer.has_key(shard, key))
            shard = found[0] if found else shard
        return shard, Submission(new_job_id(shard), spec, request.body)

    async def _pin_to_previous_response(
        self, request: Request, options: JobOptions
    ) -> tuple[JobOptions, int | None]:
        """A Responses turn that names an earlier one must run on the engine that stored it, in its shard."""
        previous = request.route == routes.RESPONSES and params.previous_response_id(request.body)
        if previous and (
            found := await self._search_shards(lambda s: producer.engine_of_response(s, previous))
        ):
            shard, engine = found
            return msgspec.structs.replace(options, requires=(*options.requires, f"engine={engine}")), shard
        return options, None

    async def _search_shards(self, look_up: Callable[[Shard], Awaitable[T | None]]) -> tuple[int, T] | None:
        """The first shard that has something, and what it has.

        If none has it and one is down, this raises: a wrong guess could run a job twice.
        """
        outage = None
        for number in self._routing.shards:
            try:
                if found := await look_up(self.bus.shard(number)):
                    return number, found
            except BusUnavailable as error:
                outage = error
        if outage:
            raise outage
        return None

    def _inbox(self, shard: int) -> Inbox:
        if shard not in self._inboxes:
            self._inboxes[shard] = Inbox(self.bus.shard(shard))
        return self._inboxes[shard]
