"""The scripts of a worker."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from fabric.bus import producer
from fabric.bus.schema import Assignment, AttemptInfo, Command, InlineJob, Position, Update
from fabric.bus.scripts import Script
from fabric.bus.shard import Shard, encode
from fabric.fleet import Profile, WorkerState

_HEARTBEAT, _START, _FLUSH, _DEPART = map(Script, ("heartbeat", "start", "flush", "depart"))

REFUSED = -1

orders = msgspec.msgpack.Decoder(list[Command]).decode
_circumstances = msgspec.json.Decoder(AttemptInfo).decode


class Heartbeat(msgspec.Struct, omit_defaults=True):
    worker: str
    lifetime: int
    state: WorkerState
    tokens: int
    pace: float | None = None


async def heartbeat(shard: Shard, pulse: Heartbeat, profile: Profile | None) -> dict[str, str] | None:
    """The jobs that the worker should be running, by attempt; None if the shard needs its profile."""
    running = await shard.run(_HEARTBEAT, pulse, *([encode(profile)] if profile else []))
    if running is None:
        return None
    return {attempt.decode(): job.decode() for job, attempt in zip(running[::2], running[1::2], strict=True)}


async def start(shard: Shard, worker: str, attempts: Sequence[tuple[str, str]]) -> list[Assignment | None]:
    """For each (job, attempt), what to run, or None if it is not this worker's to run now."""
    replies = await shard.run(_START, {"worker": worker, "attempts": attempts})
    return [r and Assignment(producer.decode_spec(r[0]), _circumstances(r[1]), r[2], r[3]) for r in replies]


def assignment(brief: InlineJob) -> Assignment:
    """What `start` would have answered."""
    now = brief.submitted / 1000
    circumstances = AttemptInfo(submitted=now, waited=0, began=now, base=0)
    return Assignment(producer.decode_spec(brief.spec), circumstances, brief.body, b"")


async def delivered(shard: Shard, job: str, attempt: str, size: int) -> bytes | None:
    """The first `size` bytes of a job's output, or None if they are gone."""
    output = bytearray()
    while len(output) < size:
        [reading] = await producer.read(shard, None, [Position(job, attempt, len(output), 1 << 19)])
        if not reading.pieces:
            return None
        output += b"".join(data for _, data in reading.pieces)
    return bytes(output[:size])


async def flush(shard: Shard, worker: str, updates: Sequence[Update]) -> dict[int, int]:
    """By index, those that were not applied: the size that the server has, or REFUSED."""
    fields: Iterable[Any] = itertools.chain.from_iterable(updates)
    return dict(await shard.run(_FLUSH, {"worker": worker}, *fields))


async def depart(shard: Shard, worker: str) -> None:
    while not await shard.run(_DEPART, {"worker": worker}):
        pass
