"""The back end that hands a batch to a gateway, where it goes on without the command.

The lines that the output lacks are uploaded in parts, since a batch of the API has one route and a limited
size. Each part is noted on disk before its batch is created, and until its answers are in the output and its
files deleted. So a run that is killed at any point is taken up by the next, and nothing runs twice.
"""

import asyncio
import contextlib
import itertools
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from fabric.batch import pending
from fabric.batch.api import ENDED, Batch, BatchApi, NotOnGateway
from fabric.batch.output import BatchOutput
from fabric.batch.pending import BatchPart, pending_path
from fabric.batch.records import OutputLine
from fabric.batch.source import BatchInput, BatchLine
from fabric.errors import InvalidRequest, UnknownModel
from fabric.protocol.batch import outcome
from fabric.protocol.json import Json, loads
from fabric.sdk.progress import ProgressBar

PART_LINES = 50_000
PART_BYTES = 100_000_000
POLL_SECONDS = 2


class GatewayBackend:
    def __init__(
        self,
        api: BatchApi,
        *,
        timeout: float,
        headers: dict[str, str],
        cancel: bool,
        overwrite: bool,
        note: Callable[[str], None],
    ) -> None:
        """With `cancel`, it stops what an earlier run handed over, and collects what was done."""
        self._api = api
        self._completion_window = f"{math.ceil(timeout)}s"
        self._headers = headers
        self._cancel = cancel
        self._overwrite = overwrite
        self._note = note
        self._parts: list[BatchPart] = []
        self._attached: list[BatchPart] = []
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
        if not parts:
            await self._check_models(source)

    async def _check_models(self, source: BatchInput) -> None:
        """As on Redis, a batch does not start if none of its lines could run."""
        errors = []
        for model, route in source.targets:
            try:
                return await self._api.resolve(model, route)
            except (UnknownModel, InvalidRequest) as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return None

    async def answer(self, source: BatchInput, output: BatchOutput) -> None:
        self._parts = pending.load(output.path)  # again, now that the output is locked
        for part in list(self._parts):
            await self._attach(part, source, output)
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
            try:
                part.file_id = await self._api.upload(file)
            except InvalidRequest as error:
                if not (error.code == "file_quota_exceeded" and self._parts):
                    raise
                self._note("The gateway has no room for more. Leave this running: the rest follows in turn.")
                await self._collect(list(self._parts), source, output)
                part.file_id = await self._api.upload(file)
            self._parts.append(part)
            pending.save(output.path, self._parts)
            await self._attach(part, source, output)
        if not self._parts:
            return
        self._note("The fabric has the batch. If you close this command, the same one attaches again.")
        done = output.tally.succeeded + output.tally.failed
        with contextlib.closing(ProgressBar(source.count, done=done)) as progress:
            await self._collect(list(self._parts), source, output, progress)

    def _new_parts(self, source: BatchInput, output: BatchOutput) -> Iterator[tuple[BatchPart, BinaryIO]]:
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
                part = BatchPart(
                    input_digest=source.digest,
                    responses_limit=source.responses_limit,
                    route=route,
                    model=model,
                    first=line.number,
                    last=line.number,
                    samples=[],
                    completion_window=self._completion_window,
                    headers=self._headers,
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

    async def _attach(self, part: BatchPart, source: BatchInput, output: BatchOutput) -> None:
        """Makes sure that the part's batch exists. If the gateway refuses to create it, its lines fail."""
        try:
            if part.batch_id:
                await self._api.retrieve(part.batch_id)
                return
            batch = await self._api.create(part.file_id, part.route, part.completion_window, part.headers)
        except NotOnGateway:
            raise InvalidRequest(
                f"The gateway does not know {part.batch_id or part.file_id}. Use the --url and the key that "
                f"started it. If it has expired, delete {pending_path(output.path)} to run its lines again"
            ) from None
        except InvalidRequest as error:
            if part.batch_id:
                raise
            for line in _unanswered(part, source, output):
                output.write(line, outcome(error))
            await self._forget(part, output, [])
        else:
            part.batch_id = batch.id
            pending.save(output.path, self._parts)

    async def _collect(
        self,
        parts: list[BatchPart],
        source: BatchInput,
        output: BatchOutput,
        progress: ProgressBar | None = None,
    ) -> None:
        """Waits for the parts, and writes the lines of each as it ends."""
        pause, waits = 0.05, set()
        while parts:
            running, done, failed = [], 0, 0
            for part in parts:
                batch = await self._api.retrieve(part.batch_id)
                if batch.status in ENDED:
                    await self._write(part, batch, source, output)
                    await self._forget(part, output, batch.result_files)
                else:
                    running.append(part)
                    if batch.waiting_for and part.batch_id not in waits:
                        self._note(f"{batch.id} is waiting: {batch.waiting_for}")
                        waits.add(part.batch_id)
                    elif not batch.waiting_for:
                        waits.discard(part.batch_id)
                    done += batch.request_counts.completed
                    failed += batch.request_counts.failed
            if progress:
                progress.show(succeeded=output.tally.succeeded + done, failed=output.tally.failed + failed)
            if parts := running:
                await asyncio.sleep(pause)
                pause = min(1.5 * pause, POLL_SECONDS)

    async def _write(self, part: BatchPart, batch: Batch, source: BatchInput, output: BatchOutput) -> None:
        with tempfile.TemporaryFile() as file:
            for file_id in batch.result_files:
                with contextlib.suppress(NotOnGateway):  # it expired, or a run died just after deleting it
                    await self._api.download(file_id, file)
            results = _results(part, file)
            if not part.is_of(source):
                output.adopt(record for record in results if not record.failed)
                return
            for record in results:
                if record.number not in output:
                    output.write(source[record.number], record.outcome)
        if batch.status != "completed" or part not in self._attached:
            error = _why_unanswered(batch, _unanswered(part, source, output))
            for line in _unanswered(part, source, output):
                output.write(line, {"response": None, "error": error})
        output.sync()

    async def _forget(self, part: BatchPart, output: BatchOutput, result_files: list[str]) -> None:
        for file_id in (part.file_id, *result_files):
            await self._api.delete(file_id)
        self._parts.remove(part)
        pending.save(output.path, self._parts)


def _request_line(line: BatchLine) -> bytes:
    """Its `custom_id` says which request it is even if the input is edited before the answer comes."""
    request = line.request
    fields = {"custom_id": f"{line.number}-{line.digest}", "method": "POST", "url": request.route}
    return msgspec.json.encode({**fields, "body": msgspec.Raw(request.body)}) + b"\n"


def _results(part: BatchPart, file: BinaryIO) -> Iterator[OutputLine]:
    file.seek(0)
    for text in file:
        fields = loads(text)
        number, digest = fields["custom_id"].split("-")
        result = {"response": fields["response"], "error": fields["error"]}
        yield OutputLine(part.input_digest, int(number), number, digest, result)


def _unanswered(part: BatchPart, source: BatchInput, output: BatchOutput) -> Iterator[BatchLine]:
    if part.is_of(source):
        lines = (source[number] for number in range(part.first, part.last + 1) if number not in output)
        yield from filter(part.covers, lines)


def _why_unanswered(batch: Batch, lines: Iterator[BatchLine]) -> Json:
    """One bad line fails the validation of a whole batch, so the error names that line."""
    if not (batch.errors and batch.errors.data):
        return {"code": "batch_expired", "message": f"The gateway has no result for it from {batch.id}"}
    problem = batch.errors.data[0]
    if problem.code == "model_not_found":
        return {"code": UnknownModel.code, "message": problem.message}
    bad = next(itertools.islice(lines, problem.line - 1, None), None) if problem.line else None
    blame = f"The gateway refused {bad.custom_id!r:.80}, and the requests sent with it: " if bad else ""
    return {"code": problem.code, "message": blame + problem.message}
