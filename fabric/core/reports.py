"""What has ended, over all shards: sums of usage, and what counts against budgets."""

import asyncio
import collections
import contextlib
import csv
import datetime
import io
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any, Literal, NotRequired, TypedDict, cast

from msgspec import Struct

from fabric.bus import usage
from fabric.bus.batcher import MAX_ITEMS
from fabric.bus.schema.accounting import USAGE_COUNTS, USAGE_DAYS
from fabric.bus.shard import Shard
from fabric.bus.usage import Owners, UsageCounts
from fabric.core.inspector import Inspector
from fabric.text import printable, spreadsheet_text

Grouping = Literal["tenant", "key", "model", "day"]

_DAYS_AT_ONCE = 8
_SUM_LIMIT = 256**USAGE_COUNTS.size


class UsageFilter(Struct, frozen=True, forbid_unknown_fields=True):
    """Both dates are included."""

    by: tuple[Grouping, ...] = ("tenant",)
    since: datetime.date | None = None
    until: datetime.date | None = None
    tenant: str | None = None


class UsageRow(TypedDict):
    """It has the fields that it is grouped by. With prices, `cost` is that of its priced models, or null."""

    tenant: NotRequired[str]
    key: NotRequired[str]
    model: NotRequired[str]
    day: NotRequired[str]
    requests: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    estimated_requests: int
    cost: NotRequired[float | None]


class Spent(Struct, frozen=True):
    """The tokens that count against a budget: of the last minute, and of this UTC day and month."""

    minute: int
    day: int
    month: int


async def spent(
    inspector: Inspector, kind: Literal["key", "tenant"], names: Sequence[str]
) -> dict[str, Spent]:
    found = collections.defaultdict[str, list[usage.Spending]](list)
    for shard in map(inspector.bus.shard, await inspector.shards(retired=True) if names else ()):
        for some in (names[first : first + MAX_ITEMS] for first in range(0, len(names), MAX_ITEMS)):
            for name, spending in zip(
                some, await usage.spending(shard, [f"{kind}:{n}" for n in some]), strict=True
            ):
                found[name].append(spending)
    return {
        name: Spent(sum(sum(s.minute) for s in each), sum(s.day for s in each), sum(s.month for s in each))
        for name, each in found.items()
    }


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
) -> list[UsageRow]:
    """One row for each group, sorted."""
    config, by = await inspector.config(), list(dict.fromkeys(by))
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
    return cast(list[UsageRow], report)


def usage_csv(rows: Sequence[UsageRow], by: Sequence[Grouping]) -> str:
    def cell(value: object) -> object:
        if isinstance(value, str):
            return spreadsheet_text(printable(value))
        return f"{value:f}" if isinstance(value, float) else value

    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(rows[0] if rows else (*dict.fromkeys(by), *UsageCounts._fields))
    writer.writerows(map(cell, row.values()) for row in rows)
    return text.getvalue()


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
                group = group_of[field] = self._classify(shard.decode(usage.owners, field))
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


def _unpack(total: int) -> tuple[int, ...]:
    """A damaged row may be of any length."""
    return USAGE_COUNTS.unpack((total % _SUM_LIMIT).to_bytes(USAGE_COUNTS.size, "little"))
