"""Lets one AsyncClient serve any event loop, though a connection belongs to the loop that made it."""

import asyncio
from collections.abc import Callable

from fabric.core.feed import Feed
from fabric.core.session import Session
from fabric.jobs import JobOptions, Request


class SessionPerLoop:
    """A session for each loop, so a client at the top of a module outlives one `asyncio.run`."""

    def __init__(self, make: Callable[[], Session]) -> None:
        self._make = make
        self._unused: Session | None = make()  # so a bad URL is reported at once
        self._by_loop: dict[asyncio.AbstractEventLoop, Session] = {}

    @property
    def current(self) -> Session:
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
