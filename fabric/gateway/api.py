"""Every route of the gateway. A path that is not here goes nowhere."""

import asyncio
import logging
import re
from collections.abc import Mapping
from urllib.parse import unquote

from prometheus_client import CONTENT_TYPE_LATEST

from fabric import tracing
from fabric.core.session import Session
from fabric.errors import BusUnavailable, FabricError
from fabric.gateway import errors
from fabric.gateway.access import Access
from fabric.gateway.calls import Calls
from fabric.gateway.cors import Cors
from fabric.gateway.errors import NoSuchRoute, ShuttingDown, WrongMethod
from fabric.gateway.exchange import Exchange
from fabric.gateway.jobs import Jobs
from fabric.gateway.models import Models
from fabric.gateway.monitor import Monitor
from fabric.gateway.settings import GatewaySettings
from fabric.gateway.source import Opener
from fabric.protocol import routes

_JOB = re.compile(r"/v1/jobs/(?P<id>[^/]+)(?P<stream>/stream)?")
_READY_WITHIN = 2  # seconds

log = logging.getLogger("fabric.gateway")


class Api:
    draining = False

    def __init__(
        self, settings: GatewaySettings, caller: Session, access: Access, pipelines: Mapping[str, Opener]
    ) -> None:
        self._caller = caller
        self._access = access
        self._tracer = tracing.tracer()
        self._cors = Cors(settings.cors_origins)
        self._monitor = Monitor(caller)
        self._models = Models(caller, pipelines)
        self._jobs = Jobs(caller, access)
        self._calls = Calls(caller, access, self._models, pipelines, self._monitor, settings.max_body)

    async def answer(self, exchange: Exchange) -> None:
        if self._tracer and exchange.method == "POST" and exchange.path in routes.STANDARD:
            await self._tracer.serve(exchange, self._answer(exchange))
        else:
            await self._answer(exchange)

    async def _answer(self, exchange: Exchange) -> None:
        try:
            if not self._cors.answers(exchange):
                await (self._v1(exchange) if exchange.path.startswith("/v1/") else self._probe(exchange))
        except FabricError as error:
            if isinstance(error, BusUnavailable):
                self._monitor.outage(error)
            errors.report(exchange, error)
        except Exception:
            log.exception("request failed")
            errors.report(exchange, FabricError("The gateway failed. Its log says why"))
        if exchange.status >= 400:
            self._monitor.refused(exchange.status)

    async def _v1(self, exchange: Exchange) -> None:
        self._check_open(exchange)
        path = exchange.path
        job = _JOB.fullmatch(path)
        if job and job["stream"]:
            _allow(exchange, "GET")
            return await self._jobs.stream(exchange, job["id"])

        grant = await self._access.admit(exchange.headers)
        if path in routes.STANDARD:
            _allow(exchange, "POST")
            await self._calls.post(exchange, grant)
        elif job:
            _allow(exchange, "GET", "DELETE")
            act = self._jobs.show if exchange.method == "GET" else self._jobs.cancel
            await act(exchange, grant, job["id"])
        elif path == "/v1/models":
            _allow(exchange, "GET")
            exchange.send_json(200, await self._models.listing(grant))
        elif path.startswith("/v1/models/"):
            _allow(exchange, "GET")
            exchange.send_json(200, await self._models.card(grant, unquote(path.removeprefix("/v1/models/"))))
        else:
            raise _no_such_route(path)
        return None

    async def _probe(self, exchange: Exchange) -> None:
        if exchange.path not in ("/health", "/ready", "/metrics"):
            raise _no_such_route(exchange.path)
        _allow(exchange, "GET", "HEAD")
        if exchange.path == "/metrics":
            return exchange.send(200, CONTENT_TYPE_LATEST, await self._monitor.scrape())
        if exchange.path == "/ready":
            self._check_open(exchange)
            try:
                await asyncio.wait_for(self._caller.ping(), _READY_WITHIN)
            except TimeoutError:
                raise BusUnavailable("Redis does not answer") from None
        return exchange.send_json(200, {"status": "ok"})

    def _check_open(self, exchange: Exchange) -> None:
        if self.draining:
            exchange.reusable = False
            raise ShuttingDown("This gateway is shutting down. Try again")


def _allow(exchange: Exchange, *methods: str) -> None:
    if exchange.method not in methods:
        exchange.add_header("Allow", ", ".join(methods))
        raise WrongMethod(f"This route takes {' or '.join(methods)}")


def _no_such_route(path: str) -> NoSuchRoute:
    return NoSuchRoute(f"There is no route {path[:256]!r}. An OpenAI client's base URL ends in /v1")
