"""A circuit breaker, so that engines which fail every request do not use up a batch's lines."""

import asyncio
import contextlib
import time

from fabric.errors import EngineError, FabricError
from fabric.gateway.batches.lease import Lease
from fabric.gateway.batches.parts import Answer

FAILURES_IN_A_ROW = 5
MAX_TRIES = 3
"""Of one line. Each is a job, with its own attempts."""

_SHARE_OF_WINDOW = 0.25  # of the `completion_window`. After that long, the lines are taken to be at fault
_GRACE = 1.0  # seconds for which a failed line waits to see whether it is the first of many
_FIRST_PAUSE, _MAX_PAUSE = 0.25, 5.0


class CircuitBreaker:
    """It opens when several lines in a row fail in a way that may pass, and closes at any other reply."""

    def __init__(self, lease: Lease) -> None:
        self._waits = lease.waits
        self._longest = _SHARE_OF_WINDOW * (lease.batch.expires - lease.batch.created)
        self._failures, self._began, self._pause = 0, 0.0, _FIRST_PAUSE
        self._replied = asyncio.Event()

    @property
    def is_open(self) -> bool:
        return self._failures >= FAILURES_IN_A_ROW and time.monotonic() < self._began + self._longest

    async def explains(self, result: Answer | FabricError) -> bool:
        """Counts a line's result, and says whether it is a failure that came of an outage."""
        if isinstance(result, EngineError) and (result.status >= 500 or result.status == 429):
            self._failures += 1
            if self._failures == FAILURES_IN_A_ROW:
                self._began, self._pause = time.monotonic(), _FIRST_PAUSE
            self._report(result.status)
            if self._failures < FAILURES_IN_A_ROW:
                await asyncio.sleep(_GRACE)
            return self.is_open
        if isinstance(result, Answer | EngineError):
            self._failures = 0
            self._waits.pop("outage", None)
            self._replied.set()
        return False

    async def pace(self) -> None:
        """Waits before a line starts, for longer each time while the outage lasts."""
        if self.is_open:
            self._replied.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._pause):
                    await self._replied.wait()
            self._pause = min(2 * self._pause, _MAX_PAUSE)

    def _report(self, status: int) -> None:
        if self.is_open:
            self._waits["outage"] = (
                f"The engines have failed {self._failures:,} requests in a row, the last with status "
                f"{status}. The batch sends one every few seconds until one succeeds"
            )
        else:
            self._waits.pop("outage", None)
