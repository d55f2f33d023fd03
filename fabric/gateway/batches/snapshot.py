"""One snapshot of the fleet for all of a process's batches, since each makes Redis list every worker."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from fabric.fleet import Fleet


class SharedSnapshot:
    def __init__(self, take: Callable[[], Awaitable[Fleet]], max_age: float = 1.0) -> None:
        self._take, self._max_age = take, max_age
        self._fleet: Fleet | None = None
        self._taken = 0.0
        self._taking = asyncio.Lock()

    async def get(self) -> Fleet:
        async with self._taking:
            if self._fleet is None or time.monotonic() >= self._taken + self._max_age:
                self._fleet, self._taken = await self._take(), time.monotonic()
            return self._fleet
