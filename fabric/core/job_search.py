"""Finds jobs in every shard: unfinished, kept, or remembered by the history."""

import heapq
from collections.abc import AsyncIterator
from typing import Annotated

from msgspec import Meta, Struct

from fabric.bus import Bus, history, listing
from fabric.bus.producer import Record
from fabric.bus.shard import Shard
from fabric.core.routing import RoutingTable
from fabric.fleet import find_model
from fabric.jobs import JobStatus, State

_REMEMBERED_SEARCHES = 100
_REMEMBERED_JOBS = 500


class JobFilter(Struct, frozen=True, forbid_unknown_fields=True):
    """Which jobs to list."""

    state: State | None = None
    tenant: str | None = None
    model: str | None = None
    """The served model, or the model name that was asked for."""
    since: float = 0
    """Leaves out the jobs that ended before then."""
    kept: bool | None = None
    """Where to look for ended jobs: among the kept ones, in the history, which is quicker, or in both."""
    limit: Annotated[int, Meta(ge=1, le=100_000)] = 100

    def matches(self, state: State, tenant: str, model: str, name: str | None) -> bool:
        return (
            self.state in (None, state)
            and self.tenant in (None, tenant)
            and (self.model is None or find_model(self.model, (model, name or "")) is not None)
        )


class JobSearch:
    """A search that is repeated, as an open console does, reads only what the history has gained since."""

    def __init__(self, bus: Bus, routing: RoutingTable) -> None:
        self._bus, self._routing = bus, routing
        # By shard and filter: the newest entry of the history at that time, and what was found.
        self._earlier: dict[tuple[int, JobFilter], tuple[history.HistoryEntry | None, list[JobStatus]]] = {}

    async def latest(self, wanted: JobFilter) -> list[JobStatus]:
        """By when they were submitted."""
        unfinished = wanted.state in ("queued", "running")
        models = self._models(wanted.model)

        def in_lane(model: str, tenant: str) -> bool:
            return wanted.tenant in (None, tenant) and (not models or model.removesuffix(":latest") in models)

        found: list[JobStatus] = []
        for shard in map(self._bus.shard, self._routing.all_shards()):
            if unfinished or not wanted.state:
                started = wanted.state == "running"
                jobs = listing.unfinished(shard, in_lane, started=started, batch=wanted.limit)
                found += await _take(jobs, wanted)
            if not unfinished and wanted.kept is not False:
                found += await _take(listing.kept(shard), wanted)
            if not unfinished and wanted.kept is not True:
                found += await self._in_history(shard, wanted)
        found.sort(key=lambda job: job.submitted)  # of two jobs with one id, the later one is shown
        distinct = {job.id: job for job in found}.values()
        return heapq.nlargest(wanted.limit, distinct, key=lambda job: job.submitted)

    def _models(self, model: str | None) -> set[str]:
        """The models whose lanes may hold jobs for this model or model name."""
        if model is None:
            return set()
        behind = self._routing.config.behind(model, with_idle=True)
        return {each.removesuffix(":latest") for each in (model, *behind)}

    async def _in_history(self, shard: Shard, wanted: JobFilter) -> list[JobStatus]:
        after, earlier = self._earlier.pop((shard.number, wanted), (None, []))
        newest, found = None, list[JobStatus]()
        async for entry in history.latest(shard, after):
            newest, job = newest or entry, entry.record
            if len(found) == wanted.limit or job.ended < wanted.since * 1000:
                break
            if wanted.matches(job.state, job.tenant, job.model, job.name):
                found.append(entry.status())
        found = (found + earlier)[: wanted.limit]
        if len(found) <= _REMEMBERED_JOBS:
            self._earlier[shard.number, wanted] = newest or after, found
            if len(self._earlier) > _REMEMBERED_SEARCHES:
                del self._earlier[next(iter(self._earlier))]
        return found


async def _take(records: AsyncIterator[Record], wanted: JobFilter) -> list[JobStatus]:
    found = []
    async for record in records:
        job = record.status()
        in_time = job.ended is None or job.ended >= wanted.since
        if in_time and wanted.matches(job.state, job.tenant, job.model, job.name):
            found.append(job)
        if len(found) == wanted.limit:
            break
    return found
