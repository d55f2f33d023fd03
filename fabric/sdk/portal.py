"""Lets blocking code use an AsyncClient, on an event loop in a thread of its own."""

import asyncio
import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import CancelledError, Future
from queue import SimpleQueue
from typing import Any, Generic, Self, TypeVar, TypeVarTuple

from anyio.from_thread import BlockingPortal

from fabric.errors import InvalidRequest, JobCancelled
from fabric.sdk.asynchronous import AsyncClient
from fabric.sdk.streams import soon

T = TypeVar("T")
Args = TypeVarTuple("Args")

CLOSED = "The client is closed. Make a new one"
INHERITED = "This belongs to the parent process. After a fork, follow the job by its id"
CLOSE_SECONDS = 3
READ_AHEAD = 8

# A forked child keeps its parent's portals here for good. Were they collected, their sockets would be
# taken out of a selector that the parent still uses.
_running: set["Portal"] = set()


class Portal:
    """One thread, its loop, and the client that lives there."""

    def __init__(self, client: AsyncClient) -> None:
        self.client = client
        self._pid = os.getpid()
        self._stopping = asyncio.Event()
        started: Future[tuple[BlockingPortal, asyncio.AbstractEventLoop]] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(started)), name="fabric", daemon=True
        )
        self._thread.start()
        self._portal, self._loop = started.result()
        _running.add(self)

    @property
    def inherited(self) -> bool:
        """Whether this is the copy in a forked child, which has no thread behind it."""
        return self._pid != os.getpid()

    def call(self, function: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
        """Runs it on the loop and waits. Whatever interrupts the wait, as Ctrl-C does, cancels it."""
        future = self._start(function, *args)
        try:
            return future.result()
        except CancelledError:
            raise JobCancelled("The client was closed during this call") from None
        finally:
            future.cancel()

    def iterate(self, source: AsyncGenerator[T, None]) -> "Relay[T]":
        """Starts the generator, in one task, and gives its items to blocking code."""
        return Relay(self, source)

    def soon(self, callback: Callable[[], object]) -> None:
        """Runs it on the loop without waiting, so a finalizer may use this."""
        if not self.inherited:
            soon(self._loop, callback)

    def stop(self) -> None:
        """Begins to cancel all calls and close the client."""
        self.soon(self._stopping.set)

    def close(self) -> None:
        """Stops, and gives Redis a moment to hear of the cancelled jobs."""
        self.stop()
        if not self.inherited:
            self._thread.join(CLOSE_SECONDS)

    def _start(self, function: Callable[[*Args], Awaitable[T]], *args: *Args) -> Future[T]:
        if self.inherited:
            raise InvalidRequest(INHERITED)
        if threading.current_thread() is self._thread:
            raise InvalidRequest("A blocking call would stop the fabric's own event loop. Use AsyncClient")
        try:
            return self._portal.start_task_soon(function, *args)
        except RuntimeError:
            raise InvalidRequest(CLOSED) from None

    async def _serve(self, started: Future[tuple[BlockingPortal, asyncio.AbstractEventLoop]]) -> None:
        async with self.client, BlockingPortal() as portal:
            started.set_result((portal, asyncio.get_running_loop()))
            await self._stopping.wait()
            await portal.stop(cancel_remaining=True)
        _running.discard(self)


@atexit.register
def _close_all() -> None:
    for portal in _running.copy():
        portal.close()


class Relay(Generic[T]):
    """An async generator's items, for a blocking reader.

    The generator runs a little ahead, so an item costs one put on a queue and no round trip. Closing the
    relay, or dropping it, cancels the generator.
    """

    def __init__(self, portal: Portal, source: AsyncGenerator[T, None]) -> None:
        self._portal = portal
        self._queue: SimpleQueue[tuple[T] | asyncio.Event | Future[None]] = SimpleQueue()
        pump = portal._start(_pump, source, self._queue)
        pump.add_done_callback(self._queue.put)
        self._cancel = weakref.finalize(self, portal.soon, pump.cancel)
        self._cancel.atexit = False

    def close(self) -> None:
        self._cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if self._portal.inherited:
            raise InvalidRequest(INHERITED)
        while self._cancel.alive:
            try:
                message = self._queue.get()
            except BaseException:
                self.close()
                raise
            if isinstance(message, tuple):
                return message[0]
            if isinstance(message, asyncio.Event):
                self._portal.soon(message.set)
            elif self._cancel.detach():  # the generator ended, and not because the reader left
                if message.cancelled():
                    raise JobCancelled("The client was closed during this stream")
                message.result()
        raise StopIteration


async def _pump(source: AsyncGenerator[Any, None], queue: SimpleQueue[Any]) -> None:
    async with contextlib.aclosing(source):
        async for item in source:
            queue.put((item,))
            if queue.qsize() >= READ_AHEAD:
                queue.put(caught_up := asyncio.Event())
                await caught_up.wait()
