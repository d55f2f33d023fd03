"""Asks an engine what it is, what it serves and whether it is well."""

from time import monotonic
from typing import Any

from msgspec import Struct

from fabric.errors import EngineError
from fabric.protocol import answer
from fabric.protocol.params import positive
from fabric.worker.engine.address import Address
from fabric.worker.engine.http import Pool, Unreachable

TIMEOUT = 5.0
_SLOW_HEALTH_TIMEOUT = 25.0
"""SGLang and TGI answer a health check with a forward pass, and SGLang gives up after 20 s."""

_IDENTITY_LIFETIME = 30.0
_MAX_PAGE = 16 << 20
_OWNERS = {"vllm": "vllm", "sglang": "sglang", "llamacpp": "llama.cpp", "fastdeploy": "fastdeploy"}
_ASSUMED_SLOTS = {"vllm": 64, "ollama": 1}
_NO_SUCH_PAGE = (404, 405, 501)


class Description(Struct, frozen=True):
    provider: str
    """vllm, sglang, llama.cpp, ollama, tgi or fastdeploy; else openai, or http if it lists no models."""
    models: tuple[str, ...]
    slots: int | None
    """How many calls it runs at once, if it tells."""
    assumed_slots: int
    loaded: tuple[str, ...] | None
    """The models in memory, on a host that swaps them."""


class Discovery:
    def __init__(self, address: Address, pool: Pool, health_path: str | None) -> None:
        self._address, self._pool, self._health_path = address, pool, health_path
        self.provider = ""
        """As last seen."""
        self._slots: int | None = None
        self._identified_until = 0.0

    async def describe(self) -> Description:
        """Raises EngineError if the engine is down, is loading, or refuses our headers."""
        try:
            return await self._describe()
        except EngineError:
            self._identified_until = 0  # what comes back may be another engine
            raise

    async def check(self) -> bool:
        try:
            if self._health_path:
                return (await self._get(self._health_path, _SLOW_HEALTH_TIMEOUT)).status == 200
            if not self.provider:
                await self.describe()
            return await self._check()
        except EngineError:
            self._identified_until = 0
            return False

    async def document(self, *paths: str) -> dict[str, Any]:
        """The JSON object at the first of these paths to have one. Raises EngineError on no reply."""
        for path in paths:
            page = await self._get(path)
            if page.status == 200 and (document := answer.loads_object(bytes(page.body))):
                return document
        return {}

    async def _check(self) -> bool:
        if self.provider == "ollama":
            return (await self._get("/api/version")).status == 200
        slow = self.provider in ("sglang", "tgi")
        status = (await self._get("/health", _SLOW_HEALTH_TIMEOUT if slow else TIMEOUT)).status
        if self.provider == "http":  # even "no such page" shows that it is up
            return status < 500 or status in _NO_SUCH_PAGE
        # A proxy may expose only /v1. To FastDeploy, though, 404 means unhealthy.
        if status in _NO_SUCH_PAGE and self.provider != "fastdeploy":
            status = (await self._get("/v1/models")).status
        return status == 200

    async def _describe(self) -> Description:
        entries = await self._model_list()
        if entries is None:
            self.provider, self._slots = "http", None
        elif monotonic() > self._identified_until or self.provider == "http":
            provider = await self._identify(entries)
            try:
                self._slots = positive(await self._ask_slots(provider))
            except EngineError:  # SGLang's answer waits for its scheduler, which may be busy
                self._slots = self._slots if provider == self.provider else None
            self.provider, self._identified_until = provider, monotonic() + _IDENTITY_LIFETIME
        loaded = None
        if self.provider == "ollama":
            loaded = _names(_objects((await self.document("/api/ps")).get("models")), "name")
        assumed = _ASSUMED_SLOTS.get(self.provider, 8)
        return Description(self.provider, _names(entries or [], "id"), self._slots, assumed, loaded)

    async def _model_list(self) -> list[dict[str, Any]] | None:
        page = await self._get("/v1/models")
        status, url = page.status, self._address.url
        if status in (401, 403):
            hint = "Give its key with --header 'Authorization: Bearer KEY'"
            raise EngineError(f"The engine at {url} answers {status}. {hint}", status=status)
        listing = answer.loads_object(bytes(page.body)) if status == 200 else {}
        if isinstance(listing.get("data"), list) or listing.get("object") == "list":
            return _objects(listing.get("data"))
        busy = status in (408, 429) or (status >= 500 and status not in _NO_SUCH_PAGE)
        if busy or self.provider not in ("", "http"):
            raise EngineError(f"The engine at {url} is not ready: /v1/models answers {status}", status=status)
        return None

    async def _identify(self, entries: list[dict[str, Any]]) -> str:
        # The owner comes first, because SGLang also serves Ollama's routes.
        for entry in entries:
            if provider := _OWNERS.get(str(entry.get("owned_by")).lower()):
                return provider
        if "version" in await self.document("/api/version"):
            return "ollama"
        return "tgi" if "router" in await self.document("/info") else "openai"

    async def _ask_slots(self, provider: str) -> object:
        match provider:
            case "llama.cpp":
                return (await self.document("/props")).get("total_slots")
            case "tgi":
                return (await self.document("/info")).get("max_concurrent_requests")
            case "sglang":
                info = await self.document("/server_info", "/get_server_info")
                ranks = _objects(info.get("internal_states"))
                each = (positive(rank.get("effective_max_running_requests_per_dp")) for rank in ranks)
                return sum(filter(None, each)) or info.get("max_running_requests")
            case "vllm":  # it tells only in its development mode
                match await self.document("/server_info?config_format=json"):
                    case {"vllm_config": {"scheduler_config": {"max_num_seqs": slots}}}:
                        return slots
        return None

    async def _get(self, path: str, timeout: float = TIMEOUT) -> "_Page":
        page, url = _Page(timeout), self._address.url
        try:
            end = await self._pool.send(self._address.get(path), page)
        except Unreachable as error:
            raise EngineError(f"The engine at {url} cannot be reached: {error}") from None
        if end == "stalled":
            raise EngineError(f"The engine at {url} did not answer {path} in {timeout:g} s")
        if end != "whole":
            raise EngineError(f"The engine at {url} gave no whole HTTP reply to {path}")
        return page


class _Page:
    """Receives a small reply."""

    def __init__(self, timeout: float) -> None:
        self.status, self.body = 0, bytearray()
        self._deadline = monotonic() + timeout

    def begin(self, status: int, content_type: str) -> None:
        self.status = status

    def feed(self, data: bytes) -> bool:
        self.body += data
        return len(self.body) > _MAX_PAGE

    def patience(self) -> float:
        return self._deadline - monotonic()


def _objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _names(entries: list[dict[str, Any]], key: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for entry in entries if isinstance(name := entry.get(key), str) and name))
