"""One gateway process: it listens, keeps quiet streams alive, and drains when told to stop."""

import asyncio
import contextlib
import logging
import math
import socket
import time
from collections.abc import Callable

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from fabric.bus.api_keys import ApiKeys
from fabric.core.session import Session
from fabric.errors import BusUnavailable, InvalidRequest
from fabric.gateway import errors, sockets
from fabric.gateway.access import Access
from fabric.gateway.api import Api
from fabric.gateway.errors import ShuttingDown
from fabric.gateway.exchange import Exchange
from fabric.gateway.settings import GatewaySettings
from fabric.gateway.source import Opener

log = logging.getLogger("fabric.gateway")


class Gateway:
    """`run()` serves until `stop()` has drained it."""

    url: str
    """Known once `listening` is set."""

    def __init__(self, settings: GatewaySettings, redis: str | None = None) -> None:
        self.listening = asyncio.Event()
        self._settings = settings
        self._caller = Session(redis, name="gateway", max_body=settings.max_body)
        self._pipelines = load_pipelines(settings)
        self._open: set[Exchange] = set()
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
        async with self._caller:
            with listener or await sockets.claim(self._settings, self._caller) as listener:
                await self._serve(listener)

    async def _serve(self, listener: socket.socket) -> None:
        access = Access(ApiKeys(self._caller.bus), locked=sockets.needs_keys(listener, self._settings))
        self._api = Api(self._settings, self._caller, access, self._pipelines)
        self.url = sockets.url_of(listener.getsockname())
        http = _Server(self._handle, handler_cancellation=True)
        door = await asyncio.get_running_loop().create_server(http, sock=listener, backlog=4096)
        chores = [asyncio.create_task(self._keep_alive()), asyncio.create_task(_watch_for_keys(access))]
        log.info("listening", extra={"fields": {"url": self.url}})
        self.listening.set()
        try:
            await self._stopping.wait()
            # A refused connection is one that any proxy can safely try elsewhere, and it frees the port.
            door.close()
            self._api.draining = True
            log.info("draining", extra={"fields": {"requests": len(self._open)}})
            await self._within_grace(lambda: not self._open)
            for exchange in self._open:
                exchange.reusable = False
                errors.report(exchange, ShuttingDown("This gateway shut down before the answer's end"))
            for connection in http.connections:
                connection.force_close()  # which still sends what is buffered
            await self._within_grace(lambda: not http.connections)
        finally:
            door.close()
            for chore in chores:
                chore.cancel()
            await http.shutdown(0.1)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.transport is None:
            return _CLOSE
        exchange = Exchange(request)
        self._open.add(exchange)
        try:
            await self._api.answer(exchange)
            await exchange.drain()
        finally:
            self._open.remove(exchange)
        return _REUSE if exchange.reusable else _CLOSE

    async def _within_grace(self, condition: Callable[[], bool]) -> None:
        while not condition() and time.monotonic() < self._deadline:
            await asyncio.sleep(0.02)

    async def _keep_alive(self) -> None:
        """One timer for all streams, so that a token costs none."""
        while True:
            await asyncio.sleep(self._settings.keep_alive / 2)
            for exchange in self._open:
                exchange.keep_alive()


def load_pipelines(settings: GatewaySettings) -> dict[str, Opener]:
    if not settings.pipelines:
        return {}
    from fabric.gateway import pipelines

    return pipelines.load(settings.pipelines)


async def _watch_for_keys(access: Access) -> None:
    """Locks even an idle gateway when the first key is made, so that it stays locked if Redis is wiped."""
    while True:
        with contextlib.suppress(BusUnavailable):
            if await access.needs_key():
                return
        await asyncio.sleep(1)


class _Written(web.StreamResponse):
    """Tells aiohttp that the Exchange has written the reply, and whether to read another request."""

    def __init__(self, *, reusable: bool) -> None:
        super().__init__()
        self._reusable = reusable

    @property
    def keep_alive(self) -> bool:
        return self._reusable

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass


_REUSE, _CLOSE = _Written(reusable=True), _Written(reusable=False)


class _Connection(web.RequestHandler):
    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp would log a header that it cannot parse, and that header may hold a key."""
        if status == 400:
            error = errors.describe(InvalidRequest("The request is not well-formed HTTP"))
            response = web.json_response(body=msgspec.json.encode({"error": error}), status=400)
            response.force_close()
            return response
        if isinstance(exc, ConnectionError):  # the client left while its reply was draining
            return _CLOSE
        return super().handle_error(request, status, exc, message)

    def log_exception(self, *args: object, **details: object) -> None:
        """A body that cannot be decoded has had its 400, and is the client's own text."""
        if not isinstance(details.get("exc_info"), web.RequestPayloadError | HttpProcessingError):
            super().log_exception(*args, **details)


class _Server(web.Server):
    def __call__(self) -> _Connection:
        return _Connection(self, loop=asyncio.get_running_loop(), access_log=None)  # type: ignore[arg-type]
