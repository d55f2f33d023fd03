"""What has ended, over all shards: sums of usage, and the history of single jobs."""

import asyncio
import collections
import contextlib
import datetime
import heapq
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from fabric.bus import history, usage
from fabric.bus.keys import shard_of
from fabric.bus.schema.accounting import USAGE_COUNTS, USAGE_DAYS
from fabric.bus.shard import Shard
from fabric.bus.usage import Owners, UsageCounts
from fabric.core.inspector import Inspector
from fabric.fleet import find_model
from fabric.jobs import JobStatus, State

Grouping = Literal["tenant", "key", "model", "day"]

_DAYS_AT_ONCE = 8
_SUM_LIMIT = 256**USAGE_COUNTS.size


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
    sums = _UsageSums([name for name in by if name != "day"], tenant, by_model=bool(config.prices))
    async with contextlib.aclosing(usage_days(inspector, since, until)) as days:
        async for shard, day, rows in days:
            sums.add(shard, usage.date_of(day).isoformat() if "day" in by else "", rows)

    totals = collections.defaultdict[tuple[str, ...], int](int)
    costs = collections.defaultdict[tuple[str, ...], float](float)
    for date, names, model, total in sums:
        if date:
            names = (*names[: by.index("day")], date, *names[by.index("day") :])
        totals[names] += total
        if price := config.price_of(model):
            costs[names] += price.cost(*_unpack(total)[1:4])
    columns = (*by, *UsageCounts._fields)
    report = [
        dict[str, Any](zip(columns, (*names, *_unpack(totals[names])), strict=True))
        for names in sorted(totals)
    ]
    for row, names in zip(report, sorted(totals), strict=True) if config.prices else ():
        row["cost"] = round(costs[names], 6) if names in costs else None
    return report


class _UsageSums:
    """Sums rows by date and group. Each is added as one wide integer, whose five counts are far too small to
    carry into each other. A year of a thousand keys is then a few hundred thousand additions.
    """

    def __init__(self, by: Sequence[str], tenant: str | None, *, by_model: bool) -> None:
        self._by, self._tenant, self._by_model = by, tenant, by_model
        self._groups: dict[tuple[tuple[str, ...], str], int] = {}  # numbered from 1
        self._group_of: dict[bytes, int] = {}  # by a row's field; 0 if it is left out
        self._sums = collections.defaultdict[str, dict[int, int]](lambda: collections.defaultdict(int))

    def add(self, shard: Shard, date: str, rows: dict[bytes, bytes]) -> None:
        group_of, sums, as_integer = self._group_of, self._sums[date], int.from_bytes
        for field, counts in rows.items():
            if (group := group_of.get(field)) is None:
                group = group_of[field] = self._classify(shard.decode(_usage_row, field))
            sums[group] += as_integer(counts, "little")

    def __iter__(self) -> Iterator[tuple[str, tuple[str, ...], str, int]]:
        """The date, the names that it is grouped by, the model, and the sum."""
        groups = list(self._groups)
        for date, sums in self._sums.items():
            yield from ((date, *groups[group - 1], total) for group, total in sums.items() if group)

    def _classify(self, owners: Owners | None) -> int:
        if not owners or self._tenant not in (None, owners.tenant):
            return 0
        group = tuple(getattr(owners, name) for name in self._by), owners.model if self._by_model else ""
        return self._groups.setdefault(group, len(self._groups) + 1)


def _usage_row(field: bytes) -> Owners:
    return usage.owners(field)


def _unpack(total: int) -> tuple[int, ...]:
    """A damaged row may be of any length."""
    return USAGE_COUNTS.unpack((total % _SUM_LIMIT).to_bytes(USAGE_COUNTS.size, "little"))
