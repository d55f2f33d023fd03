"""Keeps proxies from closing silent SSE streams. All streams share two timers, so a token costs none."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import NoReturn

from aiohttp import web

from fabric.core.feed import Feed
from fabric.core.session import Session
from fabric.errors import FabricError
from fabric.gateway.relay import Relay
from fabric.gateway.settings import GatewaySettings
from fabric.protocol import routes, sse

_RESUME_DELAY = 1.0  # seconds in which a resumed stream can still get a 204 or an error's status


class KeepAlive:
    def __init__(self, settings: GatewaySettings, session: Session) -> None:
        self._settings = settings
        self._session = session
        self._tick = min(settings.keep_alive / 2, 0.5)
        self._streams: dict[Relay, float] = {}  # with the time at which each began
        self._next_poll: dict[Relay, float] = {}

    async def watch(
        self, relay: Relay, on_first_output: Callable[[], None] = lambda: None
    ) -> web.StreamResponse:
        """Runs the relay, with keep-alives if it is a stream."""
        if relay.source.streamed:
            self._streams[relay] = time.monotonic()
        try:
            return await relay.run(on_first_output)
        finally:
            self._streams.pop(relay, None)
            self._next_poll.pop(relay, None)

    async def send_comments(self) -> NoReturn:
        """Fills silences in the streams that have begun."""
        while True:
            await asyncio.sleep(self._tick)
            for relay in self._streams:
                relay.silence += self._tick
                if relay.silence >= self._settings.keep_alive:
                    relay.send_keep_alive()

    async def send_status_lines(self) -> NoReturn:
        """Begins the streams that have waited too long for their first output. It may wait for Redis."""
        while True:
            await asyncio.sleep(self._tick)
            for relay, began in [item for item in self._streams.items() if item[0].response is None]:
                with contextlib.suppress(FabricError, ConnectionError):  # its own handler hears of these
                    if relay in self._streams and await self._is_due(relay, began) and relay in self._streams:
                        await relay.start_early()

    async def _is_due(self, relay: Relay, began: float) -> bool:
        source, now = relay.source, time.monotonic()
        if source.head:  # a resumed stream, whose job had output before
            return sse.is_stream(source.head.content_type) and now - began >= _RESUME_DELAY
        # Speech may be binary, and only the engine knows its content type.
        if source.route == routes.SPEECH or now - began < self._settings.keep_alive_after:
            return False
        if self._settings.keep_alive_queued or not isinstance(source, Feed):  # a pipeline is never queued
            return True
        if now < self._next_poll.get(relay, 0):
            return False
        self._next_poll[relay] = now + self._settings.keep_alive / 2
        status = await self._session.status(source.job_id)
        return status.state == "running" and not source.ended and source.head is None
