"""Why a job that its caller still awaits is not in Redis. Only one that Redis lost may be submitted again."""

import time

from fabric.bus import admin, history
from fabric.bus.shard import Shard
from fabric.errors import StreamInterrupted
from fabric.jobs import JobStatus


async def why_deleted(shard: Shard, job: str, confirmed: float) -> StreamInterrupted | None:
    """The error for a job that ended and was deleted, or may have been. None if Redis lost it.

    `confirmed` is when Redis last had the job, on the monotonic clock.
    """
    if ended := await history.find(shard, job):
        return expired(ended)
    settings = await admin.configure(shard, {})
    span = await history.span(shard, settings.history)
    if time.monotonic() - confirmed < max(settings.caller_grace, span):
        return None
    return StreamInterrupted(
        "This job's reader was out of touch with Redis for longer than `caller_grace`, and the job is gone. "
        "It may have run. Send the request again.",
        job_id=job,
    )


def expired(job: JobStatus) -> StreamInterrupted:
    return StreamInterrupted(
        f"This job ended ({job.state}) and was deleted, since its reader was out of touch with Redis for "
        "longer than `caller_grace`. Send the request again.",
        job_id=job.id,
    )
