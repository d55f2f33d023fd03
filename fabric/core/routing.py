"""What a client knows of the fleet: which models there are, and which shard should get a job."""

import asyncio
import collections
import contextlib
import hashlib
import random
import time

from fabric.bus import Bus, admin
from fabric.bus.batcher import Batcher
from fabric.core.snapshot import survey
from fabric.errors import BusUnavailable, InvalidRequest, UnknownModel
from fabric.fleet import Fleet, find_model
from fabric.jobs import JobOptions

_FRESH = 1.0  # older than this, it is still used, but fetched again behind the caller's back
_USABLE = 5.0
_REMEMBERED = 5.0  # a Redis that came back empty knows no models until its workers' next heartbeats


class Catalog:
    def __init__(self, bus: Bus) -> None:
        self.shards = [0]
        self.routes: dict[str, set[str]] = {}
        """By model."""
        self._bus = bus
        self._homes: dict[str, dict[int, float]] = {}  # by model: when each shard last knew it
        self._fleet: Fleet | None = None  # kept up only while there are several shards
        self._jobs = collections.Counter[int]()
        self._missed: dict[str, float] = {}  # by model: when it was first found to be gone
        self._fetched = -_USABLE
        self._fetches = Batcher[None, None](self._fetch)
        self._background: asyncio.Future[None] | None = None

    async def refresh(self) -> None:
        await self._fetches.put(None)

    async def fleet(self) -> Fleet:
        await self.refresh()
        return self._fleet or await survey(self._bus, self.shards, self.routes)

    def close(self) -> None:
        self._fetches.close()

    async def resolve(self, model: str | None, route: str) -> str:
        """The full name of the model that a caller means."""
        age = time.monotonic() - self._fetched
        if model and age < _USABLE and route in self.routes.get(model, ()):
            if age > _FRESH and (self._background is None or self._background.done()):
                self._background = self._fetches.put(None)
                self._background.add_done_callback(lambda fetch: fetch.cancelled() or fetch.exception())
            return model
        if age < _FRESH:
            with contextlib.suppress(UnknownModel, InvalidRequest):
                return await self._look_up(model, route)
        await self.refresh()
        return await self._look_up(model, route)

    async def _look_up(self, model: str | None, route: str) -> str:
        name = find_model(model, self.routes) if model else await self._only_model()
        if name is None:
            missing = f"No worker has served the model {model!r}." if model else "No model is served yet."
            raise UnknownModel(f"{missing} {self._choices()}")
        if route not in self.routes[name]:
            allowed = ", ".join(sorted(self.routes[name]))
            raise InvalidRequest(
                f"No worker of {name} allows the route {route!r:.200}. They allow: {allowed}."
            )
        return name

    async def _only_model(self) -> str | None:
        models = set(self.routes)
        if len(models) > 1:  # some may be known only from earlier today
            fleet = self._fleet or await survey(self._bus, self.shards, ())
            models = models.intersection(m for worker in fleet.workers for m in worker.models) or models
        if len(models) > 1:
            raise InvalidRequest(f"Name a model, since the fabric serves several. {self._choices()}")
        return next(iter(models), None)

    def _choices(self) -> str:
        if not self.routes:
            return "Start a worker with `fabric worker --engine URL`."
        names = sorted(self.routes)
        return f"The models are: {', '.join(names[:100])}{', …' if names[100:] else '.'}"

    def shard_for(self, model: str, route: str, options: JobOptions) -> int:
        """The less loaded of two shards with a worker for the job, or the one that its key hashes to."""
        if self._fleet is None:
            return 0
        slots = collections.Counter[int]()
        for worker in self._fleet.workers:
            if route in worker.routes and worker.serves(model, options.requires):
                slots[worker.shard] += worker.capacity
        # With no live worker anywhere, it waits where one was last seen.
        homes = self._homes.get(model) or {0: 0}
        shards = list(slots) or [max(homes, key=homes.__getitem__)]
        if key := options.session or options.idempotency_key:
            return max(shards, key=lambda n: hashlib.blake2b(f"{n} {options.tenant} {key}".encode()).digest())
        two = random.sample(shards, min(2, len(shards)))
        chosen = min(two, key=lambda n: self._jobs[n] / max(1, slots[n]))
        self._jobs[chosen] += 1
        return chosen

    async def _fetch(self, waiting: list[None]) -> list[None]:
        now = time.monotonic()
        catalogs = {}
        try:
            catalogs[0], others = await admin.catalog(self._bus.shard(0))
            self.shards = [0, *others]
        except BusUnavailable:
            if self.shards == [0]:
                raise
        for number in self.shards[1:]:
            with contextlib.suppress(BusUnavailable):
                catalogs[number], _ = await admin.catalog(self._bus.shard(number))
        self._learn(catalogs, now)
        self._fleet = await survey(self._bus, self.shards, self.routes) if self.shards[1:] else None
        for shard in self._fleet.shards if self._fleet else ():
            self._jobs[shard.number] = sum(pool.queued + pool.running for pool in shard.pools)
        self._fetched = time.monotonic()
        return waiting

    def _learn(self, catalogs: dict[int, dict[str, admin.Known]], now: float) -> None:
        routes: dict[str, set[str]] = collections.defaultdict(set)
        self._homes = collections.defaultdict(dict)
        for number, models in catalogs.items():
            for name, known in models.items():
                routes[name].update(known.routes)
                self._homes[name][number] = known.seen
        self._missed = {name: self._missed.get(name, now) for name in self.routes.keys() - routes.keys()}
        remembered = {name: self.routes[name] for name, at in self._missed.items() if now - at < _REMEMBERED}
        self.routes = {**remembered, **routes}
