"""The POST routes: each request becomes a job."""

import re
import time
from collections.abc import Mapping

import msgspec
from aiohttp import web

from fabric.bus.api_keys import digest
from fabric.core.session import Session
from fabric.errors import FabricError, InvalidRequest
from fabric.gateway import body, parsing
from fabric.gateway.auth import GRANT, Authenticator, Grant
from fabric.gateway.keepalive import KeepAlive
from fabric.gateway.limits import Reservation, TenantLimits
from fabric.gateway.monitor import JobLabels, Monitor
from fabric.gateway.rate_limits import RateLimits
from fabric.gateway.relay import END, Relay, ResumableRelay
from fabric.gateway.responses import RATE_LIMIT_HEADERS, job_headers, json_response
from fabric.gateway.routes.jobs import follow
from fabric.gateway.routes.models import ModelRoutes
from fabric.gateway.sockets import url_of
from fabric.gateway.source import SourceFactory
from fabric.jobs import JobOptions, Request
from fabric.protocol.routes import STANDARD

_MIN_KEEP = 1.0  # seconds, so that a quick detached job is still there when its own request reads it
_HOST = re.compile(r"([\w.-]{1,253}|\[[0-9a-f:.]{2,45}\])(:\d{1,5})?", re.IGNORECASE | re.ASCII)


class InferenceRoutes:
    def __init__(
        self,
        session: Session,
        auth: Authenticator,
        limits: TenantLimits,
        keep_alive: KeepAlive,
        models: ModelRoutes,
        pipelines: Mapping[str, SourceFactory],
        monitor: Monitor,
    ) -> None:
        self._session = session
        self._auth = auth
        self._limits = limits
        self._rate_limits = RateLimits(session)
        self._keep_alive = keep_alive
        self._models = models
        self._pipelines = pipelines
        self._monitor = monitor

    def routes(self) -> list[web.RouteDef]:
        return [web.post(path, self.submit, expect_handler=body.defer_continue) for path in STANDARD]

    async def submit(self, request: web.Request) -> web.StreamResponse:
        grant, asked = request[GRANT], parsing.parse_headers(request.headers)
        detached = asked.detach or asked.respond_async
        options = grant.options(asked.job_options, detached)
        with Reservation(self._limits, grant.tenant) as reservation:
            job, labels = await self._read_job(request, grant, asked, options, reservation)

            if detached:
                job_id, ticket = await self._submit_detached(job, options, grant, asked)
                del job  # Redis has the body now
                reservation.release_bytes()
                if asked.respond_async:
                    self._monitor.job_detached(job_id, labels)
                    return _accepted(request, job_id, ticket)
                # Only a repeat of the same request can have events behind it.
                after = request.headers.get("Last-Event-ID") if options.idempotency_key else None
                if after == END:
                    return web.Response(status=204)
                with await follow(self._session, job_id, after) as feed:
                    return await self._relay(ResumableRelay(request, feed), labels)

            if pipeline := self._pipelines.get(labels.model):
                async with pipeline(self._session, job, options, quota=grant.quota) as source:
                    return await self._relay(Relay(request, source), labels)

            label = digest(self._auth.ticket(options)) if options.idempotency_key else ""
            with await self._session.call(job, options, label=label, quota=grant.quota) as feed:
                del job  # the session keeps the body only until the first output, to submit it again
                return await self._relay(Relay(request, feed, reservation.release_bytes), labels)

    async def _read_job(
        self,
        request: web.Request,
        grant: Grant,
        asked: parsing.RequestOptions,
        options: JobOptions,
        reservation: Reservation,
    ) -> tuple[Request, JobLabels]:
        content = await body.read(request, self._limits.max_body, reservation)
        began = time.monotonic()
        content_type = request.headers.get("Content-Type", "")
        job = parsing.parse_body(request.path, content_type, content, asked.forwarded)
        model = await self._models.resolve(grant, job)
        if model != job.model:
            job = msgspec.structs.replace(job, model=model)
        await self._rate_limits.check(request, grant, options)
        return job, JobLabels(model, options.tenant, began)

    async def _submit_detached(
        self, job: Request, options: JobOptions, grant: Grant, asked: parsing.RequestOptions
    ) -> tuple[str, str]:
        """The id of a new detached job, and the ticket that reads it."""
        if job.model in self._pipelines:
            raise InvalidRequest("A pipeline runs in the gateway, so it cannot be detached")
        if not asked.respond_async and options.keep is not None and options.keep < _MIN_KEEP:
            options = msgspec.structs.replace(options, keep=_MIN_KEEP)
        ticket = self._auth.ticket(options)
        return await self._session.submit(job, options, label=digest(ticket), quota=grant.quota), ticket

    async def _relay(self, relay: Relay, labels: JobLabels) -> web.StreamResponse:
        """Runs the relay, and records how the job ended."""
        source, state = relay.source, "cancelled"
        try:
            response = await relay.run(self._keep_alive.relays)
            state = "done"
            return response
        except FabricError:
            state = "failed"
            raise
        finally:
            if isinstance(relay, ResumableRelay) and source.outcome is None:
                self._monitor.job_detached(source.job_id, labels)
            else:
                self._monitor.job_ended(source, state, labels, relay.first_output)


def _accepted(request: web.Request, job_id: str, ticket: str) -> web.Response:
    path = f"/v1/jobs/{job_id}"
    stream_url = f"{_origin(request)}{path}/stream?ticket={ticket}"
    response = json_response({"id": job_id, "stream_url": stream_url}, 202)
    response.headers.update(job_headers(job_id) | {"Location": path, "Preference-Applied": "respond-async"})
    response.headers.update(request.get(RATE_LIMIT_HEADERS, {}))
    return response


def _origin(request: web.Request) -> str:
    """The scheme and host by which the client came. It chose them, so tell them to nobody else."""
    host = request.headers.get("Host", "")
    if not _HOST.fullmatch(host):
        return url_of(request.get_extra_info("sockname", ("localhost", 80)))
    secure = request.headers.get("X-Forwarded-Proto", "").partition(",")[0].strip().lower() == "https"
    return f"{'https' if secure else 'http'}://{host}"
