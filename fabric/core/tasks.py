"""Supervises the background tasks of an object that has no `async with` block to hold a task group."""

import asyncio
import functools
import logging
from collections.abc import Callable, Coroutine, Hashable
from typing import Any

from fabric.logs import RateLimitedLog


class BackgroundTasks:
    """At most one task for each role. A crash is logged, and `on_crash` then fails whoever relied on it."""

    def __init__(self, on_crash: Callable[[Exception], None] = lambda _: None) -> None:
        self._on_crash = on_crash
        self._tasks: dict[Hashable, asyncio.Task[None]] = {}
        self._log = RateLimitedLog(logging.getLogger(__name__))

    def __contains__(self, role: Hashable) -> bool:
        return role in self._tasks

    def ensure(self, role: Hashable, work: Callable[..., Coroutine[Any, Any, None]], *args: object) -> None:
        """Starts `work(*args)`, unless this role is running already."""
        if role not in self._tasks:
            self._tasks[role] = asyncio.create_task(self._supervise(role, functools.partial(work, *args)))

    async def join(self, role: Hashable) -> None:
        if task := self._tasks.get(role):
            await asyncio.wait([task])

    async def aclose(self) -> None:
        if tasks := list(self._tasks.values()):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        self._tasks.clear()  # of those that were cancelled before they began

    async def _supervise(self, role: Hashable, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        try:
            try:
                await work()
            finally:  # a done callback would come a turn later, and `ensure` would do nothing meanwhile
                del self._tasks[role]
        except Exception as error:
            self._log.exception("The background task %r crashed.", role, key=type(error).__name__)
            self._on_crash(error)
