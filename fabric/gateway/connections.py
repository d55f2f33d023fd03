"""The client connections of one process: how many may be open, when they are closed, and the drain."""

import asyncio
import logging
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn, cast

from aiohttp import web
from aiohttp.http import HttpProcessingError

from fabric.errors import InvalidRequest
from fabric.gateway.errors import error_response
from fabric.gateway.settings import GatewaySettings
from fabric.gateway.sockets import descriptor_limit, unsent_bytes

_RESERVED_DESCRIPTORS = 128  # for Redis, logs and metrics
_READ_BUFFER = 2**16  # of a body that no handler is reading yet

log = logging.getLogger("fabric.gateway")


class ConnectionManager:
    """At the limit, a new connection evicts the one that has been idle longest.

    So sockets that send nothing cannot lock callers out, even before `idle_timeout` closes them.
    """

    draining = False
    grace_expired = False

    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        descriptors = descriptor_limit() or sys.maxsize
        available = max(descriptors - _RESERVED_DESCRIPTORS, descriptors // 2)
        self._max_connections = min(settings.max_connections, available)
        self.max_requests = max(1, self._max_connections * 9 // 10)
        """Less than the connections, so that there is room for health checks and for saying 429."""
        self._transports: dict[web.RequestHandler, asyncio.Transport] = {}
        self._idle: dict[web.RequestHandler, None] = {}  # the longest idle first
        self.requests: dict[web.RequestHandler, asyncio.Task[Any]] = {}

    def protocol_factory(self, server: web.Server) -> Callable[[], asyncio.Protocol]:
        return lambda: _HttpProtocol(self, server, self._settings.idle_timeout)

    def opened(self, connection: web.RequestHandler, transport: asyncio.Transport) -> None:
        self._transports[connection], self._idle[connection] = transport, None
        if len(self._transports) > self._max_connections:
            # One that is still sending its last reply is passed over. The new one never is.
            oldest = next(c for c in self._idle if not self._transports[c].get_write_buffer_size())
            self._transports[oldest].close()
            self.closed(oldest)

    def closed(self, connection: web.RequestHandler) -> None:
        self._transports.pop(connection, None)
        self._idle.pop(connection, None)

    def request_started(self, connection: web.RequestHandler) -> asyncio.Task[Any]:
        """Called from the request's task, which it returns."""
        self._idle.pop(connection, None)
        task = self.requests[connection] = cast(asyncio.Task[Any], asyncio.current_task())
        return task

    def request_ended(self, connection: web.RequestHandler) -> None:
        del self.requests[connection]
        if connection in self._transports:
            self._idle[connection] = None

    async def close_stalled(self) -> NoReturn:
        """Aborts connections whose clients have stopped reading. Their output would stay in Redis."""
        timeout = self._settings.send_timeout
        behind: dict[asyncio.Transport, tuple[int, float]] = {}  # the bytes unsent, and since when
        while True:
            await asyncio.sleep(min(1, timeout / 4))
            now, before, behind = time.monotonic(), behind, {}
            for transport in [t for t in self._transports.values() if t.get_write_buffer_size()]:
                unsent = unsent_bytes(transport)
                was_unsent, since = before.get(transport, (0, now))
                behind[transport] = unsent, since if unsent == was_unsent else now
                if unsent == was_unsent and now - since >= timeout:
                    log.info("closed a stalled connection", extra={"fields": {"seconds": timeout}})
                    transport.abort()

    async def drain(self, in_grace: Callable[[], bool]) -> None:
        """Lets open requests finish while `in_grace`, and ends the rest with an error."""
        self.draining = True
        while self.requests and in_grace():
            await asyncio.sleep(0.02)
        self.grace_expired = True
        if tasks := list(self.requests.values()):
            for task in tasks:
                task.cancel()  # which the shutdown middleware turns into that error
            await asyncio.wait(tasks, timeout=1)
        for transport in list(self._transports.values()):
            transport.close()  # which still sends what is buffered
        while self._transports and in_grace():
            await asyncio.sleep(0.02)


class _HttpProtocol(web.RequestHandler):
    """aiohttp's protocol for one connection.

    No middleware runs for a request that aiohttp cannot parse, and no setting shapes that reply. So this
    overrides two of its undocumented methods, which is why aiohttp has an upper version bound.
    """

    def __init__(self, manager: ConnectionManager, server: web.Server, idle_timeout: float) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            keepalive_timeout=idle_timeout,  # also runs until a first request's headers are complete
            read_bufsize=_READ_BUFFER,
            auto_decompress=False,  # `body` does, and stops at the size limit
        )
        self._connections = manager

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._connections.opened(self, cast(asyncio.Transport, transport))

    def connection_lost(self, exc: BaseException | None) -> None:
        self._connections.closed(self)
        super().connection_lost(exc)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp would answer in plain text and log the line that it cannot parse, which may hold a key."""
        if status != 400:
            return super().handle_error(request, status, exc, message)
        response = error_response(InvalidRequest("The request is not well-formed HTTP"), route="")
        response.force_close()
        return response

    def log_exception(self, *args: object, **details: object) -> None:
        """A malformed body has had its 400, and the exception quotes the client's text."""
        if not isinstance(details.get("exc_info"), web.RequestPayloadError | HttpProcessingError):
            super().log_exception(*args, **details)
