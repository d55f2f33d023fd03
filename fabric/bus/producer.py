"""What a client does in a shard: submit, read, cancel and inspect jobs."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from fabric.bus.entries import read_entries
from fabric.bus.schema import Admission, Delivery, JobProgress, Position, ReadResult, Spec, Submission
from fabric.bus.schema.messages import INLINE
from fabric.bus.scripts import Script
from fabric.bus.shard import Shard, encode
from fabric.errors import FabricError, QueueFull
from fabric.jobs import Head, JobResult, JobStatus

_SUBMIT, _READ, _LEAVE, _SWEEP = map(Script, ("submit", "read", "leave", "sweep"))
_FIND_RESPONSE, _CANCEL_TENANT = Script("find_response"), Script("cancel_tenant")
_CANCEL, _FORGET, _INSPECT = map(Script, ("cancel", "forget", "inspect"))
_RESENDS = 2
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

    def status(self) -> JobStatus:
        job, spec, progress, waiting_for = self
        return JobStatus(
            id=job,
            state=progress.phase,
            model=spec.model,
            route=spec.route,
            tenant=spec.tenant,
            priority=spec.priority,
            requires=spec.requires,
            detached=spec.detached,
            streamed=spec.streamed,
            submitted=progress.submitted / 1000,
            started=progress.started and progress.started / 1000,
            began=progress.began and progress.began / 1000,
            ended=progress.ended and progress.ended / 1000,
            attempts=progress.attempts,
            worker=progress.worker_name,
            waiting_for=waiting_for,
            code=progress.code,
            reason=progress.reason,
            setbacks=progress.failed_attempts,
            label=spec.label,
            key=spec.key,
            name=spec.name,
            fell_back=progress.fell_back,
            first_output=progress.first_output and progress.first_output / 1000,
        )


async def submit(
    shard: Shard, inbox: str, jobs: Sequence[Submission], replicas: int = 0, *, upload_first: bool = False
) -> list[tuple[Admission, str] | FabricError]:
    """For each job, whether it was admitted, and its id, which is an earlier job's if it joined that.

    Unless `upload_first`, a large body is uploaded only once Redis has asked for it, and its job is then
    sent again. So is a job that met an error, since the shard has been repaired by then.
    """

    async def send(batch: Sequence[Submission]) -> list[tuple[Admission, str]]:
        blobs = [blob for job, spec, body in batch for blob in (job, encode(spec), _inline(body))]
        replies = await shard.run(_SUBMIT, {"inbox": inbox}, *blobs, replicas=replicas)
        return [(word.decode(), job.decode()) for word, job in replies]

    replies: list[tuple[Admission, str]] = (
        [("needs_body", job.job) for job in jobs] if upload_first else await send(jobs)
    )
    for _ in range(_RESENDS + upload_first):
        again = [index for index, (word, _) in enumerate(replies) if word in ("error", "needs_body")]
        if not again:
            break
        uploads = {
            shard.key("body", jobs[i].job): jobs[i].body for i in again if replies[i][0] == "needs_body"
        }
        try:
            for key, body in uploads.items():
                await shard.pool.upload(key, body, _UNCLAIMED_BODY_MS)
            for index, reply in zip(again, await send([jobs[index] for index in again]), strict=True):
                replies[index] = reply
        except FabricError as error:  # the others have their answer, and their callers must know it
            if uploads and isinstance(error, QueueFull):  # Redis is full, perhaps of these bodies
                with contextlib.suppress(FabricError):
                    await shard.pool.call("UNLINK", *uploads)
            return [error if index in again else reply for index, reply in enumerate(replies)]
    return [*replies]


def _inline(body: bytes) -> bytes:
    return body if len(body) <= INLINE else b""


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


async def cancel(shard: Shard, job: str, reason: str) -> Record | None:
    found = await shard.run(_CANCEL, {"job": job, "reason": reason})
    return shard.decode(job_record, *found) if found else None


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


async def inspect(shard: Shard, jobs: Sequence[str]) -> list[Record]:
    """Those that exist."""
    found = await shard.run(_INSPECT, {"jobs": jobs}) if jobs else []
    return [record for fields in found if (record := shard.decode(job_record, *fields))]


async def has_key(shard: Shard, idempotency_hash: str) -> bool:
    """Whether an idempotency key stands for a job of this shard."""
    return bool(await shard.pool.call("EXISTS", shard.key("idempotency", idempotency_hash)))


async def engine_of_response(shard: Shard, response: str) -> str | None:
    """The id of the engine that keeps this Responses reply, if it has a worker in the shard."""
    engine = await shard.run(_FIND_RESPONSE, {"response": response})
    return engine.decode() if engine else None


def job_record(job: bytes, spec: bytes, state: bytes, waiting_for: bytes | None) -> Record:
    progress = msgspec.json.decode(state, type=JobProgress)
    return Record(job.decode(), decode_spec(spec), progress, waiting_for.decode() if waiting_for else None)
