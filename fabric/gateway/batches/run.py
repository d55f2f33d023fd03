"""Takes a batch from wherever the last run left it to its end."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Container

from msgspec.structs import replace

from fabric.bus.file_index import Change
from fabric.bus.schema.files import BatchError, BatchRecord, FileRecord
from fabric.core.session import Session
from fabric.errors import FabricError
from fabric.gateway.batches.execution import MAX_WINDOW, Execution
from fabric.gateway.batches.jobs import BatchJobs
from fabric.gateway.batches.lease import Lease
from fabric.gateway.batches.lines import Span
from fabric.gateway.batches.parts import PartWriter, read_parts
from fabric.gateway.batches.snapshot import SharedSnapshot
from fabric.gateway.batches.validation import Validation
from fabric.gateway.files.service import FileService
from fabric.gateway.files.store import CHUNK, FileLost

_GROUP = 256
_FURTHEST_JOB = 4 * MAX_WINDOW
"""Of the requests that a checkpoint lacks, no run can have submitted any beyond this many."""
_KEEP_PARTS = 10.0
"""Seconds after a batch's end. If Redis loses its last writes, the batch needs them again."""


class BatchCancelled(FabricError):
    code = "batch_cancelled"


class BatchExpired(FabricError):
    code = "batch_expired"


class BatchFailed(FabricError):
    code = "batch_failed"


_NOT_RUN = {
    "cancelled": BatchCancelled("The batch was cancelled before this request ended."),
    "expired": BatchExpired("The batch's completion window passed before this request ended."),
    "failed": BatchFailed("The batch failed before this request ended. Its `errors` say why."),
}


class BatchRun:
    def __init__(
        self,
        session: Session,
        files: FileService,
        pipelines: Container[str],
        snapshots: SharedSnapshot,
        lease: Lease,
        siblings: Callable[[], int],
    ) -> None:
        self._snapshots, self._files, self._lease, self._siblings = snapshots, files, lease, siblings
        self._jobs = BatchJobs(session, files.index, pipelines, lease)

    async def run(self, validating: asyncio.Lock) -> None:
        """`validating` lets one batch at a time use the memory and the time that validation takes."""
        try:
            await self._lease.update()  # which notices an expiry
            await self._jobs.authorize()
            if not (self._lease.batch.started or self._lease.batch.ending):
                async with validating:
                    await self._validate()
            if self._lease.batch.started and not self._lease.batch.finalizing:
                await self._run_requests()
        except* FileLost:
            await self._give_up()
            await self._stop_all()
        try:
            await self._finalize()
        except* FileLost:
            await self._give_up()
            await self._end()

    async def _validate(self) -> None:
        validation = Validation(self._lease, self._jobs.resolve)
        await validation.run(self._files.store, self._files.settings.max_body)
        if validation.errors:
            return await self._lease.end_as("failed", *validation.errors)

        def start(batch: BatchRecord, now: float) -> BatchRecord:
            if batch.ending:
                return batch
            total, last_line = validation.total, validation.last_line
            return replace(batch, started=now, total=total, last_line=last_line, models=validation.models)

        return await self._lease.update(start)

    async def _run_requests(self) -> None:
        """Returns once every request has its line in a part that counts."""
        parts = await PartWriter.resume(self._files.store, self._lease)
        if not self._lease.batch.ending:
            execution = Execution(
                self._snapshots, self._files, self._lease, self._jobs, parts, self._siblings
            )
            await execution.run()
            self._lease.waits.clear()
        if ending := self._lease.batch.ending:
            await self._wind_down(parts, _NOT_RUN[ending])
        await self._jobs.forget(await parts.save())
        await self._lease.update(
            lambda batch, now: replace(batch, ending=batch.ending or "completed", finalizing=now)
        )

    async def _wind_down(self, parts: PartWriter, not_run: FabricError) -> None:
        """Cancels the jobs in flight, also those of earlier runs. A request with no answer gets the error."""
        remaining = parts.remaining()
        for seen in itertools.count(step=_GROUP):
            group: list[tuple[Span, str | int]] = []
            while len(group) < _GROUP and (request := await anext(remaining, None)):
                group.append((request[0], request[1].custom_id))
            if not group:
                return
            answers = (
                await self._jobs.stop([span.number for span, _ in group]) if seen < _FURTHEST_JOB else {}
            )
            for span, custom_id in group:
                parts.begin(span)
                parts.end(span, custom_id, answers.get(span.number, not_run))
            if parts.unsaved_bytes >= CHUNK:
                await self._jobs.forget(await parts.save())

    async def _stop_all(self) -> None:
        """Cancels the job of any line, since with its bytes gone nothing says which are in flight."""
        numbers = range(1, self._lease.batch.last_line + 1)
        for start in range(0, len(numbers), _GROUP):
            answers = await self._jobs.stop(numbers[start : start + _GROUP])
            await self._jobs.forget([answer.job_id for answer in answers.values()])

    async def _finalize(self) -> None:
        """Joins the parts into the output file and the error file, which appear in one step with the end."""
        batch = self._lease.batch
        async with (
            self._files.writer(batch.tenant, within_quota=False) as output,
            self._files.writer(batch.tenant, within_quota=False) as errors,
        ):
            async for part in read_parts(self._files.store, batch):
                await output.write(part.output)
                await errors.write(part.errors)
            output_file, error_file = [
                await file.finish(f"{batch.id}_{name}.jsonl", "batch_output", batch.output_lifetime)
                if file.size
                else None
                for name, file in (("output", output), ("error", errors))
            ]
            await self._end(output_file, error_file)

    async def _end(self, output_file: Change | None = None, error_file: Change | None = None) -> None:
        def end(batch: BatchRecord, now: float) -> BatchRecord:
            return replace(
                batch,
                ended=now,
                output_file=output_file.id if output_file else None,
                error_file=error_file.id if error_file else None,
                charge=0,
                purge_at=now + _KEEP_PARTS,
                discard_at=now + max(self._files.settings.file_expiry, 2 * _KEEP_PARTS),
            )

        def purge_if_deleted(file: FileRecord, now: float) -> FileRecord | None:
            return None if file.listed else replace(file, purge_at=now + _KEEP_PARTS)

        await self._lease.update(end, *filter(None, (output_file, error_file)))
        with contextlib.suppress(FabricError):  # its own next check finds that out
            await self._files.index.update(FileRecord, self._lease.batch.input_file, purge_if_deleted)

    async def _give_up(self) -> None:
        error = BatchError(
            FileLost.code, "The batch's input or output is damaged in the file store (--files)"
        )
        await self._lease.update(lambda batch, _: replace(batch, ending="failed", errors=(error,)))
