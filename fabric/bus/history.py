"""Reads a shard's record of the jobs that ended in it. lua/lib/history.lua writes it."""

import itertools
from collections.abc import AsyncIterator

import msgspec

from fabric.bus.schema.records import EndedJob
from fabric.bus.shard import Shard
from fabric.jobs import JobStatus

_PAGE = 500
_TIMES = ("submitted", "started", "began", "first_output", "ended")


async def find(shard: Shard, job: str) -> JobStatus | None:
    record = await shard.pool.call("HGET", shard.key("history"), job)
    return shard.decode(_history_record, job, record) if record else None


async def latest(shard: Shard) -> AsyncIterator[JobStatus]:
    """The last to end first. Jobs that end meanwhile push the rest down, so some may come twice."""
    for first in itertools.count(0, _PAGE):
        if not (
            jobs := await shard.pool.call("LRANGE", shard.key("history_order"), first, first + _PAGE - 1)
        ):
            return
        for job, record in zip(
            jobs, await shard.pool.call("HMGET", shard.key("history"), *jobs), strict=True
        ):
            if record and (status := shard.decode(_history_record, job.decode(), record)):
                yield status


def _history_record(job: str, record: bytes) -> JobStatus:
    fields = msgspec.structs.asdict(msgspec.msgpack.decode(record, type=EndedJob))
    fields |= {name: fields[name] / 1000 for name in _TIMES if fields[name]}
    fields |= {name: bool(fields[name]) for name in ("detached", "streamed")}
    return JobStatus(id=job, **{name: value for name, value in fields.items() if value is not None})
