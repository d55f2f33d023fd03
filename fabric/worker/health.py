"""Whether the engine should get jobs."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from typing import NoReturn

from fabric.jobs import AttemptResult
from fabric.worker.engine.engine import Engine
from fabric.worker.settings import WorkerSettings

log = logging.getLogger(__name__)


class Health:
    def __init__(self, engine: Engine, settings: WorkerSettings, on_change: Callable[[], None]) -> None:
        self.healthy = False
        self.last_good = -math.inf
        """When the engine last passed a check while in service."""
        self._engine, self._settings, self._on_change = engine, settings, on_change
        self._successes = 0
        self._failures_in_a_row = 0
        self._contrary_checks = 0

    def note(self, result: AttemptResult) -> None:
        if result.kind == "done":
            self._successes += 1
            self._failures_in_a_row = 0
        elif result.kind == "unreachable":
            self._set(False, "it cannot be reached")
        elif result.kind in ("failed", "crashed"):
            # Only a success ends the run, so an engine that passes checks and fails jobs gets one job a time.
            self._failures_in_a_row += 1
            if self._failures_in_a_row >= self._settings.max_failures:
                self._set(False, f"{self._failures_in_a_row} jobs in a row failed")

    async def begin(self) -> None:
        self.healthy = await self._check()
        self.last_good = time.monotonic() if self.healthy else self.last_good

    async def run(self, tokens: Callable[[], int]) -> NoReturn:
        """Output counts as a good check, since a busy engine may be slow to answer the real one."""
        settings = self._settings
        while True:
            output = tokens(), self._successes
            await asyncio.sleep(settings.health_interval or 1)
            good = output != (tokens(), self._successes) or await self._check()
            good = good or output != (tokens(), self._successes)
            if good and self.healthy:
                self.last_good = time.monotonic()
            self._contrary_checks = 0 if good == self.healthy else self._contrary_checks + 1
            if self._contrary_checks >= (settings.healthy_after if good else settings.unhealthy_after):
                self._set(good, f"{self._contrary_checks} health checks {'passed' if good else 'failed'}")

    async def _check(self) -> bool:
        return not self._settings.health_interval or await self._engine.check()

    def _set(self, healthy: bool, why: str) -> None:
        self._contrary_checks = 0
        if healthy != self.healthy:
            self.healthy = healthy
            level, where = (logging.INFO, "in") if healthy else (logging.WARNING, "out of")
            log.log(level, "the engine at %s is %s service: %s", self._engine.address, where, why)
            self._on_change()
