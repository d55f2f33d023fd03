"""Keeps proxies from closing silent SSE streams. All streams share two timers, so a token costs none."""

import asyncio
from typing import NoReturn

from fabric.core.feed import Feed
from fabric.core.session import Session
from fabric.errors import FabricError
from fabric.gateway.relay import Relay
from fabric.gateway.settings import GatewaySettings
from fabric.protocol import routes, sse

_RESUME_DELAY = 1.0  # seconds in which a resumed stream can still get a 204 or an error's status


class KeepAlive:
    def __init__(self, settings: GatewaySettings, session: Session) -> None:
        self.relays: set[Relay] = set()
        """The open streams. Each adds and removes itself."""
        self._settings = settings
        self._session = session

    async def fill_silences(self) -> NoReturn:
        """Sends comments, and those early status lines that need no word from Redis."""
        settings, tick = self._settings, min(self._settings.keep_alive / 2, 0.5)
        while True:
            await asyncio.sleep(tick)
            for relay in self.relays:
                if relay.stream is None and self._may_start(relay):
                    relay.start_early()
                relay.silence += tick
                if relay.silence >= settings.keep_alive:
                    relay.send_keep_alive()

    async def start_running_jobs(self) -> NoReturn:
        """Sends the status line of each overdue stream whose job has left the queue.

        A feed is not told when its job starts, so this asks Redis, for one job at a time.
        """
        while True:
            await asyncio.sleep(self._settings.keep_alive / 2)
            for relay in list(filter(self._is_overdue, self.relays)):
                # The check is repeated, because output may come during any wait for Redis.
                if self._is_overdue(relay) and await self._is_running(relay) and self._is_overdue(relay):
                    relay.start_early()

    def _may_start(self, relay: Relay) -> bool:
        if head := relay.source.head:  # a resumed stream, whose job has had output
            return sse.is_stream(head.content_type) and relay.silence >= _RESUME_DELAY
        never_queued = not isinstance(relay.source, Feed)  # a pipeline
        return (never_queued or self._settings.keep_alive_queued) and self._is_overdue(relay)

    def _is_overdue(self, relay: Relay) -> bool:
        """Whether it has waited too long for a first output that will be SSE. Speech may be binary."""
        waiting = relay.stream is None and relay.source.head is None and relay in self.relays
        return (
            waiting
            and relay.silence >= self._settings.keep_alive_after
            and relay.source.route != routes.SPEECH
        )

    async def _is_running(self, relay: Relay) -> bool:
        try:
            return (await self._session.status(relay.source.job_id)).state == "running"
        except FabricError:  # the feed deals with a lost job or an outage
            return False
