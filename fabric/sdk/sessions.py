"""What the SDK needs of a session, on Redis or over HTTP, and which of the two a client gets."""

import asyncio
import os
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from fabric.core.feed import Feed
from fabric.core.session import Session
from fabric.errors import InvalidRequest
from fabric.fleet import Fleet
from fabric.jobs import JobOptions, JobStatus, Request


class ClientSession(Protocol):
    """Core's `Session` is one and says what each method does. `HttpSession` is the other."""

    async def call(self, request: Request, options: JobOptions) -> Feed: ...

    async def submit(self, request: Request, options: JobOptions) -> str: ...

    async def follow(self, job_id: str, after: str | None = None) -> Feed: ...

    async def status(self, job_id: str) -> JobStatus: ...

    async def cancel(self, job_id: str, reason: str = "") -> JobStatus: ...

    async def resolve(self, model: str | None, route: str) -> str: ...

    async def fleet(self) -> Fleet: ...

    async def aclose(self) -> None: ...


def session_factory(
    url: Any, redis: Any, api_key: str | None, name: str | None, max_body: int
) -> Callable[[], ClientSession]:
    """An argument wins over FABRIC_URL, and that over FABRIC_REDIS_URL."""
    if url is not None and redis is not None:
        raise InvalidRequest("Give a client `url` or `redis`, not both")
    if url is None and redis is None and (gateways := os.environ.get("FABRIC_URL", "").strip()):
        url = [gateways]
    if isinstance(url, list | tuple) or (isinstance(url, str) and url.lstrip().lower().startswith("http")):
        from fabric.sdk.remote import HttpSession  # only now, since aiohttp is slow to import

        return partial(HttpSession, url, api_key, max_body)
    if api_key is not None:
        raise InvalidRequest("An api_key is for a gateway. Give the client its URL, or set FABRIC_URL")
    where = url if redis is None else redis
    return lambda: where if isinstance(where, Session) else Session(where, name=name, max_body=max_body)


class SessionPerLoop:
    """A connection belongs to its event loop. With one for each, a client outlives an `asyncio.run`."""

    def __init__(self, make: Callable[[], ClientSession]) -> None:
        self._make = make
        self._unused: ClientSession | None = make()  # so a bad URL is reported at once
        self._by_loop: dict[asyncio.AbstractEventLoop, ClientSession] = {}

    @property
    def current(self) -> ClientSession:
        loop = asyncio.get_running_loop()
        if loop not in self._by_loop:
            for other in list(self._by_loop):
                if other.is_closed():
                    self._by_loop.pop(other, None)
            self._by_loop[loop], self._unused = self._unused or self._make(), None
        return self._by_loop[loop]

    async def call(self, request: Request, options: JobOptions) -> Feed:
        return await self.current.call(request, options)

    async def follow(self, job_id: str, after: str | None) -> Feed:
        return await self.current.follow(job_id, after)

    async def aclose(self) -> None:
        if session := self._by_loop.pop(asyncio.get_running_loop(), None):
            await session.aclose()
