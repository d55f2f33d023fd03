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
from fabric.gateway.responses import CORS_HEADERS, RATE_LIMIT_HEADERS
from fabric.protocol import routes

if TYPE_CHECKING:
    from fabric.tracing.spans import Tracer

_EXPOSED_HEADERS = ", ".join(
    [
        "X-Fabric-Job-Id, X-Fabric-Model, X-Request-Id, X-Should-Retry, Retry-After, Location",
        *(
            f"x-ratelimit-{what}-{unit}"
            for unit in ("requests", "tokens")
            for what in ("limit", "remaining", "reset")
        ),
    ]
)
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
                if (relay := request.get(FAILED_RELAY)) and relay.stream is not None:
                    set_status(relay.stream.status)
                raise
            set_status(response.status)
            return response

    return trace


def cors(allowed: Iterable[str]) -> Middleware:
    """Lets pages from these origins call the gateway."""
    origins = frozenset(origin.lower().rstrip("/") for origin in allowed)

    @web.middleware
    async def allow(request: web.Request, handler: Handler) -> web.StreamResponse:
        headers = {"Vary": "Origin"}
        CORS_HEADERS.set(headers)
        origin = "*" if "*" in origins else request.headers.get("Origin", "")
        if origin in origins:
            headers["Access-Control-Allow-Origin"] = origin
            if request.method == "OPTIONS":
                return web.Response(status=204, headers=headers | _preflight_headers(request))
            headers["Access-Control-Expose-Headers"] = _EXPOSED_HEADERS
        response = await handler(request)
        response.headers.update(headers)
        return response

    return allow


def _preflight_headers(request: web.Request) -> dict[str, str]:
    headers = {"Access-Control-Allow-Methods": "GET, POST, DELETE", "Access-Control-Max-Age": "600"}
    # A wildcard would not cover Authorization, and client libraries add headers of their own.
    wanted = request.headers.get("Access-Control-Request-Headers", "")
    if wanted and wanted.isprintable():
        headers["Access-Control-Allow-Headers"] = wanted
    return headers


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
            response.headers.update(request.get(RATE_LIMIT_HEADERS, {}))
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
        connection = request.protocol
        task = connections.request_started(connection)
        try:
            return await handler(request)
        except asyncio.CancelledError:
            if not connections.grace_expired:
                raise
            task.uncancel()
            raise ShuttingDown("This gateway shut down before the answer's end") from None
        finally:
            connections.request_ended(connection)

    return track


def auth(authenticator: Authenticator, *, exempt: Container[Handler]) -> Middleware:
    """Checks the API key, and gives the handler its grant as `request[GRANT]`."""

    @web.middleware
    async def authenticate(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.match_info.handler not in exempt:
            request[GRANT] = await authenticator.authenticate(request.headers)
        return await handler(request)

    return authenticate
