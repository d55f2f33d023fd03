"""What a client knows of the fleet: which models there are, and which model and shard a job should go to."""

import collections
import contextlib
import hashlib
import logging
import random
import time
from collections.abc import Iterator

from msgspec.structs import replace

from fabric.bus import Bus, catalog, config_store
from fabric.bus.batcher import Batcher
from fabric.bus.schema.records import ModelRecord
from fabric.config import FleetConfig
from fabric.core.snapshot import take_snapshot
from fabric.core.spec import ModelChoice
from fabric.core.tasks import BackgroundTasks
from fabric.errors import BusUnavailable, FabricError, InvalidRequest, UnknownModel
from fabric.fleet import Fleet, find_model
from fabric.jobs import JobOptions
from fabric.logs import RateLimitedLog

_FRESH = 1.0  # a table older than this is still used, and refreshed in the background
_USABLE = 4.0  # past this age, a caller waits for the refresh
_REMEMBERED = 5.0  # a Redis that came back empty knows no models until its workers' next heartbeats


class RoutingTable:
    """A cache of the configuration, of the shards' models, and of their load if there are several."""

    def __init__(self, bus: Bus) -> None:
        self.shards = [0]
        self.routes: dict[str, set[str]] = {}
        """By served model."""
        self.offered: dict[str, set[str]] = {}
        """The same, with the model names."""
        self.config = FleetConfig()
        self._retired_shards: list[int] = []
        self._config_version = b""
        self._bus = bus
        self._last_seen: dict[str, dict[int, float]] = {}  # by model: when each shard last knew it
        self._fleet: Fleet | None = None  # fetched only while there are several shards
        self._load = collections.Counter[int]()  # unfinished jobs, by shard
        self._gone_since: dict[str, float] = {}  # by model
        self._fetched = -_USABLE
        self._fetches = Batcher[None, None](self._fetch)
        self._tasks = BackgroundTasks()
        self._log = RateLimitedLog(logging.getLogger(__name__))

    def all_shards(self) -> list[int]:
        """With the retired ones, which may still hold usage and history."""
        return sorted({*self.shards, *self._retired_shards})

    async def refresh(self) -> None:
        await self._fetches.put(None)

    async def fleet(self) -> Fleet:
        await self.refresh()
        fleet = self._fleet or await take_snapshot(self._bus, self.shards, self.routes)
        return replace(fleet, names={name: tuple(self._behind(name)) for name in self.config.models})

    async def keep_fresh(self) -> None:
        age = time.monotonic() - self._fetched
        if age >= _USABLE:
            await self.refresh()
        elif age > _FRESH:
            self._tasks.ensure("refresh", self._refresh_in_background)

    async def aclose(self) -> None:
        await self._tasks.aclose()
        self._fetches.close()

    async def resolve(self, model: str | None, route: str) -> str:
        """The full name of the model, or the model name, that a caller means."""
        age = time.monotonic() - self._fetched
        if model and age < _USABLE and route in self.offered.get(model, ()):
            if age > _FRESH:
                await self.keep_fresh()
            return model
        if age < _FRESH:
            with contextlib.suppress(UnknownModel, InvalidRequest):  # a fresh table has the last word
                return await self._look_up(model, route)
        await self.refresh()
        return await self._look_up(model, route)

    async def _refresh_in_background(self) -> None:
        try:
            await self.refresh()
        except FabricError as error:  # once the table is too old, a caller refreshes it and gets the error
            self._log.info("%s The list of models was not refreshed.", error)

    async def _look_up(self, model: str | None, route: str) -> str:
        name = find_model(model, self.offered) if model else await self._only_model()
        if name is None:
            missing = f"No worker has served the model {model!r}." if model else "No model is served yet."
            raise UnknownModel(f"{missing} {self._choices()}")
        if not self.offered[name]:
            raise UnknownModel(f"No worker has lately served any model behind the name {name!r}.")
        if route not in self.offered[name]:
            allowed = ", ".join(sorted(self.offered[name]))
            raise InvalidRequest(
                f"No worker of {name} allows the route {route!r:.200}. They allow: {allowed}."
            )
        return name

    async def _only_model(self) -> str | None:
        models = set(self.routes)
        if len(models) > 1:  # some may be known only from earlier today
            fleet = self._fleet or await take_snapshot(self._bus, self.shards, ())
            models = models.intersection(m for worker in fleet.workers for m in worker.models) or models
        if len(models) > 1:
            raise InvalidRequest(f"Name a model, since the fabric serves several. {self._choices()}")
        return next(iter(models), None)

    def _choices(self) -> str:
        if not self.routes:
            return "Start a worker with `fabric worker --engine URL`."
        names = sorted(self.offered)
        return f"The models are: {', '.join(names[:100])}{', …' if names[100:] else '.'}"

    def choose(self, name: str, route: str, options: JobOptions, *, any_target: bool = False) -> ModelChoice:
        """Which of the models behind a name may answer one job. With `any_target`, weights do not matter."""
        session = options.session and f"{options.tenant} {options.session}"
        targets, overflow_after = self.config.choose(name, session)
        models = dict.fromkeys(
            [*map(self._served, targets), *(self._behind(name, with_idle=True) if any_target else ())]
        )
        usable = [model for model in models if route in self.routes.get(model, (route,))] or list(models)
        # Redis chooses among the workers of a job's own shard, so the shard must be that of a served model.
        fleet = self._fleet
        served = (model for model in usable if not fleet or fleet.workers_for(model, options.requires))
        return ModelChoice(name, next(served, usable[0]), usable, overflow_after)

    def _served(self, target: str) -> str:
        return find_model(target, self.routes) or target

    def _behind(self, name: str, *, with_idle: bool = False) -> list[str]:
        return [self._served(target) for target in self.config.behind(name, with_idle=with_idle)]

    def shard_for(self, model: str, route: str, options: JobOptions) -> int:
        """The less loaded of two shards with a worker for the job, or the one that its key hashes to."""
        if self._fleet is None:
            return 0
        slots = collections.Counter[int]()
        for worker in self._fleet.workers:
            if route in worker.routes and worker.serves(model, options.requires):
                slots[worker.shard] += worker.capacity
        # With no live worker anywhere, the job waits in the shard where one was last seen.
        last_seen = self._last_seen.get(model) or {0: 0}
        shards = list(slots) or [max(last_seen, key=last_seen.__getitem__)]
        if key := options.session or options.idempotency_key:
            return max(shards, key=lambda n: hashlib.blake2b(f"{n} {options.tenant} {key}".encode()).digest())
        two = random.sample(shards, min(2, len(shards)))
        chosen = min(two, key=lambda n: self._load[n] / max(1, slots[n]))
        self._load[chosen] += 1
        return chosen

    async def _fetch(self, waiting: list[None]) -> list[None]:
        now = time.monotonic()
        catalogs = {}
        for number in self._each_shard():
            try:
                known = await catalog.read(self._bus.shard(number))
                catalogs[number] = known.models
                if number == 0:
                    await self._follow_first_shard(known)
                elif not known.models:
                    await catalog.unlist_if_retired(self._bus, number)
            except BusUnavailable as error:
                if self.shards == [0]:
                    raise
                self._log.info("%s Shard %d is left out of routing.", error, number, key=number)
        self._learn(catalogs, now)
        self._fleet = await take_snapshot(self._bus, self.shards, self.routes) if self.shards[1:] else None
        for shard in self._fleet.shards if self._fleet else ():
            self._load[shard.number] = sum(pool.queued + pool.running for pool in shard.pools)
        self._fetched = time.monotonic()
        return waiting

    async def _follow_first_shard(self, known: catalog.Catalog) -> None:
        self.shards, self._retired_shards = [0, *known.shards], known.retired_shards
        if known.config_version != self._config_version:
            self._config_version, self.config = await config_store.load(self._bus)

    def _each_shard(self) -> Iterator[int]:
        """Shard 0 lists the others, so they are looked up only after it has been asked."""
        yield 0
        yield from self.shards[1:]

    def _learn(self, catalogs: dict[int, dict[str, ModelRecord]], now: float) -> None:
        routes: dict[str, set[str]] = collections.defaultdict(set)
        self._last_seen = collections.defaultdict(dict)
        for number, models in catalogs.items():
            for name, known in models.items():
                routes[name].update(known.routes)
                self._last_seen[name][number] = known.seen
        self._gone_since = {
            name: self._gone_since.get(name, now) for name in self.routes.keys() - routes.keys()
        }
        remembered = {
            name: self.routes[name] for name, at in self._gone_since.items() if now - at < _REMEMBERED
        }
        self.routes = {**remembered, **routes}
        self.offered = self.routes | {
            name: {route for model in self._behind(name) for route in self.routes.get(model, ())}
            for name in self.config.models
        }
