"""What has ended, over all shards: sums of usage, and the history of single jobs."""

import asyncio
import collections
import contextlib
import datetime
import heapq
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Literal, NamedTuple

from fabric.bus import history, usage
from fabric.bus.keys import shard_of
from fabric.bus.schema.records import USAGE_COUNTS, USAGE_DAYS
from fabric.bus.shard import Shard
from fabric.bus.usage import Owners, UsageCounts
from fabric.core.inspector import Inspector
from fabric.fleet import find_model
from fabric.jobs import JobStatus, State

Grouping = Literal["tenant", "key", "model", "day"]

_DAYS_AT_ONCE = 8


class JobFilter(NamedTuple):
    state: State | None = None
    tenant: str | None = None
    model: str | None = None
    """The served model, or the model name that was asked for."""
    since: float = 0
    """Leaves out the jobs that ended before then."""
    kept: bool = False
    """Leaves out those that only the history has."""

    def matches(self, job: JobStatus) -> bool:
        return (
            self.state in (None, job.state)
            and self.tenant in (None, job.tenant)
            and (self.model is None or find_model(self.model, (job.model, job.name or "")) is not None)
            and (job.ended is None or job.ended >= self.since)
        )


async def explain(inspector: Inspector, job_id: str) -> JobStatus:
    """A job that has ended and is remembered, or else one that is unfinished or kept."""
    return await history.find(inspector.bus.shard(shard_of(job_id)), job_id) or await inspector.status(job_id)


async def list_jobs(inspector: Inspector, wanted: JobFilter, limit: int) -> list[JobStatus]:
    """Up to `limit` jobs, unfinished, kept or remembered, the latest first."""
    found = {
        job.id: job for job in await inspector.jobs(state=wanted.state, limit=limit, where=wanted.matches)
    }
    if wanted.kept or wanted.state in ("queued", "running"):
        return list(found.values())
    for number in await inspector.shards(retired=True):
        ended: dict[str, JobStatus] = {}
        async for job in history.latest(inspector.bus.shard(number)):
            if len(ended) == limit or (job.ended or 0) < wanted.since:
                break
            if wanted.matches(job):
                ended[job.id] = job
        found |= ended
    return heapq.nlargest(limit, found.values(), key=lambda job: job.submitted)


async def usage_days(
    inspector: Inspector, since: datetime.date | None = None, until: datetime.date | None = None
) -> AsyncGenerator[tuple[Shard, int, dict[bytes, bytes]], None]:
    """The rows of each shard and day that has any, as `usage.rows` gives them. Both dates are included."""
    for shard in map(inspector.bus.shard, await inspector.shards(retired=True)):
        today = await usage.today(shard)
        first = max(today - USAGE_DAYS, usage.day_of(since) if since else 0)
        days = range(first, min(today, usage.day_of(until) if until else today) + 1)
        for start in range(0, len(days), _DAYS_AT_ONCE):
            some = days[start : start + _DAYS_AT_ONCE]
            for day, rows in zip(
                some, await asyncio.gather(*(usage.rows(shard, d) for d in some)), strict=True
            ):
                if rows:
                    yield shard, day, rows


async def usage_report(
    inspector: Inspector,
    by: Sequence[Grouping],
    since: datetime.date | None = None,
    until: datetime.date | None = None,
    tenant: str | None = None,
) -> list[dict[str, Any]]:
    """One row for each group, sorted. With prices it has the `cost` of its priced models, or None."""
    config = await inspector.config()
    prices = config.prices
    # Rows are summed as one wide integer each, whose five counts are too small to carry into each other.
    sums = collections.defaultdict[tuple[int, int], int](int)  # by day and group
    groups: dict[
        tuple[tuple[str, ...], str], int
    ] = {}  # by the grouped owners, and the model if it is priced
    group_of: dict[bytes, int | None] = {}

    def classify(shard: Shard, field: bytes) -> int | None:
        owners: Owners | None = shard.decode(_usage_row, field)
        if not owners or tenant not in (None, owners.tenant):
            return None
        names = tuple(getattr(owners, name) for name in by if name != "day")
        return groups.setdefault((names, owners.model if prices else ""), len(groups))

    async with contextlib.aclosing(usage_days(inspector, since, until)) as days:
        async for shard, day, rows in days:
            day = day if "day" in by else 0
            group_of.update((field, classify(shard, field)) for field in rows.keys() - group_of.keys())
            for field, counts in rows.items():
                if (group := group_of[field]) is not None and len(counts) == USAGE_COUNTS.size:
                    sums[day, group] += int.from_bytes(counts, "little")

    totals = collections.defaultdict[tuple[str, ...], int](int)
    costs: dict[tuple[str, ...], float] = {}
    by_number, dates = list(groups), {day: usage.date_of(day).isoformat() for day, _ in sums}
    day_at = by.index("day") if "day" in by else None
    for (day, group), total in sums.items():
        names, model = by_number[group]
        if day_at is not None:
            names = (*names[:day_at], dates[day], *names[day_at:])
        totals[names] += total
        if price := config.price_of(model):
            costs[names] = costs.get(names, 0) + price.cost(*_unpack(total)[1:4])
    return [
        dict[str, object](zip((*by, *UsageCounts._fields), (*names, *_unpack(totals[names])), strict=True))
        | ({"cost": round(costs[names], 6) if names in costs else None} if prices else {})
        for names in sorted(totals)
    ]


def _usage_row(field: bytes) -> Owners:
    return usage.owners(field)


def _unpack(total: int) -> tuple[int, ...]:
    return USAGE_COUNTS.unpack(total.to_bytes(USAGE_COUNTS.size, "little"))
