"""Lists a shard's jobs, the latest first, reading only as many as the caller takes."""

import heapq
import itertools
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple

import msgspec

from fabric.bus import hashes, producer
from fabric.bus.batcher import MAX_ITEMS
from fabric.bus.producer import Record
from fabric.bus.schema.records import LaneRecord
from fabric.bus.scripts import Script
from fabric.bus.shard import Shard

_READ_LANES = Script("read_lanes")

LaneFilter = Callable[[str, str], bool]
"""Whether the jobs of this model and tenant are wanted."""


class _Page(NamedTuple):
    """Up to `size` entries of a lane's stream, from the id `end` backwards."""

    lane: str
    end: str
    size: int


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
    async for job in _merge(shard, await _first_pages(shard, wanted, started, batch)):
        jobs.append(job)
        if len(jobs) == min(batch, MAX_ITEMS):
            for record in await producer.inspect(shard, jobs):
                yield record
            jobs = []
    for record in await producer.inspect(shard, jobs):
        yield record


async def _first_pages(shard: Shard, wanted: LaneFilter, started: bool, total: int) -> list[_Page]:
    ends = {}
    for lane, stored in (await hashes.scan(shard.pool, shard.key("lanes"))).items():
        if (found := shard.decode(_lane, lane, stored)) and wanted(found[0], found[1].tenant):
            ends[lane.decode()] = found[1].read if started else "+"
    size = min(total // max(1, len(ends)) + 1, MAX_ITEMS)
    return [_Page(lane, end, size) for lane, end in ends.items() if end != "0-0"]


def _lane(lane: bytes, stored: bytes) -> tuple[str, LaneRecord]:
    """Its model, which starts the pool's id in the lane's own, and its record."""
    record = msgspec.json.decode(stored, type=LaneRecord)
    pool = lane.removesuffix(f":{record.priority}:{record.tenant}".encode())
    return msgspec.json.decode(pool, type=list[str])[0], record


async def _merge(shard: Shard, pages: Sequence[_Page]) -> AsyncIterator[str]:
    """The ids of these lanes' jobs, by the times of their entries. A lane is read on as it runs out."""
    heap: list[tuple[int, int, str, _Page | None]] = []

    async def read(some: Sequence[_Page]) -> None:
        for page, entries in zip(some, await shard.run(_READ_LANES, {"pages": some}), strict=True):
            for number, (entry, (_, job)) in enumerate(entries, 1):
                time, sequence = map(int, entry.split(b"-"))
                rest = _Page(page.lane, f"({entry.decode()}", min(4 * page.size, MAX_ITEMS))
                heapq.heappush(heap, (-time, -sequence, job.decode(), rest if number == page.size else None))

    for first in range(0, len(pages), MAX_ITEMS):
        await read(pages[first : first + MAX_ITEMS])
    while heap:
        *_, job, rest = heapq.heappop(heap)
        yield job
        if rest:
            await read([rest])
