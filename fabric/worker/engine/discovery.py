"""Asks an engine what it is, what it serves and whether it is healthy."""

import asyncio
import math
from time import monotonic

from msgspec import Struct

from fabric.errors import EngineError
from fabric.fleet import find_model
from fabric.protocol.json import Json, as_objects, as_string, loads_object
from fabric.protocol.params import positive
from fabric.worker.engine import providers
from fabric.worker.engine.pages import NO_SUCH_ROUTE, Pages
from fabric.worker.engine.providers import ModelInfo, Provider

_HEALTH_PATH_TIMEOUT = 25.0  # the page that the operator names may run a forward pass
_IDENTITY_LIFETIME = 30.0


class Description(Struct, frozen=True):
    provider: Provider = providers.GENERIC
    models: dict[str, ModelInfo] = {}
    slots: int | None = None
    """How many calls it runs at once, if it tells."""

    def model(self, name: str) -> ModelInfo:
        if found := find_model(name, self.models):
            return self.models[found]
        if len(self.models) == 1 and not self.provider.checks_model_name:
            return next(iter(self.models.values()))
        return ModelInfo()


class Discovery:
    def __init__(self, pages: Pages, health_path: str | None) -> None:
        self._pages, self._health_path = pages, health_path
        self.description = Description()
        """As last seen."""
        self.restarts = 0
        """How often the engine went away and came back. It may have come back with other settings."""
        self.stale = False
        """Whether it has gone away since it was last described."""
        self._described_at = -math.inf
        self._identified_until = 0.0
        self._lock = asyncio.Lock()

    @property
    def described(self) -> bool:
        return self._described_at > -math.inf

    def note_absence(self) -> None:
        """The engine dropped or refused a connection. What comes back may be another engine."""
        self.stale, self._identified_until = self.described, 0

    async def describe(self, max_age: float = 0) -> Description:
        """Raises EngineError if the engine is down, is loading, or refuses our headers."""
        oldest = monotonic() - max_age
        async with self._lock:  # those who wait here share the next answer
            if self._described_at < oldest or self.stale:
                began = monotonic()
                try:
                    self.description = await self._describe()
                except EngineError:
                    self.note_absence()
                    raise
                self.restarts += self.stale
                self._described_at, self.stale = began, False
            return self.description

    async def check(self) -> bool:
        try:
            if self._health_path:
                return (await self._pages.get(self._health_path, _HEALTH_PATH_TIMEOUT)).status == 200
            if not self.described:
                await self.describe()
            return await self.description.provider.is_healthy(self._pages)
        except EngineError:
            self.note_absence()
            return False

    async def _describe(self) -> Description:
        entries = await self._model_list()
        if entries is None:
            return Description(providers.SERVICE)
        provider, slots = self.description.provider, self.description.slots
        if monotonic() > self._identified_until or provider is providers.SERVICE:
            provider = await providers.identify(self._pages, entries)
            try:
                slots = positive(await provider.slots(self._pages))
            except EngineError:  # SGLang's answer waits for its scheduler, which may be busy
                slots = slots if provider is self.description.provider else None
            self._identified_until = monotonic() + _IDENTITY_LIFETIME
        listed = {name: entry for entry in entries if (name := as_string(entry.get("id")))}
        return Description(provider, await provider.models(self._pages, listed), slots)

    async def _model_list(self) -> list[Json] | None:
        """None for a service that has no such list."""
        address = self._pages.address
        (status, body), url = await self._pages.get("/v1/models"), address.url
        if status in NO_SUCH_ROUTE and address.has_path and not address.api_at_path:
            elsewhere = await self._pages.get("/models")
            if elsewhere.status == 200 and isinstance(loads_object(elsewhere.body).get("data"), list):
                (status, body), address.api_at_path = elsewhere, True
        if status in (401, 403):
            raise self._pages.refused(status)
        listing = loads_object(body) if status == 200 else {}
        if isinstance(listing.get("data"), list) or listing.get("object") == "list":
            return as_objects(listing.get("data"))
        busy = status in (408, 429) or (status >= 500 and status not in NO_SUCH_ROUTE)
        if busy or (self.described and self.description.provider is not providers.SERVICE):
            raise EngineError(f"The engine at {url} is not ready: /v1/models answers {status}", status=status)
        return None
