"""What a shard has counted of the jobs that ended in it. lua/lib/usage.lua writes it."""

import collections
import datetime
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from fabric.bus import hashes
from fabric.bus.schema.accounting import SPENDING, SPENDING_SLOT, USAGE_COUNTS, USAGE_DAYS
from fabric.bus.scripts import Script
from fabric.bus.shard import Shard

DAY = 86_400

_SPENDING, _RESTORE = Script("spending"), Script("restore_counts")
_EPOCH = datetime.date(1970, 1, 1)
_RESTORED_AT_ONCE = 500


class Owners(NamedTuple):
    """Whose a row of usage is. `key` is empty for jobs that came with none."""

    tenant: str
    key: str
    model: str


class UsageCounts(NamedTuple):
    requests: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    estimated_requests: int


class Spending(NamedTuple):
    """A tenant's or a key's tokens, as of `now`."""

    now: float
    month: int
    day: int
    minute: Sequence[int]
    """By slot of SPENDING_SLOT seconds, the current one first."""


def owners(field: bytes) -> Owners:
    return msgspec.msgpack.decode(field, type=Owners)


def date_of(day: int) -> datetime.date:
    return _EPOCH + datetime.timedelta(day)


def day_of(date: datetime.date) -> int:
    return (date - _EPOCH).days


async def today(shard: Shard) -> int:
    return int(await shard.time() // DAY)


async def rows(shard: Shard, day: int) -> dict[bytes, bytes]:
    """A day's packed `UsageCounts`, by packed `Owners`."""
    return await hashes.scan(shard.pool, shard.key("usage", str(day)))


async def spending(shard: Shard, spenders: Sequence[str]) -> list[Spending]:
    """For each `tenant:NAME` or `key:NAME`."""
    now, replies = await shard.run(_SPENDING, {"owners": spenders})
    return [Spending(now / 1000, month, day, minute) for month, day, _, *minute in replies]


async def restore(shard: Shard, days: Mapping[int, Mapping[Owners, UsageCounts]]) -> None:
    """Puts back a shard's usage, and from that what its budgets have counted in this month."""
    current = await today(shard)
    first_of_month = day_of(date_of(current).replace(day=1))
    month, day = collections.Counter[str](), collections.Counter[str]()
    for number, counts in days.items():
        packed = {msgspec.msgpack.encode(who): USAGE_COUNTS.pack(*row) for who, row in counts.items()}
        await _restore_hash(shard, shard.key("usage", str(number)), number + USAGE_DAYS, packed)
        for who, row in counts.items() if number >= first_of_month else ():
            for spender in [f"tenant:{who.tenant}", *([f"key:{who.key}"] if who.key else [])]:
                month[spender] += row.input_tokens + row.output_tokens
                day[spender] += (row.input_tokens + row.output_tokens) * (number == current)
    slot = current * DAY // SPENDING_SLOT
    packed = {who.encode(): SPENDING.pack(month[who], day[who], slot, *[0] * 6) for who in month}
    await _restore_hash(shard, shard.key("spending", str(first_of_month)), first_of_month + 32, packed)


async def _restore_hash(shard: Shard, key: str, expiry_day: int, fields: Mapping[bytes, bytes]) -> None:
    pairs = iter(fields.items())
    while some := list(itertools.islice(pairs, _RESTORED_AT_ONCE)):
        await shard.run(_RESTORE, {"key": key, "expires": expiry_day * DAY * 1000}, *itertools.chain(*some))
