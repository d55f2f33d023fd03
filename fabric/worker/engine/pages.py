"""An engine's small GET routes: its model list, its health and its settings."""

from collections.abc import Mapping
from time import monotonic
from typing import NamedTuple

from fabric.errors import EngineError
from fabric.protocol.json import Json, loads_object
from fabric.worker.engine.address import EngineAddress
from fabric.worker.engine.http import HttpPool, Unreachable

TIMEOUT = 5.0
NO_SUCH_ROUTE = (404, 405, 501)
_MAX_PAGE = 16 << 20


class Page(NamedTuple):
    status: int
    body: bytes


class Pages:
    def __init__(self, address: EngineAddress, pool: HttpPool) -> None:
        self.address, self._pool = address, pool

    async def get(self, path: str, timeout: float = TIMEOUT) -> Page:
        """Raises EngineError if no whole reply comes."""
        receiver, url = PageReceiver(timeout), self.address.url
        try:
            end = await self._pool.send(self.address.get(path), receiver)
        except Unreachable as error:
            raise EngineError(f"The engine at {url} cannot be reached: {error}") from None
        if end == "stalled":
            raise EngineError(f"The engine at {url} did not answer {path} in {timeout:g} s")
        if end != "whole":
            raise EngineError(f"The engine at {url} gave no whole HTTP reply to {path}")
        return Page(receiver.status, bytes(receiver.body))

    def refused(self, status: int) -> EngineError:
        """The error for an engine that does not accept our headers."""
        hint = "Give its key with --header 'Authorization: Bearer KEY'"
        return EngineError(f"The engine at {self.address.url} answers {status}. {hint}", status=status)

    async def document(self, *paths: str) -> Json:
        """The JSON object at the first of these paths to have one. Raises EngineError on no reply."""
        for path in paths:
            page = await self.get(path)
            if page.status == 200 and (document := loads_object(page.body)):
                return document
        return {}


class PageReceiver:
    """Collects a small reply."""

    def __init__(self, timeout: float) -> None:
        self.status, self.body = 0, bytearray()
        self._deadline = monotonic() + timeout

    def begin(self, status: int, headers: Mapping[bytes, bytes]) -> None:
        self.status = status

    def feed(self, data: bytes) -> bool:
        self.body += data
        return len(self.body) > _MAX_PAGE

    def time_left(self) -> float:
        return self._deadline - monotonic()
