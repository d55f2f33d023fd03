"""Active health checking: whether the engine as a whole should get jobs.

Failed jobs are judged in Redis, where engines can be compared: see bus/lua/lib/outliers.lua.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Collection
from typing import NoReturn

from fabric.jobs import AttemptResult
from fabric.worker.engine.engine import Engine
from fabric.worker.engine.liveness import SILENT_AFTER, Symptom
from fabric.worker.settings import WorkerSettings

log = logging.getLogger(__name__)


class Health:
    """`served_elsewhere` tells which of some models another ready worker has."""

    def __init__(
        self,
        engine: Engine,
        settings: WorkerSettings,
        on_change: Callable[[], None],
        served_elsewhere: Callable[[Collection[str]], Awaitable[set[str]]],
    ) -> None:
        self.problem: str | None = "it has not been checked yet"
        """Why the engine is out of service, if it is."""
        self._address, self._liveness, self._settings = engine.address, engine.liveness, settings
        self._on_change, self._served_elsewhere = on_change, served_elsewhere
        self._last_good = -math.inf  # when it last worked, or passed a check
        self._left_service = math.inf
        self._excused = False  # whether it is asleep or in a prefill, which a restart would not mend
        self._contrary_checks = 0

    @property
    def healthy(self) -> bool:
        return self.problem is None

    def note(self, result: AttemptResult) -> None:
        if result.kind == "unreachable" and self.healthy:
            self._set("it cannot be reached")

    def needs_restart(self, born: float) -> bool:
        """Whether an engine that was started at `born` has gone too long without any work."""
        if self.healthy or self._excused:
            return False
        if self._last_good < born:
            return time.monotonic() - born > self._settings.start_timeout
        return (
            time.monotonic() - max(self._last_good, self._liveness.last_work) > self._settings.restart_after
        )

    async def begin(self) -> None:
        symptom = await self._check(since=math.inf)
        self.problem = symptom.reason if symptom else None

    async def run(self) -> NoReturn:
        settings = self._settings
        while True:
            began = time.monotonic()
            await asyncio.sleep(settings.health_interval or 1)
            symptom = await self._check(since=began)
            self._contrary_checks = self._contrary_checks + 1 if self.healthy == bool(symptom) else 0
            if self._contrary_checks >= (settings.unhealthy_after if symptom else settings.healthy_after):
                self._set(symptom.reason if symptom else None)
            if symptom and not self.healthy:
                self.problem = symptom.reason
                await self._abandon_silent_jobs(symptom)

    async def _check(self, since: float) -> Symptom | None:
        """Any work counts as a passed check, since a busy engine may be slow to answer the real one."""
        liveness, symptom = self._liveness, None
        if self._settings.health_interval and liveness.last_work < since:
            symptom = await liveness.check()
        if symptom is None or liveness.last_work >= since:
            self._last_good, self._excused = time.monotonic(), False
            return None
        self._excused = symptom.kind == "asleep" or (
            symptom.kind == "unresponsive"
            and self._settings.exec is not None
            and await liveness.may_be_prefilling(sent_before=self._left_service)
        )
        return symptom

    async def _abandon_silent_jobs(self, symptom: Symptom) -> None:
        if models := self._liveness.silent_models():
            movable = await self._served_elsewhere(models) if symptom.kind == "unresponsive" else models
            if time.monotonic() - self._liveness.last_work > SILENT_AFTER:
                self._liveness.abandon_silent(symptom, movable)

    def _set(self, problem: str | None) -> None:
        self.problem, self._contrary_checks = problem, 0
        self._left_service = time.monotonic() if problem else math.inf
        if problem:
            log.warning("the engine at %s is out of service: %s", self._address, problem)
        else:
            log.info("the engine at %s is in service: it passes its health checks", self._address)
        self._on_change()
