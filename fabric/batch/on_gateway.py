"""The back end that hands a batch to a gateway, where it goes on without the command.

The lines that the output lacks are uploaded in parts, since a batch of the API has one route and a limited
size. Each part is noted on disk before its batch is created, and until its answers are in the output and its
files deleted. So a run that is killed at any point is taken up by the next, and nothing runs twice.
"""

import asyncio
import contextlib
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from fabric.batch import pending
from fabric.batch.api import ENDED, Batch, BatchApi, NotFound
from fabric.batch.output import BatchOutput
from fabric.batch.pending import Part, pending_path
from fabric.batch.records import Record
from fabric.batch.source import BatchInput, BatchLine
from fabric.errors import InvalidRequest
from fabric.protocol.json import Json, loads
from fabric.sdk.progress import ProgressBar

PART_LINES = 50_000
PART_BYTES = 100_000_000
POLL_SECONDS = 2


class GatewayBackend:
    def __init__(
        self, api: BatchApi, *, timeout: float, cancel: bool, overwrite: bool, note: Callable[[str], None]
    ) -> None:
        """With `cancel`, it stops what an earlier run handed over, and collects what was done."""
        self._api = api
        self._completion_window = f"{math.ceil(timeout)}s"
        self._cancel = cancel
        self._overwrite = overwrite
        self._note = note
        self._parts: list[Part] = []
        self._attached: list[Part] = []
        """The parts that an earlier run handed over."""

    async def check(self, source: BatchInput, path: Path) -> None:
        parts = pending.load(path)
        if self._cancel and not parts:
            raise InvalidRequest(f"Nothing to cancel: no gateway has a batch for {path}")
        if parts and not (self._overwrite or self._cancel):
            samples = {digest for part in parts for digest in part.samples}
            if not any(line.digest in samples for line in source):
                raise InvalidRequest(
                    f"{path} awaits the answers to a different input, prompt, --model or --max-tokens. "
                    "Choose another --output, or pass --overwrite to cancel that batch"
                )
        await self._api.check()

    async def answer(self, source: BatchInput, output: BatchOutput) -> None:
        self._parts = pending.load(output.path)  # again, now that the output is locked
        for part in list(self._parts):
            await self._attach(part, output)
        stopping = [part for part in self._parts if self._cancel or not part.is_of(source)]
        if stopping and not self._cancel:
            self._note("The input has changed. Its batch is cancelled, and the answers so far are kept.")
        for part in stopping:
            await self._api.cancel(part.batch_id)
        await self._collect(stopping, source, output)
        if self._cancel:
            return

        self._attached = list(self._parts)
        await self._hand_over(source, output)
        if self._attached:  # their results may have expired, or a run with --no-retry left lines out
            await self._hand_over(source, output)

    async def _hand_over(self, source: BatchInput, output: BatchOutput) -> None:
        """Uploads the lines that no part has yet, and collects all the parts."""
        for part, file in self._new_parts(source, output):
            part.file_id = await self._api.upload(file)
            self._parts.append(part)
            pending.save(output.path, self._parts)
            await self._attach(part, output)
        if not self._parts:
            return
        self._note("The fabric has the batch. If you close this command, the same one attaches again.")
        done = output.tally.succeeded + output.tally.failed
        with contextlib.closing(ProgressBar(source.count, done=done)) as progress:
            await self._collect(list(self._parts), source, output, progress)

    def _new_parts(self, source: BatchInput, output: BatchOutput) -> Iterator[tuple[Part, BinaryIO]]:
        """The lines that are neither written nor handed over, with a file of them for each part."""
        handed_over = list(self._parts)
        for model, route in sorted(source.targets, key=str):
            lines = (
                line
                for line in source.of_target(model, route)
                if line.number not in output and not any(part.covers(line) for part in handed_over)
            )
            line = next(lines, None)
            while line:
                part = Part(
                    input_digest=source.digest,
                    responses_limit=source.responses_limit,
                    route=route,
                    model=model,
                    first=line.number,
                    last=line.number,
                    samples=[],
                    completion_window=self._completion_window,
                )
                with tempfile.TemporaryFile() as file:
                    count = 0
                    while line and count < PART_LINES and file.tell() < PART_BYTES:
                        file.write(_request_line(line))
                        part.last, count = line.number, count + 1
                        if count.bit_count() == 1:  # the first, the second, the fourth and so on
                            part.samples.append(line.digest)
                        line = next(lines, None)
                    yield part, file

    async def _attach(self, part: Part, output: BatchOutput) -> None:
        """Makes sure that the part's batch exists."""
        try:
            if part.batch_id:
                await self._api.retrieve(part.batch_id)
                return
            part.batch_id = (await self._api.create(part.file_id, part.route, part.completion_window)).id
        except NotFound:
            raise InvalidRequest(
                f"The gateway does not know {part.batch_id or part.file_id}. Use the --url and the key that "
                f"started it. If it has expired, delete {pending_path(output.path)} to run its lines again"
            ) from None
        except InvalidRequest:
            if not part.batch_id:  # refused, so there is nothing to attach to
                await self._forget(part, output, [])
            raise
        pending.save(output.path, self._parts)

    async def _collect(
        self, parts: list[Part], source: BatchInput, output: BatchOutput, progress: ProgressBar | None = None
    ) -> None:
        """Waits for the parts, and writes the lines of each as it ends."""
        pause = 0.05
        while parts:
            running, done, failed = [], 0, 0
            for part in parts:
                batch = await self._api.retrieve(part.batch_id)
                if batch.status in ENDED:
                    await self._write(part, batch, source, output)
                    await self._forget(part, output, batch.result_files)
                else:
                    running.append(part)
                    done += batch.request_counts.completed
                    failed += batch.request_counts.failed
            if progress:
                progress.show(succeeded=output.tally.succeeded + done, failed=output.tally.failed + failed)
            if parts := running:
                await asyncio.sleep(pause)
                pause = min(1.5 * pause, POLL_SECONDS)

    async def _write(self, part: Part, batch: Batch, source: BatchInput, output: BatchOutput) -> None:
        with tempfile.TemporaryFile() as file:
            for file_id in batch.result_files:
                with contextlib.suppress(NotFound):  # it expired, or a run died just after deleting it
                    await self._api.download(file_id, file)
            results = _results(part, file)
            if not part.is_of(source):
                output.adopt(record for record in results if not record.failed)
                return
            for record in results:
                if record.number not in output:
                    output.write(source[record.number], record.outcome)
        if batch.status != "completed" or part not in self._attached:
            unanswered = {"response": None, "error": _why_unanswered(batch)}
            for number in range(part.first, part.last + 1):
                if number not in output and part.covers(line := source[number]):
                    output.write(line, unanswered)
        output.sync()

    async def _forget(self, part: Part, output: BatchOutput, result_files: list[str]) -> None:
        for file_id in (part.file_id, *result_files):
            await self._api.delete(file_id)
        self._parts.remove(part)
        pending.save(output.path, self._parts)


def _request_line(line: BatchLine) -> bytes:
    """Its `custom_id` says which request it is even if the input is edited before the answer comes."""
    request = line.request
    fields = {"custom_id": f"{line.number}-{line.digest}", "method": "POST", "url": request.route}
    return msgspec.json.encode({**fields, "body": msgspec.Raw(request.body)}) + b"\n"


def _results(part: Part, file: BinaryIO) -> Iterator[Record]:
    file.seek(0)
    for text in file:
        fields = loads(text)
        number, digest = fields["custom_id"].split("-")
        outcome = {"response": fields["response"], "error": fields["error"]}
        yield Record(part.input_digest, int(number), number, digest, outcome)


def _why_unanswered(batch: Batch) -> Json:
    if batch.errors and batch.errors.data:
        return msgspec.structs.asdict(batch.errors.data[0])
    if batch.status == "completed":
        return {"code": "batch_expired", "message": "The gateway no longer has the batch's results"}
    return {"code": f"batch_{batch.status}", "message": f"The batch is {batch.status}, and this did not run"}
