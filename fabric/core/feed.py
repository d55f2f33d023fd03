"""One reader's view of one job: each byte of its output once, in order, and then how it ended."""

import asyncio
import collections
import re
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

from fabric.bus import journal
from fabric.bus.schema import Delivery, Position, ReadResult
from fabric.errors import FabricError, InvalidRequest, JobCancelled, StreamInterrupted
from fabric.jobs import Head, JobResult

BUFFER = 256 * 1024
"""Backpressure: the bytes buffered for a slow reader. The rest stays in Redis until it reads on."""


class Piece(NamedTuple):
    """Some of a job's output, from `offset` on, all written by one attempt."""

    attempt: str
    offset: int
    data: bytes

    def cursor(self, end: int) -> str:
        """Where to resume after `data[:end]`."""
        return f"{self.attempt}.{self.offset + end}"


def parse_cursor(cursor: str) -> tuple[str, int]:
    if not (match := isinstance(cursor, str) and re.fullmatch(r"([0-9a-f]{20})\.([0-9]{1,12})", cursor)):
        raise InvalidRequest(f"{cursor!r:.80} is not a cursor. Pass one from a chunk of this job.")
    return match[1], int(match[2])


class JobDescription(Protocol):
    """What a feed knows of its job from the start."""

    @property
    def model(self) -> str: ...

    @property
    def route(self) -> str: ...

    @property
    def streamed(self) -> bool: ...


class FeedOwner(Protocol):
    """What fills a feed: an inbox on Redis, or the SDK's reader of a gateway."""

    def refresh(self, feed: "Feed") -> None:
        """The feed is behind and has room. Soon gives it the job's output from its `position()` on."""

    def release(self, feed: "Feed") -> None:
        """The feed has ended, and needs no more deliveries."""


class Feed:
    """Takes output from Pub/Sub while each delivery starts exactly where the last one ended.

    After anything else (a gap, a new attempt, a full buffer) the feed is behind, and it catches up by
    reading the job's stream. So a publish is only a hint, and the stream is the truth.
    """

    def __init__(
        self, owner: FeedOwner, job_id: str, spec: JobDescription, after: tuple[str, int] = ("", 0)
    ) -> None:
        self.job_id, self.model, self.route, self.streamed = job_id, spec.model, spec.route, spec.streamed
        self.head: Head | None = None
        self.outcome: JobResult | None = None
        self.begun = after[1] > 0
        """Whether the reader has had output, which can then never be taken back."""
        self.ended = False
        self.confirmed = time.monotonic()
        """When an inbox last asked Redis for the job and found it."""
        self._owner = owner
        self.attempt, self._offset = after
        self._latest = b""  # the end of the output so far, which holds the base of the next delta
        self._pieces: collections.deque[Piece] = collections.deque()
        self._buffered = 0
        self._behind = False
        self._error: FabricError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._tap: Callable[[bytes], bool] | None = None
        self._watcher: Callable[[FabricError | None], None] | None = None

    async def read(self, tap: Callable[[bytes], bool] | None = None) -> Piece | None:
        """The next output, or None at the end of a job that is done. Raises the error of any other.

        While this waits, new output is first offered to `tap`, with no task switch. What `tap`
        accepts is not returned. A job that is not streamed gives its whole body as one piece.
        """
        while not (self.ended or (self._pieces and self.streamed)):
            self._waiter = asyncio.get_running_loop().create_future()
            self._tap = tap if self.streamed else None
            try:
                await self._waiter
            finally:
                self._waiter = self._tap = None
        if self._pieces and (self.streamed or not self._error):
            return self._pop()
        if self._error:
            raise self._error
        return None

    def close(self) -> None:
        """Stops reading. An attached job that has not ended is cancelled."""
        if not self.ended:
            self._pieces.clear()
            self.end(JobCancelled("The stream was closed before its end.", job_id=self.job_id))

    def when_ended(self, watcher: Callable[[FabricError | None], None]) -> None:
        """Gives the one watcher the feed's error, or None, once it has ended."""
        if self.ended:
            watcher(self._error)
        else:
            self._watcher = watcher

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The methods below are called by the owner.

    def deliver(self, delivery: Delivery) -> None:
        # Only the first delivery has the head, so a feed that began at a cursor must read that first.
        joins = not self._offset or (delivery.attempt == self.attempt and self.head is not None)
        if delivery.offset != self._offset or not joins or self.full():
            return self.fall_behind()
        self.head = self.head or delivery.head
        if delivery.data:
            self.take(delivery.attempt, delivery.data)
        if delivery.outcome:
            self.conclude(delivery.outcome)
        return None

    def deliver_record(self, attempt: str, offset: int, base_size: int, deltas: bytes) -> None:
        """Takes a record of the worker's journal."""
        base_start = len(self._latest) - base_size
        joins = offset == self._offset and attempt == self.attempt and base_start >= 0
        if joins and self.head is not None and self._buffered < BUFFER:
            self.take(attempt, journal.expand(self._latest[base_start:], deltas))
        else:
            self.fall_behind()

    def fall_behind(self) -> None:
        self._behind = True
        if not self.full():
            self._owner.refresh(self)

    def position(self) -> Position:
        behind, self._behind = self._behind, False
        return Position(self.job_id, self.attempt, self._offset, 0 if self.full() else BUFFER, behind=behind)

    def catch_up(self, asked: Position, result: ReadResult) -> None:
        if (asked.attempt, asked.offset) != (self.attempt, self._offset):  # deliveries came meanwhile
            if result.verdict != "found" or result.outcome or result.size > self._offset:
                self.fall_behind()
        elif result.verdict == "found":
            self.head = self.head or result.head
            for attempt, data in result.pieces:
                self.take(attempt, data)
            if result.size > self._offset:
                self.fall_behind()
            elif result.outcome:
                self.conclude(result.outcome)
        elif self.begun:
            message = "Redis lost part of this answer, so it cannot go on faithfully. Send the request again."
            self.end(StreamInterrupted(message, job_id=self.job_id))
        else:
            self.rewind()
            self.fall_behind()

    def rewind(self) -> None:
        """Drops output that the reader has not seen and the job no longer has."""
        self.attempt, self._offset, self._buffered, self.head = "", 0, 0, None
        self._pieces.clear()

    def end(self, error: FabricError | None) -> None:
        if not self.ended:
            self.ended, self._error = True, error
            self._owner.release(self)
            self._wake()
            if self._watcher:
                self._watcher(error)

    def conclude(self, outcome: JobResult) -> None:
        self.outcome = outcome
        self.end(outcome.error(self.job_id))

    def full(self) -> bool:
        return self._buffered >= BUFFER and self.streamed

    def take(self, attempt: str, data: bytes) -> None:
        offset = self._offset
        self.attempt, self._offset, self._latest = attempt, offset + len(data), data
        if self._tap and self._tap(data):
            self.begun = True
        else:
            self._pieces.append(Piece(attempt, offset, data))
            self._buffered += len(data)
            self._wake()

    def _pop(self) -> Piece:
        """The first piece, joined with those after it from the same attempt."""
        piece = self._pieces.popleft()
        if self._pieces:
            parts = [piece.data]
            while self._pieces and self._pieces[0].attempt == piece.attempt:
                parts.append(self._pieces.popleft().data)
            piece = piece._replace(data=b"".join(parts))
        self.begun = True
        self._buffered -= len(piece.data)
        if self._behind and not self.ended:
            self.fall_behind()
        return piece

    def _wake(self) -> None:
        self._tap = None  # output that went through the tap now would overtake what is buffered
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
