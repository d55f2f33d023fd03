"""Lets blocking code use an AsyncClient, on an event loop in a thread of its own.

Ctrl-C can raise KeyboardInterrupt in the calling thread at any point, and must cancel the call. So a call
has its handle before it starts, and the two threads share no lock that an interrupt could leave held:
they talk through `call_soon_threadsafe` one way and a SimpleQueue the other. anyio's BlockingPortal
does not fit, because it gives the handle only after the task has started.
"""

import asyncio
import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, NamedTuple, Self, TypeVar, TypeVarTuple, cast

import anyio

from fabric.errors import InvalidRequest, JobCancelled
from fabric.sdk.asynchronous import AsyncClient
from fabric.sdk.streams import soon

T = TypeVar("T")
Args = TypeVarTuple("Args")

CLOSED = "The client is closed. Make a new one"
INHERITED = "This belongs to the parent process. After a fork, follow the job by its id"
CLOSE_SECONDS = 3
READ_AHEAD = 8
SIGNAL_CHECK_SECONDS = 0.1

# A forked child keeps its parent's portals here for good. Were they collected, their sockets would be
# taken out of a selector that the parent still uses.
_running: set["Portal"] = set()


class _Finished(NamedTuple):
    """A task's last message to the thread that waits for it."""

    value: Any = None
    error: BaseException | None = None

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


class _PortalTask:
    """Work for the portal's loop, where its methods run. The calling thread reads `messages`."""

    def __init__(self, work: Callable[[], Awaitable[Any]], messages: SimpleQueue[Any]) -> None:
        self.messages = messages
        self._work = work
        self._scope: anyio.CancelScope | None = None
        self._cancelled = False

    async def run(self) -> None:
        finished = None
        try:
            # Unlike Task.cancel, a scope cancels again if a library swallows the first CancelledError.
            with anyio.CancelScope() as self._scope:
                if not self._cancelled:
                    finished = _Finished(await self._work())
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            finished = _Finished(error=error)
        finally:
            self.messages.put(
                finished or _Finished(error=JobCancelled("The client was closed during this call"))
            )

    def cancel(self) -> None:
        self._cancelled = True
        if self._scope:
            self._scope.cancel()


class Portal:
    """One thread, its loop, and the client that lives there."""

    _loop: asyncio.AbstractEventLoop

    def __init__(self, client: AsyncClient) -> None:
        self.client = client
        self._pid = os.getpid()
        self._stopping = asyncio.Event()
        self._tasks: set[_PortalTask] = set()
        started: SimpleQueue[None] = SimpleQueue()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(started)), name="fabric", daemon=True
        )
        self._thread.start()
        started.get()

    @property
    def inherited(self) -> bool:
        """Whether this is the copy in a forked child, which has no thread behind it."""
        return self._pid != os.getpid()

    def call(self, function: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
        """Runs the function on the loop and waits. Whatever interrupts that, as Ctrl-C does, cancels it."""
        task = _PortalTask(partial(function, *args), SimpleQueue())
        try:
            self._start(task)
            finished = self._receive(task)
        except BaseException:
            self.soon(task.cancel)
            raise
        return cast(T, finished.unwrap())

    def iterate(self, source: AsyncGenerator[T, None]) -> "BlockingIterator[T]":
        """Starts the generator, in one task, and gives its items to blocking code."""
        return BlockingIterator(self, source)

    def soon(self, callback: Callable[[], object]) -> None:
        """Runs the callback on the loop without waiting, so a finalizer may use this."""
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

    def _start(self, task: _PortalTask) -> None:
        if self.inherited:
            raise InvalidRequest(INHERITED)
        if threading.current_thread() is self._thread:
            raise InvalidRequest("A blocking call would stop the fabric's own event loop. Use AsyncClient")
        self.soon(partial(self._spawn, task))

    def _receive(self, task: _PortalTask) -> Any:
        """Waits for the task's next message.

        The wait wakes now and then, because Python runs a signal's handler only between waits. A Ctrl-C
        that came just before the wait began, or was delivered to another thread, does not end the wait.
        """
        while True:
            try:
                return task.messages.get(timeout=SIGNAL_CHECK_SECONDS)
            except Empty:
                if self._loop.is_closed() and task.messages.empty():
                    return _Finished(error=InvalidRequest(CLOSED))

    # The rest runs on the loop.

    def _spawn(self, task: _PortalTask) -> None:
        if self._stopping.is_set():
            task.messages.put(_Finished(error=InvalidRequest(CLOSED)))
        else:
            self._tasks.add(task)
            self._group.create_task(task.run()).add_done_callback(lambda _: self._tasks.discard(task))

    async def _serve(self, started: SimpleQueue[None]) -> None:
        self._loop = asyncio.get_running_loop()
        _running.add(self)
        async with self.client, asyncio.TaskGroup() as self._group:
            started.put(None)
            await self._stopping.wait()
            for task in self._tasks:
                task.cancel()
        _running.discard(self)


@atexit.register
def _close_all() -> None:
    for portal in _running.copy():
        portal.close()


class BlockingIterator(Generic[T]):
    """An async generator's items, for a blocking reader.

    The generator runs a little ahead, so an item costs one put on a queue and no round trip. Closing the
    iterator, dropping it or interrupting it cancels the generator.
    """

    def __init__(self, portal: Portal, source: AsyncGenerator[T, None]) -> None:
        messages: SimpleQueue[Any] = SimpleQueue()
        self._portal = portal
        self._task = _PortalTask(partial(_pump, source, messages), messages)
        self._cancel = weakref.finalize(self, portal.soon, self._task.cancel)
        self._cancel.atexit = False
        try:
            portal._start(self._task)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if self._portal.inherited:
            raise InvalidRequest(INHERITED)
        try:
            while self._cancel.alive:
                message = self._portal._receive(self._task)
                if isinstance(message, list):
                    return cast(T, message[0])
                if isinstance(message, asyncio.Event):
                    self._portal.soon(message.set)
                elif self._cancel.detach():  # the generator ended, and not because the reader left
                    message.unwrap()
        except BaseException:
            self.close()
            raise
        raise StopIteration


async def _pump(source: AsyncGenerator[Any, None], messages: SimpleQueue[Any]) -> None:
    """Sends each item in a list of one. For backpressure it sends an event, which the reader sets."""
    async with contextlib.aclosing(source):
        async for item in source:
            messages.put([item])
            if messages.qsize() >= READ_AHEAD:
                messages.put(caught_up := asyncio.Event())
                await caught_up.wait()
