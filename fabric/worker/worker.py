"""A worker's life: wait for Redis and the engine, serve, drain, leave."""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections.abc import Collection, Coroutine
from typing import Any, NoReturn

from fabric.bus import Bus, admin, consumer
from fabric.bus.errors import BusRefused
from fabric.errors import BusUnavailable, FabricError
from fabric.fleet import WorkerState
from fabric.metrics import JobMetrics
from fabric.processes import supervise
from fabric.worker.engine.engine import Engine
from fabric.worker.health import Health
from fabric.worker.heartbeat import Heartbeater
from fabric.worker.registration import Registration
from fabric.worker.runner import Runner
from fabric.worker.settings import WorkerSettings
from fabric.worker.stats import AttemptStats

log = logging.getLogger(__name__)


class Worker:
    def __init__(
        self, settings: WorkerSettings, redis: str | None = None, metrics: JobMetrics | None = None
    ) -> None:
        self.id = secrets.token_hex(8)
        """Unique to this process. Several workers may have the same name."""
        self.joined = asyncio.Event()
        self._settings = settings
        self._engine = Engine(
            settings.engine,
            headers=settings.headers,
            health_path=settings.health_path,
            continuation=settings.continuation,
            weights=settings.weights_by_model,
            first_token_timeout=settings.first_token_timeout,
            token_timeout=settings.token_timeout,
            max_output=settings.max_output,
        )
        self.name = settings.name or self._engine.name
        self._bus = Bus(redis, f"fabric-worker-{self.id}")
        self._shard = self._bus.shard(settings.shard)
        self._heartbeat = Heartbeater(
            self._bus, self.id, settings, self._status, lambda: self.registration.profile(), self._assigned
        )
        self.registration = Registration(self.name, self._engine, settings, self._heartbeat.hurry)
        self._health = Health(self._engine, settings, self._heartbeat.hurry, self._served_elsewhere)
        self._stats = AttemptStats(self.name, metrics, self._heartbeat.hurry)
        self.runner = Runner(
            self._shard, self.id, self.registration, self._health, self._stats, settings.max_token_delay
        )
        self._stopping = asyncio.Event()
        self._drain_deadline = math.inf

    @property
    def state(self) -> WorkerState:
        return "draining" if self._stopping.is_set() else "ready" if self._health.healthy else "unhealthy"

    def stop(self) -> None:
        """Drains within the grace period. A second call ends that period."""
        self._drain_deadline = 0 if self._stopping.is_set() else time.monotonic() + self._settings.grace
        self._stopping.set()

    async def run(self) -> None:
        """Returns once `stop` has drained it."""
        try:
            async with asyncio.TaskGroup() as tasks:
                supervisor = tasks.create_task(self._supervise())
                serving = tasks.create_task(self._serve())
                await self._stopping.wait()
                if self.joined.is_set():
                    await self._drain()
                serving.cancel()
                await asyncio.wait([serving])
                supervisor.cancel()
        except* FabricError as errors:
            error: BaseException = errors
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            raise error from None
        finally:
            self._engine.close()
            await self._bus.aclose()

    async def _serve(self) -> None:
        await self._reach_redis()
        await self.registration.discover()
        await self._health.begin()
        subscribed = asyncio.Event()

        def on_subscribed() -> None:
            subscribed.set()
            self._heartbeat.hurry()  # to learn of the commands that it missed
            self.runner.recheck()

        async def beat() -> NoReturn:
            await subscribed.wait()
            await self._heartbeat.run()

        async def announce() -> NoReturn:
            await self.joined.wait()  # a client that found the shard empty would take it off the list again
            await self._heartbeat.announce()

        roles: list[Coroutine[Any, Any, NoReturn]] = [
            self._shard.subscribe(f"worker:{self.id}", self.runner.receive, on_subscribed).run(),
            beat(),
            self.runner.outbox.run(),
            self._health.run(),
            self.registration.follow_models(),
            self.registration.keep_probed(),
            *([announce()] if self._shard.number else []),
        ]
        try:
            async with asyncio.TaskGroup() as tasks:
                for role in roles:
                    tasks.create_task(role)
        finally:
            await self._leave()

    async def _reach_redis(self) -> None:
        said = False
        while True:
            try:
                shard, _ = await admin.snapshot(self._shard)
                break
            except BusRefused:
                raise
            except BusUnavailable as error:
                if not said:
                    log.warning("%s The worker is waiting for it.", error)
                said = True
                await asyncio.sleep(0.25)
        if shard.eviction_policy not in (None, "noeviction"):
            log.warning(
                "Redis's eviction policy is %s, which loses jobs; use noeviction", shard.eviction_policy
            )

    async def _drain(self) -> None:
        """Redis moves the jobs that other workers can resume. This waits for the others to finish."""
        log.info("draining", extra={"fields": {"worker": self.name, "jobs": len(self.runner.active)}})
        self._heartbeat.hurry()
        while self.runner.active and time.monotonic() < self._drain_deadline:
            await asyncio.sleep(0.02)

    async def _leave(self) -> None:
        await self.runner.abandon()
        self.runner.outbox.release()
        with contextlib.suppress(FabricError, TimeoutError):  # without Redis, its heartbeat expires
            async with asyncio.timeout(2):
                await self.runner.outbox.flush()
                await consumer.depart(self._shard, self.id)

    async def _supervise(self) -> None:
        """Runs the engine's command, if there is one, and replaces an engine that does no work."""
        if command := self._settings.exec:
            await supervise(command, stuck=self._health.needs_restart)

    async def _served_elsewhere(self, models: Collection[str]) -> set[str]:
        try:
            _, workers = await admin.snapshot(self._shard)
        except FabricError:  # the heartbeat logs it
            return set()
        peers = [worker for worker in workers if worker.id != self.id]
        return {model for model in models if any(peer.serves(model) for peer in peers)}

    def _status(self) -> consumer.Heartbeat:
        lifetime = math.ceil(self._settings.heartbeat_ttl * 1000)
        return consumer.Heartbeat(
            worker=self.id,
            lifetime=lifetime,
            state=self.state,
            tokens=self.runner.tokens(),
            pace=self._stats.pace,
            problem=self._health.problem,
            max_failures=self._settings.max_failures,
        )

    def _assigned(self, assigned: dict[str, str]) -> None:
        if not self.joined.is_set():
            profile = self.registration.profile()
            facts = {"worker": self.name, "engine": self._engine.address, "provider": profile.provider}
            log.info(
                "joined", extra={"fields": facts | {"models": profile.models, "capacity": profile.capacity}}
            )
            self.joined.set()
        self.runner.reconcile(assigned)
