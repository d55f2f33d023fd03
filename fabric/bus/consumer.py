"""What a worker does in its shard: send heartbeats, start attempts, flush their output, and leave."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from fabric.bus import producer
from fabric.bus.entries import read_entries
from fabric.bus.schema import Assignment, AttemptInfo, Command, FlushParams, FlushReply, InlineJob, Update
from fabric.bus.schema.layout import AdvertisedProfile
from fabric.bus.scripts import Script
from fabric.bus.shard import Shard, encode
from fabric.bus.versions import SCRIPT_VERSION, package_version
from fabric.fleet import Profile, WorkerState
from fabric.jobs import Checkpoint, Delivered

_HEARTBEAT, _START, _FLUSH, _DEPART = map(Script, ("heartbeat", "start", "flush", "depart"))

_PAGE = 1 << 19
_ALL_APPLIED = FlushReply({}, {}, None)

commands = msgspec.msgpack.Decoder(list[Command]).decode
_checkpoint = msgspec.json.Decoder(Checkpoint).decode
_attempt_info = msgspec.json.Decoder(AttemptInfo).decode


class Heartbeat(msgspec.Struct, omit_defaults=True):
    worker: str
    lifetime: int
    """Milliseconds after which the worker counts as dead, unless it sends another."""
    state: WorkerState
    tokens: int
    pace: float | None = None
    problem: str | None = None
    """Why its engine fails health checks, if it does."""
    max_failures: int | None = None


async def heartbeat(shard: Shard, beat: Heartbeat, profile: Profile | None) -> dict[str, str] | None:
    """The jobs that the worker should be running, by attempt; None if the shard needs its profile."""
    running = await shard.run(_HEARTBEAT, beat, *([_advertisement(profile)] if profile else []))
    if running == b"unregistered":
        return None
    return {attempt.decode(): job.decode() for job, attempt in zip(running[::2], running[1::2], strict=True)}


def _advertisement(profile: Profile) -> bytes:
    fields = msgspec.structs.asdict(profile)
    return encode(AdvertisedProfile(**fields, version=package_version(), script_version=SCRIPT_VERSION))


async def start(shard: Shard, worker: str, attempts: Sequence[tuple[str, str]]) -> list[Assignment | None]:
    """For each (job, attempt), what to run, or None if it is not this worker's to run now."""
    replies = await shard.run(_START, {"worker": worker, "attempts": attempts})
    return [reply and shard.decode(_assignment, *reply) for reply in replies]


def _assignment(spec: bytes, info: bytes, body: bytes | None, handoff: bytes) -> Assignment:
    return Assignment(producer.decode_spec(spec), _attempt_info(info), body, handoff)


def assignment(job: InlineJob) -> Assignment:
    """What `start` would have answered for a job that came in its command."""
    now = job.submitted / 1000
    info = AttemptInfo(submitted=now, waited=0, began=now, base=0)
    spec = producer.decode_spec(job.spec)
    return Assignment(spec, info, job.body if len(job.body) == spec.body_size else None, b"")


async def delivered(shard: Shard, job: str, info: AttemptInfo) -> Delivered | None:
    """What earlier attempts wrote, or None if it is gone. It may be large, so no script reads it."""
    if not info.base or info.resume == "restart":  # a prefill's progress events are no part of the answer
        return Delivered()
    record = await shard.pool.call("HGETALL", shard.key("job", job), expect=info.base // 16)
    fields = dict(zip(record[::2], record[1::2], strict=True))
    checkpoints, offset = list[Checkpoint](), 0
    while (stored := fields.get(b"checkpoint:%d" % offset)) and offset < info.base:
        checkpoints.append(checkpoint := _checkpoint(stored))
        offset = checkpoint.end

    stream = shard.key("compact_output" if b"compact_size" in fields else "output", job)
    parts, token_ids = list[bytes](), list[bytes]()
    while offset < info.base:
        # An entry's id is the offset of its end, so a single entry may reach past the page.
        page = ("XRANGE", stream, offset + 1, min(offset + _PAGE, info.base))
        one = ("XRANGE", stream, offset + 1, "+", "COUNT", 1)
        entries = await shard.pool.call(*page, expect=_PAGE) or await shard.pool.call(*one, expect=_PAGE)
        if not entries:
            return None
        for entry in read_entries(entries, offset):
            parts.append(entry.data)
            token_ids.append(entry.token_ids)
            offset += len(entry.data)
    ids = b"".join(token_ids) if not token_ids or token_ids[-1] else None
    return Delivered(b"".join(parts), tuple(checkpoints), ids, info.model)


async def flush(
    shard: Shard, params: FlushParams, updates: Sequence[Update], records: Mapping[bytes, list[bytes]] = {}
) -> FlushReply:
    """`records` are for the journal, by the readers of their jobs."""
    params.groups = len(records)
    groups = [blob for readers, packed in records.items() for blob in (readers, b"".join(packed))]
    fields: Iterable[Any] = itertools.chain.from_iterable(updates)
    reply = await shard.run(_FLUSH, params, *groups, *fields)
    if reply == 1:
        return _ALL_APPLIED
    unapplied, readers, *epoch = reply
    return FlushReply(_by_attempt(unapplied), _by_attempt(readers), epoch[0].decode() if epoch else None)


def _by_attempt(flat: list[Any]) -> dict[str, Any]:
    return dict(zip(map(bytes.decode, flat[::2]), flat[1::2], strict=True))


async def depart(shard: Shard, worker: str) -> None:
    while await shard.run(_DEPART, {"worker": worker}) == b"more":
        pass
