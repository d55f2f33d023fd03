"""Lists a shard's jobs, the latest first, reading only as many as the caller takes."""

import heapq
import itertools
import math
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

import msgspec

from fabric.bus import hashes, producer
from fabric.bus.batcher import MAX_ITEMS
from fabric.bus.producer import Record
from fabric.bus.schema.records import LaneRecord
from fabric.bus.shard import Shard

LaneFilter = Callable[[str, str], bool]
"""Whether the jobs of this model and tenant are wanted."""


class _Next(NamedTuple):
    """A job, or the rest of a lane. The one with the latest entry sorts first."""

    order: tuple[float, ...]
    job: str = ""
    lane: str = ""
    end: str = ""
    """Where to read the lane back from, and then how many entries."""
    size: int = 0


async def kept(shard: Shard) -> AsyncIterator[Record]:
    for first in itertools.count(0, MAX_ITEMS):
        jobs = await shard.pool.call("ZRANGE", shard.key("kept"), first, first + MAX_ITEMS - 1, "REV")
        for record in await producer.inspect(shard, [job.decode() for job in jobs]):
            yield record
        if len(jobs) < MAX_ITEMS:
            return


async def unfinished(shard: Shard, wanted: LaneFilter, *, started: bool, batch: int) -> AsyncIterator[Record]:
    """With `started`, it skips the jobs that still wait their turn. It fetches `batch` jobs at a time."""
    jobs: list[str] = []
    async for job in _merge(shard, await _lanes(shard, wanted, started), batch):
        jobs.append(job)
        if len(jobs) == min(batch, MAX_ITEMS):
            for record in await producer.inspect(shard, jobs):
                yield record
            jobs = []
    for record in await producer.inspect(shard, jobs):
        yield record


async def _lanes(shard: Shard, wanted: LaneFilter, started: bool) -> list[_Next]:
    lanes = []
    for lane, stored in (await hashes.scan(shard.pool, shard.key("lanes"))).items():
        if (found := shard.decode(_lane, lane, stored)) and wanted(found[0], (record := found[1]).tenant):
            latest, end = (record.read, record.read) if started else (record.newest, "+")
            lanes += [_Next(_order(latest), lane=lane.decode(), end=end)] if latest != "0-0" else []
    return lanes


def _lane(lane: bytes, stored: bytes) -> tuple[str, LaneRecord]:
    """Its model, which starts the pool's id in the lane's own, and its record."""
    record = msgspec.json.decode(stored, type=LaneRecord)
    pool = lane.removesuffix(f":{record.priority}:{record.tenant}".encode())
    return msgspec.json.decode(pool, type=list[str])[0], record


async def _merge(shard: Shard, heap: list[_Next], batch: int) -> AsyncIterator[str]:
    """The ids of these lanes' jobs, by the times of their entries. A lane is read only in its turn."""
    heapq.heapify(heap)
    first_size = batch // max(1, len(heap)) + 1
    while heap:
        _, job, lane, end, size = heapq.heappop(heap)
        if job:
            yield job
            continue
        size = min(size or first_size, MAX_ITEMS)
        entries = await shard.pool.call("XREVRANGE", shard.key("lane", lane), end, "-", "COUNT", size + 1)
        for number, (entry, (_, job)) in enumerate(entries):
            order = _order(entry := entry.decode())
            rest = _Next(order, lane=lane, end=entry, size=4 * size)
            heapq.heappush(heap, _Next(order, job.decode()) if number < size else rest)


def _order(entry: str | None) -> tuple[float, ...]:
    return tuple(-int(part) for part in entry.split("-")) if entry else (-math.inf,)
