"""A run's parts as they appear, for async and blocking readers. They behave as the SDK's streams do."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any

from fabric.errors import JobCancelled
from fabric.pipeline.results import Outputs, Part
from fabric.sdk.blocking import Client
from fabric.sdk.closing import AsyncClosingIterator, ClosingIterator

READ_AHEAD = 32


class PartBuffer:
    """Backpressure: `put` blocks a step while the reader is behind. A model's tokens then wait in Redis."""

    def __init__(self) -> None:
        self._parts: asyncio.Queue[Part | None] = asyncio.Queue()
        self._room = asyncio.Semaphore(READ_AHEAD)

    @property
    def full(self) -> bool:
        return self._room.locked()

    async def put(self, part: Part) -> None:
        await self._room.acquire()
        self._parts.put_nowait(part)

    def end(self) -> None:
        self._parts.put_nowait(None)

    async def get(self) -> Part | None:
        part = await self._parts.get()
        self._room.release()
        return part


class _RunTask:
    """Runs the steps in a task of their own, for as long as someone iterates over `parts`."""

    def __init__(self, execute: Callable[[PartBuffer], Coroutine[Any, Any, Outputs]]) -> None:
        self._execute = execute
        self._task: asyncio.Task[Outputs] | None = None

    async def parts(self) -> AsyncGenerator[Part, None]:
        buffer = PartBuffer()
        task = self._task = asyncio.create_task(self._execute(buffer))
        task.add_done_callback(lambda _: buffer.end())
        # Retrieves the exception, or asyncio would log it when the reader has already left.
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        try:
            while part := await buffer.get():
                yield part
            task.result()
        finally:
            if task.cancel():
                await asyncio.wait([task])

    def result(self) -> Outputs:
        if not (self._task and self._task.done()) or self._task.cancelled():
            raise JobCancelled("The stream was left before its end, which cancels its run.")
        return self._task.result()


class AsyncParts(AsyncClosingIterator[Part]):
    """Leaving cancels the run: at the end of an `async with` block, or with no block, of the loop."""

    def __init__(self, execute: Callable[[PartBuffer], Coroutine[Any, Any, Outputs]]) -> None:
        self._run = _RunTask(execute)
        self._parts = self._run.parts()

    async def result(self) -> Outputs:
        """What `arun` would give. Waits for it, and skips the parts that have not been read."""
        async for _ in self._parts:
            pass
        return self._run.result()

    async def aclose(self) -> None:
        await self._parts.aclose()

    async def __anext__(self) -> Part:
        return await anext(self._parts)


class Parts(ClosingIterator[Part]):
    """Leaving cancels the run: at the end of a `with` block, or with no block, of the loop."""

    def __init__(self, execute: Callable[[PartBuffer], Coroutine[Any, Any, Outputs]], client: Client) -> None:
        self._client = client  # keeps it alive: a client closes when it is garbage collected
        self._run = _RunTask(execute)
        self._parts = client.portal.iterate(self._run.parts())

    def result(self) -> Outputs:
        """What `run` would give. Waits for it, and skips the parts that have not been read."""
        for _ in self._parts:
            pass
        return self._run.result()

    def close(self) -> None:
        self._parts.close()

    def __next__(self) -> Part:
        return next(self._parts)
