"""A batch as OpenAI's API shows it."""

from typing import Literal

from msgspec import Struct

from fabric.bus.schema.files import BatchError, BatchRecord

Status = Literal[
    "validating", "in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled"
]

_UNCLAIMED_AFTER = 5.0
_UNCLAIMED = (
    "No gateway is running it. Those that have its input in their file store (--files) are down, "
    "cannot use that store, or are busy with other batches"
)


class BatchErrors(Struct):
    object: Literal["list"]
    data: tuple[BatchError, ...]


class RequestCounts(Struct):
    total: int
    completed: int
    failed: int


class InputTokensDetails(Struct):
    cached_tokens: int


class OutputTokensDetails(Struct):
    reasoning_tokens: int


class BatchUsage(Struct):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class BatchObject(Struct, kw_only=True):
    id: str
    object: Literal["batch"]
    endpoint: str
    model: str | None
    input_file_id: str
    completion_window: str
    status: Status
    waiting_for: str | None
    """Why it makes no progress. OpenAI's API has no such field."""
    errors: BatchErrors | None
    output_file_id: str | None
    error_file_id: str | None
    created_at: int
    expires_at: int
    in_progress_at: int | None
    finalizing_at: int | None
    cancelling_at: int | None
    completed_at: int | None
    failed_at: int | None
    expired_at: int | None
    cancelled_at: int | None
    request_counts: RequestCounts
    usage: BatchUsage
    metadata: dict[str, str] | None


def describe(batch: BatchRecord, now: float) -> BatchObject:
    progress, models, status = batch.progress, set(batch.models.values()), _status(batch)
    ended = {status: _whole(batch.ended)}
    unclaimed = now > max(batch.lease_until, batch.cancelling or 0) + _UNCLAIMED_AFTER
    return BatchObject(
        id=batch.id,
        object="batch",
        endpoint=batch.endpoint,
        model=models.pop() if len(models) == 1 else None,
        input_file_id=batch.input_file,
        completion_window=batch.completion_window,
        status=status,
        waiting_for=None if batch.ended else _UNCLAIMED if unclaimed else batch.waiting_for,
        errors=BatchErrors("list", batch.errors) if batch.errors else None,
        output_file_id=batch.output_file,
        error_file_id=batch.error_file,
        created_at=int(batch.created),
        expires_at=int(batch.expires),
        in_progress_at=_whole(batch.started),
        finalizing_at=_whole(batch.finalizing),
        cancelling_at=_whole(batch.cancelling),
        completed_at=ended.get("completed"),
        failed_at=ended.get("failed"),
        expired_at=ended.get("expired"),
        cancelled_at=ended.get("cancelled"),
        request_counts=RequestCounts(batch.total, progress.completed, progress.failed),
        usage=BatchUsage(
            progress.input_tokens,
            InputTokensDetails(progress.cached_tokens),
            progress.output_tokens,
            OutputTokensDetails(progress.reasoning_tokens),
            progress.input_tokens + progress.output_tokens,
        ),
        metadata=batch.metadata,
    )


def _status(batch: BatchRecord) -> Status:
    if batch.ending:
        return batch.ending if batch.ended else "cancelling" if batch.cancelling else "finalizing"
    return "in_progress" if batch.started else "validating"


def _whole(time: float | None) -> int | None:
    return None if time is None else int(time)
