"""A running batch's output, which is saved in parts. Each part is also a checkpoint.

A part is written under its lease's token, and counts only once the batch's record says so. So a run that has
lost its lease can overwrite nothing, and a request's line is in exactly one of the parts that count.
"""

import asyncio
import collections
import contextlib
import itertools
from collections.abc import AsyncIterator, Iterator
from typing import Any, NamedTuple, Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fabric.bus.schema.files import BatchRecord, Progress, Segment
from fabric.errors import FabricError
from fabric.gateway.batches.lease import Lease
from fabric.gateway.batches.lines import Span, read_lines, read_requests
from fabric.gateway.files.store import FileLost, FileStore
from fabric.protocol import usage
from fabric.protocol.batch import RequestLine, output_line, parse_line
from fabric.protocol.json import loads_object

_READ_AHEAD = 4


class Answer(NamedTuple):
    """An engine's whole reply, and the tokens that the fabric counted for it."""

    job_id: str
    content: bytes
    content_type: str
    input_tokens: int
    output_tokens: int


class SavedPart(Struct, array_like=True):
    output: bytes = b""
    errors: bytes = b""
    cursor: Span = msgspec.field(default_factory=Span)
    """The last line that had been read."""
    pending: list[Span] = []
    """The requests up to that line which are in neither this part nor an earlier one."""


class PartWriter:
    """Knows which requests have been read and have not ended, and gathers the results of the others."""

    def __init__(self, store: FileStore, lease: Lease, last: SavedPart) -> None:
        self._cursor = last.cursor
        self._pending = dict.fromkeys(last.pending)
        self.unsaved_lines = self.unsaved_bytes = 0
        self._store, self._lease = store, lease
        self._earlier, self._written = lease.batch.progress.segments, 0
        self._sums = collections.Counter[str](msgspec.structs.asdict(lease.batch.progress))
        del self._sums["segments"]
        self._output: list[bytes] = []
        self._errors: list[bytes] = []
        self._jobs: list[str] = []

    @classmethod
    async def resume(cls, store: FileStore, lease: Lease) -> Self:
        batch, last = lease.batch, SavedPart()
        if segments := batch.progress.segments:
            last = await _read(store, _path(batch, segments[-1].lease, segments[-1].parts - 1))
        return cls(store, lease, last)

    async def remaining(self) -> AsyncIterator[tuple[Span, RequestLine]]:
        """The requests that have not ended: the pending ones, and all after the cursor."""
        blob, cursor = self._lease.batch.input, self._cursor
        async for request in read_requests(self._store, blob, self._pending):
            yield request
        async for span, text in read_lines(self._store, blob, cursor):
            if line := parse_line(text):
                yield span, line

    def begin(self, span: Span) -> None:
        self._pending[span] = None
        self._cursor = max(self._cursor, span)

    def end(self, span: Span, custom_id: str | int, result: Answer | FabricError) -> None:
        id = f"{self._lease.batch.id.replace('_', '_req_')}_{span.number}"
        line, counts = _format(id, custom_id, result)
        if isinstance(result, Answer):
            self._output.append(line)
            self._sums.update(
                completed=1,
                input_tokens=result.input_tokens,
                output_tokens=result.output_tokens,
                cached_tokens=min(max(usage.cached_tokens(counts), 0), result.input_tokens),
                reasoning_tokens=min(max(usage.reasoning_tokens(counts), 0), result.output_tokens),
            )
        else:
            self._errors.append(line)
            self._sums["failed"] += 1
        if result.job_id:
            self._jobs.append(result.job_id)
        del self._pending[span]
        self._sums["size"] += len(line)
        self.unsaved_lines += 1
        self.unsaved_bytes += len(line)

    async def save(self) -> list[str]:
        """Commits the results so far, and returns their jobs. If it raises, the run must end."""
        if not (count := self.unsaved_lines):
            return []
        part = SavedPart(b"".join(self._output), b"".join(self._errors), self._cursor, list(self._pending))
        progress = Progress((*self._earlier, Segment(self._lease.token, self._written + 1)), **self._sums)
        jobs, self._jobs, self._output, self._errors = self._jobs, [], [], []
        await self._lease.confirm()
        path = _path(self._lease.batch, self._lease.token, self._written)
        await self._store.put(path, msgspec.msgpack.encode(part))
        await self._lease.update(lambda batch, _: replace(batch, progress=progress, charge=progress.size))
        self._written += 1
        self.unsaved_lines -= count
        self.unsaved_bytes -= len(part.output) + len(part.errors)
        return jobs


class _UsageField(Struct):
    usage: Any = None


def _format(id: str, custom_id: str | int, result: Answer | FabricError) -> tuple[bytes, object]:
    """A request's line, and the `usage` in its reply.

    A plain JSON reply is copied in as it is. To parse and print megabytes of floats would block the loop.
    """
    if isinstance(result, Answer) and result.content.isascii():
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            counts = msgspec.json.decode(result.content, type=_UsageField).usage
            before, _, after = output_line(id, custom_id, result._replace(content=b"")).rpartition(
                b'"body":null'
            )
            return b'%b"body":%b%b' % (before, result.content.translate(None, b"\r\n"), after), counts
    counts = loads_object(result.content).get("usage") if isinstance(result, Answer) else None
    return output_line(id, custom_id, result), counts


async def read_parts(store: FileStore, batch: BatchRecord) -> AsyncIterator[SavedPart]:
    """Those that count, in order."""
    paths = _paths(batch)
    while group := list(itertools.islice(paths, _READ_AHEAD)):
        for part in await asyncio.gather(*(_read(store, path) for path in group)):
            yield part


def _paths(batch: BatchRecord) -> Iterator[str]:
    return (_path(batch, each.lease, n) for each in batch.progress.segments for n in range(each.parts))


def _path(batch: BatchRecord, lease: str, number: int) -> str:
    return f"{batch.folder}/{lease}-{number:06}"


async def _read(store: FileStore, path: str) -> SavedPart:
    try:
        return msgspec.msgpack.decode(await store.get(path), type=SavedPart)
    except msgspec.DecodeError:
        raise FileLost("A part of this file is damaged in the file store (--files)") from None
