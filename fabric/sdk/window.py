"""A sliding window of jobs, which keeps a fleet busy with bounded memory. For `map` and batch files."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine
from typing import Any, TypeVar

from fabric.bus.errors import BusRefused
from fabric.core.budgets import BudgetSpent, TokenLimitReached
from fabric.errors import BusUnavailable, InvalidRequest, QueueFull
from fabric.fleet import Fleet

T = TypeVar("T")

JOBS_PER_SLOT = 2  # one running and one queued, so that a slot never waits for the caller
MIN_SIZE = 8  # with no workers there is still a queue for an autoscaler to see
RESIZE_SECONDS = 2
RETRY_SECONDS = 60


class Window:
    """A bounded set of jobs in flight. Whichever ends makes room, so a slow one holds only its place."""

    def __init__(
        self,
        fleet: Callable[[], Awaitable[Fleet]],
        models: Collection[str],
        requires: Collection[str],
        size: int | None,
    ) -> None:
        """With no size, it follows the slots of the workers that can run these models."""
        if size is not None and (type(size) is not int or size < 1):
            raise InvalidRequest(f"window must be a whole number, 1 or more, not {size!r:.60}")
        self.size = size or MIN_SIZE
        self._fleet = fleet
        self._models = models
        self._requires = requires
        self._resize_at = math.inf if size else 0.0
        self._tasks: set[asyncio.Task[Any]] = set()
        self._ended = asyncio.Event()
        self._failure: BaseException | None = None

    def start(self, job: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """If the coroutine raises, so does the next wait on the window."""
        task = asyncio.create_task(job)
        task.add_done_callback(self._release)
        self._tasks.add(task)
        return task

    async def room(self) -> None:
        """Waits until one more job may start."""
        await self._resize()
        while len(self._tasks) >= self.size:
            await self._change()
            await self._resize()
        self._check()

    async def drain(self) -> None:
        while self._tasks:
            await self._change()
        self._check()

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _release(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._failure = self._failure or error
        self._ended.set()

    def _check(self) -> None:
        if self._failure:
            raise self._failure

    async def _change(self) -> None:
        """Waits until a job ends, or until workers may have joined."""
        self._check()
        self._ended.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(RESIZE_SECONDS):
                await self._ended.wait()

    async def _resize(self) -> None:
        if time.monotonic() < self._resize_at:
            return
        with contextlib.suppress(BusUnavailable):  # the jobs themselves report an outage that lasts
            fleet = await self._fleet()
            slots = {w.id: w.capacity for m in self._models for w in fleet.workers_for(m, self._requires)}
            self.size = max(JOBS_PER_SLOT * sum(slots.values()), MIN_SIZE)
        self._resize_at = time.monotonic() + RESIZE_SECONDS


async def patiently(send: Callable[[], Awaitable[T]], at_most: float = math.inf) -> T:
    """Retries with backoff while Redis is full or down, so that a short outage fails no jobs.

    A limit for the minute is no outage, and is waited out however often it is met.
    """
    waited, throttled, pause = 0.0, 0.0, 0.05
    while True:
        try:
            return await send()
        except (BudgetSpent, BusRefused):
            raise
        except (BusUnavailable, QueueFull) as error:
            if waited + throttled >= at_most or waited >= RETRY_SECONDS:
                raise
            if isinstance(error, TokenLimitReached):
                delay = min(max(error.retry_after, pause), at_most - waited - throttled)
                throttled += delay
            else:
                delay = pause
                waited += delay
        await asyncio.sleep(delay)
        pause = min(2 * pause, 2)
