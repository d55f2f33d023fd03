"""A job's output as it comes, for async readers. The blocking streams are views of these."""

import asyncio
import contextlib
import weakref
from abc import abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import Self, TypeVar

from fabric.core.feed import Feed, Piece
from fabric.errors import FabricError, JobCancelled, StreamInterrupted
from fabric.sdk.closing import AsyncClosingIterator
from fabric.sdk.results import Chunk, Result
from fabric.sdk.transcript import Transcript

T = TypeVar("T")
Opener = Callable[[], Awaitable[Feed]]


def soon(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """Runs the callback on the loop, if that still runs. Safe from any thread, and in a finalizer."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback)


class AsyncBaseStream(AsyncClosingIterator[T]):
    """Owns a job's feed, from the stream's first use until the job ends or the stream is closed."""

    def __init__(self, opener: Opener) -> None:
        self._opener = opener
        self._feed: Feed | None = None
        self._ready: deque[T] = deque()
        self._error: FabricError | None = None
        self._complete = self._closed = False

    @property
    def job_id(self) -> str | None:
        """None until the stream is entered or read, since that is what sends the job."""
        return self._feed.job_id if self._feed else None

    @property
    def content_type(self) -> str | None:
        """The reply's type. None until its first output."""
        return self._feed.head.content_type if self._feed and self._feed.head else None

    def close(self) -> None:
        """Stops reading. An attached job that has not ended is cancelled."""
        self._closed = True
        self._ready.clear()
        if self._feed:
            self._feed.close()

    async def aclose(self) -> None:
        """The same as `close`, for `contextlib.aclosing`."""
        self.close()

    async def __aenter__(self) -> Self:
        await self._open()
        return await super().__aenter__()

    async def __anext__(self) -> T:
        if self._ready or await self._fill():
            return self._ready.popleft()
        raise StopAsyncIteration

    async def _batches(self) -> AsyncGenerator[deque[T], None]:
        """The items that arrived together, as one batch: each hand-over to a blocking reader is costly."""
        with contextlib.closing(self):
            while self._ready or await self._fill():
                batch, self._ready = self._ready, deque()
                yield batch

    async def _open(self) -> Feed:
        if self._feed is None:
            self._feed = await self._opener()
            weakref.finalize(self, soon, asyncio.get_running_loop(), self._feed.close).atexit = False
            if self._closed:
                self._feed.close()
        return self._feed

    async def _fill(self) -> bool:
        """Waits for the next items. False at the end, or once the stream is closed."""
        while not (self._ready or self._closed):
            try:
                feed = self._feed or await self._open()
                piece = await feed.read()
            except FabricError as error:
                if not self._closed:
                    self._error = self._annotate(error)
                self.close()
                break
            if piece is None:
                self._complete = not self._closed
                self.close()
            elif not self._closed:
                self._ready += self._items(feed, piece)
        if self._error:
            raise self._error
        return not self._closed

    @abstractmethod
    def _items(self, feed: Feed, piece: Piece) -> Iterable[T]:
        """Parses a piece of output into what the reader iterates over."""

    def _annotate(self, error: FabricError) -> FabricError:
        """Lets a subclass add what it knows to the job's error."""
        return error


class AsyncByteStream(AsyncBaseStream[bytes]):
    """A reply's bytes as they come, unchanged. Events are never cut; other replies may be, anywhere."""

    def _items(self, feed: Feed, piece: Piece) -> Iterable[bytes]:
        return (piece.data,)


class AsyncStream(AsyncBaseStream[Chunk]):
    """An answer's chunks, each once and in order.

    Leaving closes the stream: at the end of its `async with` block, or with no block when the loop
    over it ends or nothing refers to it. One task reads it at a time.
    """

    def __init__(
        self, opener: Opener, *, reread: Callable[[], Awaitable[Result]] | None = None, partial: bool = False
    ) -> None:
        """`reread` fetches the whole result afresh, for a stream that is `partial` or was closed early."""
        super().__init__(opener)
        self._transcript = Transcript()
        self._reread = reread
        self._partial = partial

    async def result(self) -> Result:
        """The whole answer. Waits for it, and skips the chunks that have not been read."""
        if self._reread and (self._partial or (self._closed and not self._complete)):
            self.close()
            return await self._reread()
        async for _ in self._batches():
            pass
        if not (self._complete and self._feed):
            raise JobCancelled(
                "The stream was left before its end, which cancels its job", job_id=self.job_id
            )
        return self._transcript.result(self._feed)

    def _items(self, feed: Feed, piece: Piece) -> Iterable[Chunk]:
        return self._transcript.add(feed, piece)

    def _annotate(self, error: FabricError) -> FabricError:
        if isinstance(error, StreamInterrupted):
            error.text = self._transcript.answer.text
        return error
