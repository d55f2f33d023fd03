"""The core of every client: the SDK, the gateway and the commands all go through it."""

import collections
import functools
import warnings
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import msgspec
from redis.asyncio import Redis, RedisCluster

from fabric import tracing
from fabric.bus import Bus, history, producer
from fabric.bus.errors import TooFewReplicas
from fabric.bus.keys import new_job_id, shard_of
from fabric.bus.schema import Submission
from fabric.bus.shard import Shard
from fabric.config import Limits
from fabric.core.budgets import Allowance, Budgets, TokenLimitReached
from fabric.core.feed import Feed, parse_cursor
from fabric.core.inbox import Inbox
from fabric.core.inspector import Inspector
from fabric.core.missing import expired
from fabric.core.spec import idempotency_hash, make_spec
from fabric.errors import BusUnavailable, InvalidRequest, UnknownModel
from fabric.jobs import JobOptions, Quota, Request
from fabric.protocol import params, routes

if TYPE_CHECKING:
    from fabric.tracing.spans import Tracer

T = TypeVar("T")

MAX_BODY = 32 << 20
MAX_NAME = 256


class RemoteCaller(NamedTuple):
    """One call of a gateway's client, which may come again through another gateway."""

    id: str
    """32 hex digits, with which its job's id ends. So a repeat joins that job."""
    job: str | None = None
    """The job that an earlier try made."""


class _Origin(NamedTuple):
    label: str
    quota: Quota | None
    caller: RemoteCaller | None
    budgets_checked: bool


def check_size(request: Request, max_body: int) -> None:
    if len(request.body) > max_body:
        raise InvalidRequest(f"The request's body is {len(request.body):,} bytes; the limit is {max_body:,}.")
    if len(request.model or "") > MAX_NAME or len(request.route) > MAX_NAME:
        raise InvalidRequest(f"A model's name and a route are at most {MAX_NAME} characters.")


def _job_id(shard: int, caller_id: str) -> str:
    return f"job-{shard}-{caller_id}"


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
        self,
        request: Request,
        options: JobOptions,
        *,
        label: str = "",
        quota: Quota | None = None,
        caller: RemoteCaller | None = None,
        budgets_checked: bool = False,
    ) -> Feed:
        """Submits an attached job. It lives as long as its feed is open, or until a remote caller leaves."""
        origin = _Origin(label, quota, caller, budgets_checked)
        if tracer := self._tracer:
            return await tracer.call(lambda r: self._call(r, options, origin), request, options)
        return await self._call(request, options, origin)

    async def submit(
        self,
        request: Request,
        options: JobOptions,
        *,
        label: str = "",
        quota: Quota | None = None,
        caller: RemoteCaller | None = None,
        budgets_checked: bool = False,
    ) -> str:
        """Submits a detached job, and returns its id."""
        origin = _Origin(label, quota, caller, budgets_checked)
        if tracer := self._tracer:
            return await tracer.submit(lambda r: self._submit(r, options, origin), request, options)
        return await self._submit(request, options, origin)

    async def follow(self, job_id: str, after: str | None = None) -> Feed:
        """Reads any job, from its start or after a cursor. Closing the feed never cancels it."""
        inbox = self._inbox(shard_of(job_id))
        return await inbox.follow(job_id, ("", 0) if after is None else parse_cursor(after))

    async def job_of(self, caller_id: str) -> str | None:
        """The job that a remote caller has made, if there is one."""
        await self._routing.keep_fresh()
        found = await self._search_shards(lambda s: producer.inspect(s, [_job_id(s.number, caller_id)]))
        return found[1][0].job if found else None

    async def job_to_resume(self, caller_id: str) -> str | None:
        """As `job_of`, but it raises if that job has ended and been deleted: a repeat would run it twice."""
        if job := await self.job_of(caller_id):
            return job
        if ended := await self._search_shards(lambda s: history.find(s, _job_id(s.number, caller_id))):
            raise expired(ended[1])
        return None

    async def touch(self, job_id: str) -> None:
        """Counts as a read of the job, which puts off both its cancelling and its expiry."""
        await self._inbox(shard_of(job_id)).touch(job_id)

    async def leave(self, leaves: Iterable[tuple[str, str]]) -> None:
        """Remote callers leave attached jobs. Each is a job's id and a caller's."""
        by_shard = collections.defaultdict(list)
        for job, caller_id in leaves:
            by_shard[shard_of(job)].append((job, _job_id(shard_of(job), caller_id)))
        for shard, callers in by_shard.items():
            await self._inbox(shard).leave_for(callers)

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

    async def _call(self, request: Request, options: JobOptions, origin: _Origin) -> Feed:
        check_size(request, self.max_body)
        model = await self._routing.resolve(request.model, request.route)
        shard, submission = await self._prepare(request, model, options, False, origin)
        return await self._inbox(shard).call(submission, options.replicas, remote=bool(origin.caller))

    async def _submit(self, request: Request, options: JobOptions, origin: _Origin) -> str:
        check_size(request, self.max_body)
        try:
            model = await self._routing.resolve(request.model, request.route)
        except UnknownModel as error:
            if not request.model:
                raise
            if not origin.caller:  # a remote caller gets the warning in its gateway's reply
                warnings.warn(f"{error} The job waits for such a worker.", stacklevel=2)
            model = request.model
        shard, submission = await self._prepare(request, model, options, True, origin)
        try:
            return await self._inbox(shard).submit(submission, options.replicas)
        except TooFewReplicas as error:  # the caller never learns the job's id, so it must not run
            await producer.cancel(self.bus.shard(shard), submission.job, str(error))
            raise

    async def _prepare(
        self, request: Request, model: str, options: JobOptions, detached: bool, origin: _Origin
    ) -> tuple[int, Submission]:
        label, quota, caller, budgets_checked = origin
        options, pinned = await self._pin_to_previous_response(request, options)
        tenant, choice = self._routing.config.tenants.get(options.tenant), None
        if quota and quota.requires:
            options = msgspec.structs.replace(options, requires=(*options.requires, *quota.requires))
        if tenant and not (quota or budgets_checked):  # a gateway checks a key's and its tenant's together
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
        if caller and caller.job:
            return shard_of(caller.job), Submission(caller.job, spec, request.body)
        shard = self._routing.shard_for(model, request.route, options) if pinned is None else pinned
        if (key := spec.idempotency_hash) and self._routing.shards[1:]:
            # Where a key hashes to changes as workers come and go, so its job may be in any shard.
            found = await self._search_shards(lambda shard: producer.has_key(shard, key))
            shard = found[0] if found else shard
        return shard, Submission(
            _job_id(shard, caller.id) if caller else new_job_id(shard), spec, request.body
        )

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
