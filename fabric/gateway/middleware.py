"""What happens around every handler: tracing, CORS, error replies, graceful shutdown and authentication."""

import asyncio
import logging
from collections.abc import Container, Iterable
from typing import TYPE_CHECKING

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from fabric.errors import FabricError
from fabric.gateway.auth import GRANT, Authenticator
from fabric.gateway.connections import ConnectionManager
from fabric.gateway.errors import InternalError, ShuttingDown, error_response, routing_error
from fabric.gateway.monitor import Monitor
from fabric.gateway.relay import FAILED_RELAY
from fabric.protocol import routes

if TYPE_CHECKING:
    from fabric.tracing.spans import Tracer

_CLIENT_CLOSED_REQUEST = 499  # nginx's status for it; no client is there to see it

log = logging.getLogger("fabric.gateway")


def tracing(tracer: "Tracer") -> Middleware:
    """Records a server span for each request that becomes a job."""

    @web.middleware
    async def trace(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "POST" or request.path not in routes.STANDARD:
            return await handler(request)
        with tracer.server_span(request.path, request.headers) as set_status:
            try:
                response = await handler(request)
            except asyncio.CancelledError:  # the client hung up, perhaps after the status line
                if (relay := request.get(FAILED_RELAY)) and relay.response is not None:
                    set_status(relay.response.status)
                raise
            set_status(response.status)
            return response

    return trace


class Cors:
    """Lets pages from chosen origins call the gateway."""

    def __init__(self, origins: Iterable[str]) -> None:
        self._origins = frozenset(origin.lower().rstrip("/") for origin in origins)

    @web.middleware
    async def preflight(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "OPTIONS" or not self._allowed_origin(request):
            return await handler(request)
        headers = {"Access-Control-Allow-Methods": "GET, POST, DELETE", "Access-Control-Max-Age": "600"}
        # A wildcard would not cover Authorization, and client libraries add headers of their own.
        wanted = request.headers.get("Access-Control-Request-Headers", "")
        if wanted and wanted.isprintable():
            headers["Access-Control-Allow-Headers"] = wanted
        return web.Response(status=204, headers=headers)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        """An `on_response_prepare` hook, since a stream has sent its headers before middleware sees it."""
        response.headers["Vary"] = "Origin"
        if origin := self._allowed_origin(request):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = (
                "X-Fabric-Job-Id, X-Request-Id, X-Should-Retry, Retry-After, Location"
            )

    def _allowed_origin(self, request: web.Request) -> str | None:
        origin = "*" if "*" in self._origins else request.headers.get("Origin")
        return origin if origin in self._origins else None


def errors(monitor: Monitor) -> Middleware:
    """Turns any exception into an error reply, or into an error event once a stream has begun."""

    @web.middleware
    async def report(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except FabricError as raised:
            error = raised
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as raised:
            error = routing_error(request, raised)
        except Exception as raised:
            if isinstance(raised, ConnectionError) and (
                not request.transport or request.transport.is_closing()
            ):
                return web.Response(status=_CLIENT_CLOSED_REQUEST)
            log.exception("request failed")
            error = InternalError("The gateway failed. Its log says why")

        monitor.log_hidden(error)
        relay = request.get(FAILED_RELAY)
        response = relay.fail(error) if relay else error_response(error, request.path)
        if response.status >= 400:
            monitor.count_error(response.status)
        if isinstance(error, ShuttingDown) or not request.content.is_eof():
            response.force_close()
        # The traceback holds this frame and the request's body. Without the cycle they are freed at once.
        error.__traceback__ = None
        return response

    return report


def shutdown(connections: ConnectionManager, *, exempt: Container[Handler]) -> Middleware:
    """Tracks open requests, so that a drain can wait for them. While draining, it refuses new ones."""

    @web.middleware
    async def track(request: web.Request, handler: Handler) -> web.StreamResponse:
        if connections.draining and request.match_info.handler not in exempt:
            raise ShuttingDown("This gateway is shutting down. Try again")
        task = connections.request_started(request.protocol)
        try:
            return await handler(request)
        except asyncio.CancelledError:
            if not connections.grace_expired:
                raise
            task.uncancel()
            raise ShuttingDown("This gateway shut down before the answer's end") from None
        finally:
            connections.request_ended(request.protocol)

    return track


def auth(authenticator: Authenticator, *, exempt: Container[Handler]) -> Middleware:
    """Checks the API key, and gives the handler its grant as `request[GRANT]`."""

    @web.middleware
    async def authenticate(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.match_info.handler not in exempt:
            request[GRANT] = await authenticator.authenticate(request.headers)
        return await handler(request)

    return authenticate
