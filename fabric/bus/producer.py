"""What a client does in a shard: submit, read, cancel and inspect jobs."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from fabric.bus.batcher import MAX_ITEMS
from fabric.bus.connection import Argument
from fabric.bus.entries import read_entries
from fabric.bus.schema import Admission, Delivery, JobProgress, Position, ReadResult, Spec, Submission
from fabric.bus.schema.messages import INLINE
from fabric.bus.scripts import Script
from fabric.bus.shard import Shard, encode
from fabric.errors import FabricError
from fabric.jobs import Head, JobResult, State

_SUBMIT, _READ, _LEAVE, _SWEEP = map(Script, ("submit", "read", "leave", "sweep"))
_FIND_RESPONSE, _CANCEL_TENANT = Script("find_response"), Script("cancel_tenant")
_CANCEL, _FORGET, _INSPECT = map(Script, ("cancel", "forget", "inspect"))
_UNCLAIMED_BODY_MS = 60_000  # in case its sender dies between the upload and the submit

deliveries = msgspec.msgpack.Decoder(list[Delivery]).decode
decode_spec = msgspec.json.Decoder(Spec).decode
_head = msgspec.msgpack.Decoder(Head).decode
_outcome = msgspec.msgpack.Decoder(JobResult).decode


class Record(NamedTuple):
    job: str
    spec: Spec
    progress: JobProgress
    waiting_for: str | None


async def submit(
    shard: Shard, inbox: str, jobs: Sequence[Submission], replicas: int = 0
) -> list[tuple[Admission, str]]:
    """For each job, whether it was admitted, and its id, which is an earlier job's if it joined that."""

    async def send(batch: Sequence[Submission]) -> Any:
        blobs: list[Argument] = []
        for job, spec, body in batch:
            if len(body) > INLINE:
                await shard.pool.upload(shard.key("body", job), body, _UNCLAIMED_BODY_MS)
            blobs += job, encode(spec), body if len(body) <= INLINE else b""
        return await shard.run(_SUBMIT, {"inbox": inbox}, *blobs, replicas=replicas)

    replies = await send(jobs)
    if failed := [index for index, (word, _) in enumerate(replies) if word == b"error"]:
        # The shard has been repaired since, so a damaged record is no longer in their way.
        with contextlib.suppress(FabricError):  # the others were accepted, and their callers must know it
            for index, reply in zip(failed, await send([jobs[index] for index in failed]), strict=True):
                replies[index] = reply
    return [(word.decode(), job.decode()) for word, job in replies]


async def read(shard: Shard, inbox: str | None, positions: Sequence[Position]) -> list[ReadResult]:
    replies = await shard.run(_READ, {"reads": positions} | ({"inbox": inbox} if inbox else {}))
    return [
        shard.decode(_read_result, position.offset, *reply) or ReadResult("missing")
        for position, reply in zip(positions, replies, strict=True)
    ]


def _read_result(offset: int, verdict: bytes, *found: Any) -> ReadResult:
    if not found:
        return ReadResult("missing" if verdict == b"missing" else "changed")
    size, head, outcome, entries, spec, left = found
    by_attempt = itertools.groupby(read_entries(entries, offset), lambda entry: entry.attempt)
    return ReadResult(
        "found",
        size,
        head and _head(head),
        outcome and _outcome(outcome),
        tuple((attempt, b"".join(entry.data for entry in run)) for attempt, run in by_attempt),
        spec and decode_spec(spec),
        (left or 0) / 1000,
    )


async def leave(shard: Shard, inbox: str, leaves: Sequence[tuple[str, str, bool, bool]]) -> None:
    """Each of `leaves` has the fields of a `Leave`."""
    await shard.run(_LEAVE, {"inbox": inbox, "leaves": leaves})


async def sweep(shard: Shard, worker: str | None = None) -> bool:
    """Returns whether work is left for another call."""
    return bool(await shard.run(_SWEEP, {"worker": worker} if worker else {}) == b"more")


async def cancel(shard: Shard, job: str, reason: str) -> None:
    await shard.run(_CANCEL, {"job": job, "reason": reason})


async def cancel_tenant(shard: Shard, tenant: str, reason: str, index: Literal["due", "kept"]) -> int:
    """Cancels a tenant's unfinished (`due`) jobs, or deletes its kept ones. Returns how many."""
    params, total = {"tenant": tenant, "reason": reason, "index": index, "cursor": "0"}, 0
    while True:
        cursor, count = await shard.run(_CANCEL_TENANT, params)
        params["cursor"], total = cursor.decode(), total + int(count)
        if cursor == b"0":
            return total


async def forget(shard: Shard, jobs: Sequence[str]) -> list[None]:
    await shard.run(_FORGET, {"jobs": jobs})
    return [None] * len(jobs)


async def inspect(shard: Shard, job: str) -> Record | None:
    found, _ = await shard.run(_INSPECT, {"jobs": [job]})
    return shard.decode(_record, *found[0]) if found else None


async def search(
    shard: Shard, index: Literal["due", "kept"], state: State | None, limit: int
) -> list[Record]:
    """At least `limit` of the unfinished (`due`) or the kept jobs in a state, if there are that many."""
    records: list[Record] = []
    for first in itertools.count(0, MAX_ITEMS):
        found, seen = await shard.run(_INSPECT, {"index": index, "first": first, "count": MAX_ITEMS})
        page = (shard.decode(_record, *fields) for fields in found)
        records += (record for record in page if record and state in (None, record.progress.phase))
        if len(records) >= limit or seen < MAX_ITEMS:
            break
    return records


async def has_key(shard: Shard, idempotency_hash: str) -> bool:
    """Whether an idempotency key stands for a job of this shard."""
    return bool(await shard.pool.call("EXISTS", shard.key("idempotency", idempotency_hash)))


async def engine_of_response(shard: Shard, response: str) -> str | None:
    """The id of the engine that keeps this Responses reply, if it has a worker in the shard."""
    engine = await shard.run(_FIND_RESPONSE, {"response": response})
    return engine.decode() if engine else None


def _record(job: bytes, spec: bytes, state: bytes, waiting_for: bytes | None) -> Record:
    progress = msgspec.json.decode(state, type=JobProgress)
    return Record(job.decode(), decode_spec(spec), progress, waiting_for.decode() if waiting_for else None)
