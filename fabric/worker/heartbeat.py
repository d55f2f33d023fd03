"""Keeps the worker known to Redis, and takes its turn at the sweep."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from typing import NoReturn

from fabric.bus import Bus, consumer, producer
from fabric.bus.versions import UpgradeRequired
from fabric.errors import FabricError
from fabric.fleet import Profile
from fabric.worker.settings import WorkerSettings

log = logging.getLogger(__name__)

_SWEEP_EVERY = 0.25
_ADVERTISE_EVERY = 600.0  # Redis forgets a model that no worker has advertised for `model_memory`


class Heartbeater:
    def __init__(
        self,
        bus: Bus,
        worker: str,
        settings: WorkerSettings,
        status: Callable[[], consumer.Heartbeat],
        profile: Callable[[], Profile],
        on_assigned: Callable[[dict[str, str]], None],
    ) -> None:
        self._bus, self._shard, self._every = bus, bus.shard(settings.shard), settings.heartbeat
        self._worker = worker
        self._status, self._profile, self._on_assigned = status, profile, on_assigned
        self._sent: Profile | None = None
        self._advertised = self._beaten = -math.inf
        self._hurry = asyncio.Event()
        self._reachable = True

    def hurry(self) -> None:
        """Sends the next heartbeat at once."""
        self._hurry.set()

    async def run(self) -> NoReturn:
        while True:
            pause = min(_SWEEP_EVERY, self._every)
            try:
                if self._hurry.is_set() or time.monotonic() + pause / 2 > self._beaten + self._every:
                    await self._beat()
                elif await producer.sweep(self._shard, self._worker):
                    pause = 0.005
                self._note(None)
            except UpgradeRequired:  # waiting would not help, so the worker exits with this message
                raise
            except FabricError as error:
                self._beaten = -math.inf
                self._note(error)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._hurry.wait()

    async def announce(self) -> NoReturn:
        """Keeps this shard listed in shard 0. As a task of its own, it delays no heartbeat."""
        while True:
            with contextlib.suppress(FabricError):
                await self._bus.announce(self._shard.number)
            await asyncio.sleep(2 * self._every)

    async def _beat(self) -> None:
        self._hurry.clear()
        now, profile = time.monotonic(), self._profile()
        unsent = profile != self._sent or now - self._advertised > _ADVERTISE_EVERY
        assigned = await consumer.heartbeat(self._shard, self._status(), profile if unsent else None)
        if assigned is None:
            log.warning("Redis had given this worker up, or lost it; joining again")
            self._sent = None
            self.hurry()
            return
        self._sent, self._beaten = profile, now
        self._advertised = now if unsent else self._advertised
        self._on_assigned(assigned)

    def _note(self, error: FabricError | None) -> None:
        if error and self._reachable:
            log.warning("%s The worker keeps trying.", error)
        elif not error and not self._reachable:
            log.info("Redis is back")
        self._reachable = error is None
