"""What a worker registers with its shard: found from its engine, and kept up as models come and go."""

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import Callable
from typing import NoReturn

from fabric.errors import EngineError, InvalidRequest
from fabric.fleet import Profile, find_model
from fabric.protocol import routes
from fabric.worker.engine.discovery import Description
from fabric.worker.engine.engine import Engine
from fabric.worker.engine.providers import SERVICE
from fabric.worker.settings import WorkerSettings

log = logging.getLogger(__name__)

_DESCRIBE_EVERY = 2.0
_FIRST_PROBE_WAIT = 5.0  # a busy engine may queue a probe for long, and the worker can serve without it


class Registration:
    slots: asyncio.Semaphore
    """Every call to the engine that generates holds one."""

    def __init__(
        self, name: str, engine: Engine, settings: WorkerSettings, on_change: Callable[[], None]
    ) -> None:
        self.engine, self.role = engine, settings.role
        self.engine_id = hashlib.blake2b(
            f"{engine.name} {engine.address}".encode(), digest_size=8
        ).hexdigest()
        """Unlike the worker's id, it outlasts a restart of the worker."""
        self._name, self._settings, self._on_change = name, settings, on_change
        self._models: dict[str, str] = {}  # from the names that callers use to the engine's
        self._warned: set[str] = set()

    async def discover(self) -> None:
        """Waits for the engine to say what it is."""
        while True:
            try:
                description = await self.engine.describe()
                self._pairing = await self.engine.pairing(self.role, self._settings.peers)
                break
            except EngineError as error:
                self._warn_once("absent", f"waiting for the engine at {self.engine.address}: {error}")
                await asyncio.sleep(0.25)
        if description.provider is SERVICE and not self._settings.model:
            raise InvalidRequest(
                f"{self.engine.address} lists no models at /v1/models. "
                "Check the URL, or name its pool with --model."
            )
        self.capacity = self._settings.capacity or description.slots or description.provider.assumed_slots
        if not (self._settings.capacity or description.slots):
            log.warning(
                "the engine does not tell its slots, so %d are assumed; set --capacity", self.capacity
            )
        self.slots = asyncio.Semaphore(self.capacity)
        self._learn(description)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_PROBE_WAIT):
                await self._probe_loaded_models()

    async def follow_models(self) -> NoReturn:
        while True:
            await asyncio.sleep(_DESCRIBE_EVERY)
            with contextlib.suppress(EngineError):  # the health checks report it
                self._learn(await self.engine.describe())

    async def keep_probed(self) -> NoReturn:
        while True:
            await self._probe_loaded_models()
            await asyncio.sleep(_DESCRIBE_EVERY / 4)

    async def probe(self, engine_model: str) -> None:
        """Finds out what a model can resume, if that is not known. The caller holds a slot."""
        if self.engine.needs_probe(engine_model):
            before = self.profile()
            await self.engine.probe(engine_model)
            if self.profile() != before:
                self._on_change()

    @property
    def is_service(self) -> bool:
        return self._description.provider is SERVICE

    def engine_name(self, model: str) -> str:
        found = find_model(model, self._models)
        return self._models[found] if found else self._settings.aliases.get(model, model)

    def profile(self) -> Profile:
        description, settings, engine, models = self._description, self._settings, self.engine, self._models
        if self.role != "mixed":
            standard: tuple[str, ...] = routes.WITH_CHOICES
        else:
            standard = () if description.provider is SERVICE and settings.route else routes.STANDARD
        lengths = {name: description.model(model).context_length for name, model in models.items()}
        return Profile(
            name=self._name,
            provider=description.provider.name,
            models=tuple(models),
            routes=tuple(dict.fromkeys((*standard, *settings.route))),
            capacity=self.capacity,
            capabilities=settings.capability,
            continuation={name: engine.continuation(model) for name, model in models.items()},
            resumes={name: engine.resumes(model) for name, model in models.items()},
            weights={name: engine.identity(model).weights for name, model in models.items()},
            context_lengths={name: length for name, length in lengths.items() if length},
            engine=self.engine_id,
            loaded=self._loaded() if description.provider.swaps_models else None,
            role=self.role,
            pairs_with=self._pairing.pairs_with,
            prefill_first=self._pairing.prefill_first,
            peer=self._pairing.peer,
        )

    async def _probe_loaded_models(self) -> None:
        """A probe would load a model, so only those that are in memory anyway get one unasked."""
        for model in [self._models[name] for name in self._loaded()]:
            if not self.slots.locked():
                async with self.slots:
                    await self.probe(model)

    def _loaded(self) -> tuple[str, ...]:
        return tuple(name for name, model in self._models.items() if self._description.model(model).loaded)

    def _learn(self, description: Description) -> None:
        self._description, listed = description, description.models
        self._models = self._settings.aliases or {name: name for name in listed}
        # A declared route need not belong to any listed model.
        if description.provider.checks_model_name and not self._settings.route:
            for name, model in list(self._models.items()):
                if not find_model(model, listed):
                    self._warn_once(
                        model, f"the engine has no model {model} yet; it has {', '.join(listed) or 'none'}"
                    )
                    del self._models[name]

    def _warn_once(self, about: str, warning: str) -> None:
        if about not in self._warned:
            self._warned.add(about)
            log.warning("%s", warning)
