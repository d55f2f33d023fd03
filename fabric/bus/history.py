"""Reads a shard's record of the jobs that ended in it. lua/lib/history.lua writes it."""

import itertools
import math
from collections.abc import AsyncIterator
from typing import NamedTuple

import msgspec

from fabric.bus.schema.accounting import EndedJob
from fabric.bus.shard import Shard
from fabric.jobs import JobStatus

_PAGE = 500
_TIMES = ("submitted", "started", "began", "first_output", "ended")
_decode = msgspec.msgpack.Decoder(EndedJob).decode


class HistoryEntry(NamedTuple):
    job: str
    record: EndedJob

    def status(self) -> JobStatus:
        fields = msgspec.structs.asdict(self.record)
        fields |= {name: fields[name] / 1000 for name in _TIMES if fields[name]}
        fields |= {name: bool(fields[name]) for name in ("detached", "streamed")}
        return JobStatus(id=self.job, **{name: value for name, value in fields.items() if value is not None})


async def find(shard: Shard, job: str) -> JobStatus | None:
    stored = await shard.pool.call("HGET", shard.key("history"), job)
    entry = shard.decode(_history_record, job, stored) if stored else None
    return entry.status() if entry else None


async def span(shard: Shard, capacity: int) -> float:
    """For how many seconds back it has every job that ended."""
    order = shard.key("history_order")
    if await shard.pool.call("LLEN", order) < capacity:
        return math.inf
    oldest = await shard.pool.call("LRANGE", order, -1, -1) if capacity else None
    if not (oldest and (status := await find(shard, oldest[0].decode())) and status.ended):
        return 0
    return await shard.time() - status.ended


async def latest(shard: Shard, after: HistoryEntry | None = None) -> AsyncIterator[HistoryEntry]:
    """The last to end first, back to the entry `after`, or to its time if that was dropped or replaced."""
    known = after.job.encode() if after and await find(shard, after.job) == after.status() else b""
    previous = set[bytes]()
    for first in itertools.count(0, _PAGE):
        page = await shard.pool.call("LRANGE", shard.key("history_order"), first, first + _PAGE - 1)
        # Jobs that end meanwhile push the rest down, into the next page.
        jobs = [job for job in dict.fromkeys(itertools.takewhile(known.__ne__, page)) if job not in previous]
        records = await shard.pool.call("HMGET", shard.key("history"), *jobs) if jobs else []
        for job, stored in zip(jobs, records, strict=True):
            if stored and (entry := shard.decode(_history_record, job.decode(), stored)):
                if after and entry.record.ended < after.record.ended:
                    return
                yield entry
        previous = set(page)
        if len(page) < _PAGE or known in previous:
            return


def _history_record(job: str, stored: bytes) -> HistoryEntry:
    return HistoryEntry(job, _decode(stored))
