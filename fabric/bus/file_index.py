"""The records of files and batches. They are under the API keys' hash tag, which only gateways may read.

Every change is a compare-and-set of whole records, so the rules for them are in Python, in the gateway.
"""

import math
import re
import secrets
from collections.abc import Callable, Sequence
from typing import Generic, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from fabric.bus.bus import Bus
from fabric.bus.schema.files import BaseRecord, BatchRecord, FileRecord, StoredRecord
from fabric.bus.schema.layout import GATEWAY_KEYS
from fabric.bus.scripts import Script
from fabric.bus.shard import encode

R = TypeVar("R", bound=BaseRecord)
Listing = Literal["files", "batches"]

PAGE = 100
"""The most records that one call reads."""

_TAG = "{keys}"
_READ, _WRITE, _DUE = Script("read_records"), Script("write_records"), Script("due_records")
_ID = re.compile(r"[a-z]+[-_][0-9a-f]{32}")


class Snapshot(NamedTuple, Generic[R]):
    """A record as it was read, if there was one."""

    record: R | None
    now: float
    """Redis's time at that moment."""
    stored: bytes = b""


class Change(NamedTuple):
    id: str
    expected: bytes
    """The `stored` of the snapshot that the change is based on. Empty for a new record."""
    record: BaseRecord | None
    """None deletes it."""


class DueWork(NamedTuple):
    """What is due in a file store: up to a page of each kind, the longest overdue first."""

    purges: list[str]
    """Files and batches whose bytes are to be deleted."""
    endings: list[str]
    """Batches that are cancelled or expired, and that no gateway is winding down."""
    tenants: list[str]
    """Those with a batch that no gateway is running."""


class IndexEntry(Struct, omit_defaults=True):
    """Where the script files a record. It takes the record out of each index that is left out here."""

    id: str
    discard_at: int | None = None
    counts_until: float | None = None
    listed_in: Listing | None = None
    charge: int = 0
    purge_at: float | None = None
    lease_until: float | None = None
    wind_down_at: float | None = None


def new_id(prefix: str, now: float) -> str:
    """Ids sort by time, so a list can go on from one whose record has been deleted."""
    return f"{prefix}{round(now * 1e6):014x}{secrets.token_hex(9)}"


def is_id(text: str, prefix: str) -> bool:
    return text.startswith(prefix) and _ID.fullmatch(text) is not None


class FileIndex:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._pool = bus.pool(_TAG)

    async def now(self) -> float:
        return _seconds(await self._pool.call("TIME"))

    async def read(self, kind: type[R], id: str) -> Snapshot[R]:
        return (await self.read_all(kind, [id]))[0]

    async def read_all(self, kind: type[R], ids: Sequence[str]) -> list[Snapshot[R]]:
        found: list[Snapshot[R]] = []
        for start in range(0, len(ids), PAGE):
            keys = [self._key("record", id) for id in ids[start : start + PAGE]]
            time, records = await self._pool.run(_READ, keys, ())
            for stored in records:
                record = msgspec.json.decode(stored, type=kind) if stored else None
                found.append(Snapshot(record, _seconds(time), stored or b""))
        return found

    async def write(self, tenant: str, store: str, *changes: Change) -> bool:
        """Makes all the changes, or none if any record is no longer as it was read."""
        keys = [
            *(self._key(name, tenant) for name in ("files", "batches", "expiries", "stored_bytes")),
            self._key("purges", store),
            self._key("leases", f"{store}:{tenant}"),
            self._key("endings", store),
            self._key("batch_tenants", store),
            *(self._key("record", change.id) for change in changes),
        ]
        args: list[str | bytes] = [tenant]
        for id, expected, record in changes:
            args += expected, encode(record) if record else b"", encode(_entry(id, record))
        return bool(await self._pool.run(_WRITE, keys, args))

    async def update(self, kind: type[R], id: str, change: Callable[[R, float], R | None]) -> R | None:
        """Stores what `change` makes of a file or batch and the time, and returns that.

        Returns None, and stores nothing, if there is no such record or `change` returns None.
        """
        while True:
            record, now, stored = await self.read(kind, id)
            if not (record and (changed := change(record, now))):
                return None
            assert isinstance(changed, StoredRecord)
            if changed is record or await self.write(
                changed.tenant, changed.store, Change(id, stored, changed)
            ):
                return changed

    async def ids(self, listing: Listing, tenant: str, after: str | None, *, newest_first: bool) -> list[str]:
        """One page of a tenant's files or batches."""
        first, last, *order = ("+", "-", "REV") if newest_first else ("-", "+")
        span = (f"({after}" if after else first, last, "BYLEX", *order, "LIMIT", "0", str(PAGE))
        return [id.decode() for id in await self._pool.call("ZRANGE", self._key(listing, tenant), *span)]

    async def stored_bytes(self, tenant: str) -> int:
        return int(await self._pool.call("HGET", self._key("stored_bytes", tenant), "total") or 0)

    async def count(self, listing: Listing, tenant: str) -> int:
        return int(await self._pool.call("ZCARD", self._key(listing, tenant)))

    async def due(self, store: str) -> DueWork:
        return DueWork(
            *await self._due(*(self._key(n, store) for n in ("purges", "endings", "batch_tenants")))
        )

    async def unleased(self, store: str, tenant: str) -> list[str]:
        """Some of a tenant's batches that no gateway is running, the oldest first."""
        return sorted((await self._due(self._key("leases", f"{store}:{tenant}")))[0])

    async def unindex(self, store: str, id: str) -> None:
        """Stops a record that Redis has discarded from being due."""
        for name in ("purges", "endings"):
            await self._pool.call("ZREM", self._key(name, store), id)

    async def trim(self, tenant: str, store: str = "", id: str = "") -> None:
        """Takes some of what has expired out of a tenant's indexes, and `id` too if it has no record."""
        await self.write(tenant, store, Change(id, b"", None))

    async def find_jobs(self, shard: int, idempotency_hashes: Sequence[str]) -> list[str | None]:
        """The job of a shard that each idempotency key stands for."""
        its = self._bus.shard(shard)
        jobs = await its.pool.call("MGET", *(its.key("idempotency", each) for each in idempotency_hashes))
        return [job and job.decode() for job in jobs]

    async def _due(self, *keys: str) -> list[list[str]]:
        return [[member.decode() for member in due] for due in await self._pool.run(_DUE, keys, [PAGE])]

    def _key(self, name: str, suffix: str) -> str:
        return f"{self._bus.prefix}{_TAG}:{GATEWAY_KEYS[name].stem}{suffix}"


def _entry(id: str, record: BaseRecord | None) -> IndexEntry:
    if record is None:
        return IndexEntry(id)
    entry = IndexEntry(id, math.ceil(record.discard_at))
    if isinstance(record, StoredRecord):
        entry.charge, entry.purge_at = record.charge, record.purge_at
        entry.counts_until = record.purge_at if isinstance(record, FileRecord) else record.discard_at
        if record.listed:
            entry.listed_in = "files" if isinstance(record, FileRecord) else "batches"
    if isinstance(record, BatchRecord) and not record.ended:
        entry.lease_until = record.lease_until
        entry.wind_down_at = record.lease_until if record.ending else max(record.lease_until, record.expires)
    return entry


def _seconds(time: Sequence[bytes]) -> float:
    return int(time[0]) + int(time[1]) / 1e6
