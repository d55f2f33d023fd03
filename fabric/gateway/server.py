"""One gateway process: it listens, runs the background tasks, and drains when told to stop."""

import asyncio
import logging
import math
import socket
import time

from aiohttp import web

from fabric.bus.file_index import FileIndex
from fabric.core.session import Session
from fabric.gateway import sockets
from fabric.gateway.app import create_app
from fabric.gateway.auth import Authenticator
from fabric.gateway.batches.scheduler import BatchScheduler
from fabric.gateway.connections import ConnectionManager
from fabric.gateway.files.service import FileService
from fabric.gateway.files.store import open_store
from fabric.gateway.keepalive import KeepAlive
from fabric.gateway.settings import GatewaySettings
from fabric.gateway.source import SourceFactory

log = logging.getLogger("fabric.gateway")


class Gateway:
    """`run()` serves until `stop()` has drained it."""

    url: str
    """Known once `listening` is set."""

    def __init__(self, settings: GatewaySettings, redis: str | None = None) -> None:
        self.listening = asyncio.Event()
        self._settings = settings
        self._session = Session(redis, name="gateway", max_body=settings.max_body)
        self._pipelines = load_pipelines(settings)
        self._store = open_store(settings.files)
        self._stopping = asyncio.Event()
        self._deadline = math.inf

    def stop(self) -> None:
        """Takes no more requests, and gives open ones the grace period."""
        self._deadline = min(self._deadline, time.monotonic() + self._settings.grace)
        self._stopping.set()

    def stop_now(self) -> None:
        """Ends open requests with an error."""
        self._deadline = 0
        self._stopping.set()

    async def run(self, listener: socket.socket | None = None) -> None:
        async with self._session:
            with listener or await sockets.bind_checked(self._settings, self._session) as listener:
                await self._serve(listener)

    async def _serve(self, listener: socket.socket) -> None:
        settings, session = self._settings, self._session
        auth = Authenticator(session, required=sockets.needs_keys(listener, settings))
        connections, keep_alive = ConnectionManager(settings), KeepAlive(settings, session)
        files = FileService(settings, FileIndex(session.bus), self._store)
        scheduler = BatchScheduler(session, files, self._pipelines)
        app = create_app(settings, session, auth, connections, keep_alive, self._pipelines, files, scheduler)
        # With handler cancellation, a client that hangs up cancels its job.
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        assert runner.server is not None
        roles = (
            auth.watch_for_keys,
            keep_alive.fill_silences,
            keep_alive.start_running_jobs,
            connections.close_stalled,
        )
        try:
            async with asyncio.TaskGroup() as group:
                background = [group.create_task(role()) for role in roles]
                batches = group.create_task(scheduler.run())
                await self._listen(listener, runner.server, connections)
                batches.cancel()  # so that another gateway takes them over at once
                log.info("draining", extra={"fields": {"requests": len(connections.requests)}})
                await connections.drain(in_grace=lambda: time.monotonic() < self._deadline)
                for task in background:
                    task.cancel()
        finally:
            await runner.cleanup()
            self._store.close()

    async def _listen(
        self, listener: socket.socket, http: web.Server, connections: ConnectionManager
    ) -> None:
        """Accepts connections until told to stop."""
        self.url = sockets.url_of(listener.getsockname())
        server = await asyncio.get_running_loop().create_server(
            connections.protocol_factory(http), sock=listener, backlog=4096
        )
        try:
            log.info("listening", extra={"fields": {"url": self.url}})
            self.listening.set()
            await self._stopping.wait()
        finally:
            # A refused connection is one that any proxy can safely try elsewhere, and it frees the port.
            server.close()


def load_pipelines(settings: GatewaySettings) -> dict[str, SourceFactory]:
    if not settings.pipelines:
        return {}
    from fabric.gateway import pipelines  # only now, since it imports the whole SDK

    return pipelines.load(settings.pipelines)
