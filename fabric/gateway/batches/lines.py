"""Reads a batch's input line by line, and never keeps the event loop for long."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple

from fabric.bus.schema.files import Blob
from fabric.errors import InvalidRequest
from fabric.gateway.files.store import CHUNK, FileStore
from fabric.protocol.batch import RequestLine, parse_line

_TIME_SLICE = 0.001


class Span(NamedTuple):
    """Where a line is in its file. Numbers count from 1, and blank lines count."""

    number: int = 0
    start: int = 0
    end: int = 0


class LineTooLong(InvalidRequest):
    def __init__(self, number: int, limit: int) -> None:
        super().__init__(f"the line is over the limit of {limit:,} bytes (--max-body)")
        self.number = number


async def read_lines(
    store: FileStore, blob: Blob, after: Span, limit: int | None = None
) -> AsyncIterator[tuple[Span, bytes]]:
    """The lines that follow `after`. Other tasks get a turn whenever its caller has had a time slice.

    A thread would do worse: parsing holds the GIL, which the loop would wait for after each system call.
    """
    number, _, start = after
    opening = bytearray()  # of a line that goes on in the next chunk
    pause_at = time.monotonic() + _TIME_SLICE
    async for chunk in store.read(blob, start):
        at = 0
        while at < len(chunk):
            end = chunk.find(b"\n", at) + 1 or len(chunk)
            text, at = chunk[at:end], end
            size = len(opening) + len(text)
            if limit and size > limit:
                raise LineTooLong(number + 1, limit)
            if not text.endswith(b"\n") and start + size < blob.size:
                opening += text
                continue
            if opening:
                text, opening = bytes(opening) + text, bytearray()
            number += 1
            yield Span(number, start, start + size), text
            start += size
            if time.monotonic() > pause_at:
                await asyncio.sleep(0)
                pause_at = time.monotonic() + _TIME_SLICE


async def read_requests(
    store: FileStore, blob: Blob, spans: Iterable[Span]
) -> AsyncIterator[tuple[Span, RequestLine]]:
    """Some requests of a file that has been validated. Those that begin in one chunk are read together."""
    for _, group in itertools.groupby(sorted(spans), lambda span: span.start // CHUNK):
        near = list(group)
        start = near[0].start
        data = b"".join([chunk async for chunk in store.read(blob, start, near[-1].end)])
        for span in near:
            request = parse_line(data[span.start - start : span.end - start])
            assert request
            yield span, request
