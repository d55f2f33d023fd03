"""The routes for an orchestrator and for Prometheus. They need no key."""

import asyncio

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from fabric.core.session import Session
from fabric.errors import BusUnavailable, FabricError
from fabric.gateway.monitor import Monitor
from fabric.gateway.openapi import operation
from fabric.gateway.responses import bytes_response, json_response

_READY_TIMEOUT = 2  # seconds


class HealthRoutes:
    def __init__(self, session: Session, monitor: Monitor) -> None:
        self._session = session
        self._monitor = monitor

    @operation(reply=dict[str, str])
    async def live(self, request: web.Request) -> web.Response:
        """The process is up."""
        return json_response({"status": "ok"})

    @operation(reply=dict[str, str])
    async def ready(self, request: web.Request) -> web.Response:
        """503 unless Redis would take a job, whatever the reason."""
        try:
            async with asyncio.timeout(_READY_TIMEOUT):
                await self._session.ping()
        except TimeoutError:
            raise BusUnavailable("Redis does not answer, or takes no writes") from None
        except FabricError as error:
            raise BusUnavailable(str(error)) from None
        return json_response({"status": "ok"})

    @operation(reply="text/plain")
    async def metrics(self, request: web.Request) -> web.Response:
        """For Prometheus."""
        return bytes_response(await self._monitor.scrape(), CONTENT_TYPE_LATEST)
