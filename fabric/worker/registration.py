"""What a worker offers: found from its engine, and kept up as models come and go."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import NoReturn

from fabric.errors import EngineError, InvalidRequest
from fabric.fleet import Profile, find_model
from fabric.protocol import routes
from fabric.worker.engine.engine import Description, Engine
from fabric.worker.settings import WorkerSettings

log = logging.getLogger(__name__)

_LOOK_EVERY = 2.0


class Registration:
    slots: asyncio.Semaphore
    """Every call to the engine that generates holds one."""

    def __init__(
        self, name: str, engine: Engine, settings: WorkerSettings, on_change: Callable[[], None]
    ) -> None:
        self.engine, self.role = engine, settings.role
        self._name, self._settings, self._on_change = name, settings, on_change
        self._models: dict[str, str] = {}  # to the engine's names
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
        if description.provider == "http" and not self._settings.model:
            raise InvalidRequest(
                f"{self.engine.address} lists no models at /v1/models. "
                "Check the URL, or name its pool with --model."
            )
        self.capacity = self._settings.capacity or description.slots or description.assumed_slots
        if not (self._settings.capacity or description.slots):
            log.warning(
                "the engine does not tell its slots, so %d are assumed; set --capacity", self.capacity
            )
        self.slots = asyncio.Semaphore(self.capacity)
        self._learn(description)

    async def run(self) -> NoReturn:
        while True:
            # A probe would load a model, so only those that are loaded anyway get one unasked.
            loaded = self._loaded() if self._description.provider in ("llama.cpp", "ollama") else ()
            for model in loaded:
                if not self.slots.locked():
                    async with self.slots:
                        await self.probe(self._models[model])
            await asyncio.sleep(_LOOK_EVERY)
            with contextlib.suppress(EngineError):  # the health checks say so
                self._learn(await self.engine.describe())

    async def probe(self, engine_model: str) -> None:
        """Finds out whether a model continues, if that is not known. The caller holds a slot."""
        if "unknown" in self.engine.continuation(engine_model).values():
            await self.engine.probe(engine_model)
            self._on_change()

    def engine_name(self, model: str) -> str:
        found = find_model(model, self._models)
        return self._models[found] if found else self._settings.aliases.get(model, model)

    def profile(self) -> Profile:
        description, settings = self._description, self._settings
        if self.role != "mixed":
            standard: tuple[str, ...] = (routes.CHAT, routes.COMPLETIONS)
        else:
            standard = () if description.provider == "http" and settings.route else routes.STANDARD
        return Profile(
            name=self._name,
            provider=description.provider,
            models=tuple(self._models),
            routes=tuple(dict.fromkeys((*standard, *settings.route))),
            capacity=self.capacity,
            capabilities=settings.capability,
            continuation={name: self.engine.continuation(there) for name, there in self._models.items()},
            loaded=None if description.loaded is None else self._loaded(),
            role=self.role,
            pairs_with=self._pairing.pairs_with,
            prefill_first=self._pairing.prefill_first,
            peer=self._pairing.peer,
        )

    def _loaded(self) -> tuple[str, ...]:
        loaded = self._description.loaded
        return tuple(
            name for name, there in self._models.items() if loaded is None or find_model(there, loaded)
        )

    def _learn(self, description: Description) -> None:
        self._description, listed = description, description.models
        self._models = self._settings.aliases or {name: name for name in listed}
        # llama.cpp answers to any name, and a declared route need not be any listed model's.
        if description.provider not in ("http", "llama.cpp") and not self._settings.route:
            for name, there in list(self._models.items()):
                if not find_model(there, listed):
                    self._warn_once(
                        there, f"the engine has no model {there} yet; it has {', '.join(listed) or 'none'}"
                    )
                    del self._models[name]

    def _warn_once(self, about: str, warning: str) -> None:
        if about not in self._warned:
            self._warned.add(about)
            log.warning("%s", warning)
