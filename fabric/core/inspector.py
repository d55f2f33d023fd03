"""Looks at jobs and at the fleet, and administers them: all that a client does but submit and read."""

import functools
from typing import Any, Self

import msgspec

from fabric.bus import Bus, admin, history, producer
from fabric.bus.batcher import Batcher
from fabric.bus.keys import shard_of
from fabric.config import FleetConfig
from fabric.core.inbox import not_found
from fabric.core.job_search import JobFilter, JobSearch
from fabric.core.routing import RoutingTable
from fabric.errors import InvalidRequest, validation_message
from fabric.fleet import Fleet, ShardSettings
from fabric.jobs import JobStatus


class Inspector:
    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self._routing = RoutingTable(bus)
        self._search = JobSearch(bus, self._routing)
        self._deletions: dict[int, Batcher[str, None]] = {}

    async def resolve(self, model: str | None, route: str) -> str:
        """The full name of a model, or of the only one."""
        return await self._routing.resolve(model, route)

    async def status(self, job_id: str) -> JobStatus:
        return (await self._record(job_id)).status()

    async def cancel(self, job_id: str, reason: str = "") -> JobStatus:
        """Has no effect on a job that has ended."""
        if record := await producer.cancel(self.bus.shard(shard_of(job_id)), job_id, _reason(reason)):
            return record.status()
        raise not_found(job_id)

    async def cancel_tenant(self, tenant: str, reason: str = "") -> tuple[int, int]:
        """Cancels a tenant's unfinished jobs and deletes its finished ones. Returns how many of each."""
        if not tenant or tenant != tenant.encode(errors="replace").decode():
            raise InvalidRequest("A tenant's name must be text, and not empty.")
        cancelled = deleted = 0
        for shard in map(self.bus.shard, await self.shards()):
            cancelled += await producer.cancel_tenant(shard, tenant, _reason(reason), "due")
            deleted += await producer.cancel_tenant(shard, tenant, _reason(reason), "kept")
        return cancelled, deleted

    async def forget(self, job_id: str) -> None:
        """Deletes a job now, if it has ended."""
        if (shard := shard_of(job_id)) not in self._deletions:
            self._deletions[shard] = Batcher(functools.partial(producer.forget, self.bus.shard(shard)))
        await self._deletions[shard].put(job_id)

    async def explain(self, job_id: str) -> JobStatus:
        """As `status`, but an ended job comes from the history, which has its token counts and outlasts it.

        A remote caller that uses its token again gives a new job the id of an ended one.
        """
        shard = self.bus.shard(shard_of(job_id))
        stored = next((record.status() for record in await producer.inspect(shard, [job_id])), None)
        if stored and not stored.ended:
            return stored
        if status := await history.find(shard, job_id) or stored:
            return status
        raise not_found(job_id)

    async def jobs(self, **wanted: Any) -> list[JobStatus]:
        """The latest first. The keywords are the fields of `JobFilter`."""
        await self._routing.refresh()
        return await self._search.latest(JobFilter(**wanted))

    async def move(self, job_id: str) -> JobStatus:
        """Hands a running job over to another worker."""
        began = (await self._record(job_id)).progress.began
        return (await admin.move(self.bus.shard(shard_of(job_id)), job_id, began)).status()

    async def models(self) -> list[str]:
        """What a caller can ask for: the served models and the model names."""
        await self._routing.refresh()
        return sorted(self._routing.offered)

    async def served_models(self) -> list[str]:
        """The models that a worker has served in the last day."""
        await self._routing.refresh()
        return sorted(self._routing.routes)

    async def config(self) -> FleetConfig:
        """As of a few seconds ago, at most."""
        await self._routing.keep_fresh()
        return self._routing.config

    async def shards(self, *, retired: bool = False) -> list[int]:
        await self._routing.refresh()
        return self._routing.all_shards() if retired else list(self._routing.shards)

    async def fleet(self) -> Fleet:
        return await self._routing.fleet()

    async def drain(self, worker: str, *, undo: bool = False) -> int:
        """Drains the live workers with this name or id, and returns how many there are."""
        await self._routing.refresh()
        return sum([await admin.drain(self.bus.shard(n), worker, not undo) for n in self._routing.shards])

    async def configure(self, shard: int = 0, /, **changes: object) -> ShardSettings:
        try:
            msgspec.convert(changes, ShardSettings)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"Bad setting: {validation_message(error)}") from None
        return await admin.configure(self.bus.shard(shard), changes)

    async def ping(self) -> None:
        """Raises unless Redis takes writes. PING would not do, since a replica answers it too.

        The script changes nothing, but it declares that it may write, and Redis checks that first.
        """
        await admin.configure(self.bus.shard(0), {})

    async def aclose(self) -> None:
        for batcher in self._deletions.values():
            batcher.close()
        await self._routing.aclose()
        await self.bus.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _record(self, job_id: str) -> producer.Record:
        if records := await producer.inspect(self.bus.shard(shard_of(job_id)), [job_id]):
            return records[0]
        raise not_found(job_id)


def _reason(text: str) -> str:
    return text[:1000].encode(errors="backslashreplace").decode() or "The job was cancelled."
