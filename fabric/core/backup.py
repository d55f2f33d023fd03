"""Backups of keys, usage and the configuration, as JSON lines. Keys are in them only as digests."""

import collections
import datetime
from collections.abc import AsyncIterator, Iterable
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from fabric.bus import catalog, config_store, usage
from fabric.bus.api_keys import ApiKey, ApiKeys
from fabric.bus.keys import MAX_SHARDS
from fabric.bus.schema.accounting import USAGE_COUNTS
from fabric.bus.usage import Owners, UsageCounts
from fabric.config import FleetConfig
from fabric.core.inspector import Inspector
from fabric.core.operator import Operator
from fabric.core.reports import usage_days
from fabric.errors import InvalidRequest

Hex = Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]
Number = Annotated[int, Meta(ge=0, le=2**53)]


class BackupStart(Struct, tag="start"):
    format: Literal[1]
    salt: Hex | None
    """What the tickets of idempotent jobs are derived from."""
    config: FleetConfig
    """Without it, restored keys would be free of their tenants' limits."""


class BackupKey(Struct, tag="key"):
    digest: Hex
    key: ApiKey


class BackupDay(Struct, tag="usage"):
    shard: Annotated[int, Meta(ge=0, lt=MAX_SHARDS)]
    day: datetime.date
    rows: list[tuple[str, str, str, Number, Number, Number, Number, Number]]
    """The fields of `Owners` and then those of `UsageCounts`."""


class BackupEnd(Struct, tag="end"):
    """Without it, the file was cut short."""


BackupLine = BackupStart | BackupKey | BackupDay | BackupEnd
_decode = msgspec.json.Decoder(BackupLine).decode


async def dump(inspector: Inspector) -> AsyncIterator[BackupLine]:
    table = await ApiKeys(inspector.bus).table()
    yield BackupStart(1, table.salt, (await config_store.load(inspector.bus))[1])
    for digest, key in table.keys.items():
        yield BackupKey(digest, key)
    async for shard, day, rows in usage_days(inspector):
        unpacked = (shard.decode(_usage_row, *row) for row in rows.items())
        yield BackupDay(shard.number, usage.date_of(day), list(filter(None, unpacked)))
    yield BackupEnd()


def _usage_row(field: bytes, counts: bytes) -> tuple[str, str, str, int, int, int, int, int]:
    if len(counts) != USAGE_COUNTS.size:
        raise ValueError("its counts have the wrong size")
    return (*usage.owners(field), *UsageCounts(*USAGE_COUNTS.unpack(counts)))


def read(lines: Iterable[str], name: str) -> list[BackupLine]:
    """Raises InvalidRequest unless all of it is a backup."""
    records = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                records.append(record := _decode(line))
                if isinstance(record, BackupKey):
                    record.key.check()
        except (msgspec.DecodeError, InvalidRequest) as error:
            raise InvalidRequest(f"{name}, line {number}, is not from `fabric backup`: {error}") from None
    if not (records and isinstance(records[0], BackupStart) and isinstance(records[-1], BackupEnd)):
        raise InvalidRequest(f"{name} is not a whole backup: it lacks its first or its last line.")
    return records


async def restore(
    inspector: Inspector, operator: Operator, records: Iterable[BackupLine]
) -> tuple[list[str], int]:
    """Adds what Redis lacks. Returns the names of the keys that it added, and the number of days."""
    bus, keys, added, salt = inspector.bus, ApiKeys(inspector.bus), [], None
    shards = collections.defaultdict[int, dict[int, dict[Owners, UsageCounts]]](dict)
    for record in records:
        match record:
            case BackupStart():
                salt = record.salt
                await operator.restore(record.config)
            case BackupKey() if await keys.add(record.key, record.digest, salt):
                added.append(record.key.name)
            case BackupDay():
                rows = {Owners(*row[:3]): UsageCounts(*row[3:]) for row in record.rows}
                shards[record.shard][usage.day_of(record.day)] = rows
    for number, days in shards.items():
        await catalog.list_as_retired(bus, number)
        await usage.restore(bus.shard(number), days)
    return added, len({day for days in shards.values() for day in days})
