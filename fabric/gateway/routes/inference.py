"""The POST routes: each request becomes a job."""

import asyncio
import re
import time
from collections.abc import Mapping

import msgspec
from aiohttp import web

from fabric import tracing
from fabric.bus.api_keys import digest
from fabric.core.feed import Feed
from fabric.core.session import RemoteCaller, Session
from fabric.errors import FabricError, InvalidRequest, UnknownModel
from fabric.gateway import body, parsing
from fabric.gateway.auth import GRANT, Authenticator, Grant
from fabric.gateway.frame_relay import FrameRelay
from fabric.gateway.keepalive import KeepAlive
from fabric.gateway.limits import Reservation, TenantLimits
from fabric.gateway.monitor import JobLabels, Monitor
from fabric.gateway.openapi import operation
from fabric.gateway.rate_limits import RateLimits
from fabric.gateway.relay import END, Relay, ResumableRelay
from fabric.gateway.responses import RATE_LIMIT_HEADERS, job_headers, json_response
from fabric.gateway.routes.jobs import follow
from fabric.gateway.routes.models import ModelRoutes
from fabric.gateway.routes.sdk import SdkRoutes, caller_id
from fabric.gateway.sockets import url_of
from fabric.gateway.source import SourceFactory
from fabric.jobs import JobOptions, Request
from fabric.protocol.routes import STANDARD
from fabric.sdk import wire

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
        self._tracer = tracing.tracer()

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.post(path, self.submit, expect_handler=body.defer_continue) for path in STANDARD),
            web.post(wire.JOBS, self.submit_to_any_route, expect_handler=body.defer_continue),
            *SdkRoutes(self._session, self._limits, self._models).routes(),
        ]

    async def submit(self, request: web.Request) -> web.StreamResponse:
        return await self._serve(request, parsing.parse_headers(request.headers), None)

    @operation(query=wire.JobQuery, body="*/*", reply=wire.FRAMES)
    async def submit_to_any_route(self, request: web.Request) -> web.StreamResponse:
        """Makes a job for any route that the workers allow, with the body and its Content-Type as they are.

        X-Fabric-Caller must hold a random token, and a repeat adds `X-Fabric-Repeat: true`. The reply is the
        job's output as frames, or with `Prefer: respond-async` a 202 with the id of a detached job.
        """
        asked, query = parsing.parse_headers(request.headers), parsing.parse_query(request, wire.JobQuery)
        if not asked.caller:
            raise InvalidRequest(f"This route needs the header {wire.CALLER}")
        asked.job_options |= parsing.parse_json(query.options, dict[str, str], "`options`")
        if not self._tracer:
            return await self._serve(request, asked, query)
        with self._tracer.server_span(request.path, request.headers) as set_status:
            response = await self._serve(request, asked, query)
            set_status(response.status)
            return response

    async def _serve(
        self, request: web.Request, asked: parsing.RequestOptions, query: wire.JobQuery | None
    ) -> web.StreamResponse:
        grant, detached = request[GRANT], asked.detach or asked.respond_async
        options = grant.options(asked.job_options, detached)
        with Reservation(self._limits, grant.tenant) as reservation:
            content = await body.read(request, self._limits.max_body, reservation)
            began = time.monotonic()
            job, warning = await self._parse_job(request, asked, query, content)
            del content
            labels = JobLabels(job.model or "", options.tenant, began)
            caller = await self._caller(request, asked.caller, asked.repeat) if asked.caller else None
            # A repeat only reads the first try's job, and so is not counted again. One that waits for
            # replicas has to submit, which would make a new job if the first has just been deleted.
            earlier = caller.job if caller and not options.replicas else None
            if pipeline := self._pipelines.get(labels.model):
                # It never joins a job, so another job's key must not get it past a spent budget.
                options = msgspec.structs.replace(options, idempotency_key=None)
            if not earlier:
                await self._rate_limits.check(request, grant, options)

            if detached:
                ticket = self._auth.ticket(options, asked.caller)
                job_id = earlier or await self._submit_detached(job, options, grant, asked, caller, ticket)
                del job  # Redis has the body now
                reservation.release_bytes()
                if asked.respond_async:
                    self._monitor.job_detached(job_id, labels)
                    return _accepted(request, job_id, ticket, warning)
                # Only a repeat of the same request can have events behind it.
                after = request.headers.get("Last-Event-ID") if options.idempotency_key else None
                if after == END:
                    return web.Response(status=204)
                with await follow(self._session, job_id, after) as feed:
                    return await self._relay(ResumableRelay(request, feed), labels)

            if earlier:
                del job
                reservation.release_bytes()
                with await self._session.follow(earlier) as feed:
                    return await self._relay(FrameRelay(request, feed), labels)

            relay = FrameRelay if caller else Relay
            if pipeline:
                async with pipeline(self._session, job, options, quota=grant.quota) as source:
                    return await self._relay(relay(request, source), labels)

            label = digest(self._auth.ticket(options)) if options.idempotency_key else ""
            with await self._session.call(
                job, options, label=label, quota=grant.quota, caller=caller, budgets_checked=True
            ) as feed:
                del job  # the session keeps the body only until the first output, to submit it again
                return await self._relay(relay(request, feed, reservation.release_bytes), labels)

    async def _parse_job(
        self, request: web.Request, asked: parsing.RequestOptions, query: wire.JobQuery | None, content: bytes
    ) -> tuple[Request, str | None]:
        """The job, with its model's full name, and a warning if no worker serves that."""
        content_type = request.headers.get("Content-Type", "")
        if query is None:
            job = parsing.parse_body(request.path, content_type, content, asked.forwarded)
        elif query.route.startswith("/") and (query.route + content_type).isprintable():
            content_type = content_type or "application/octet-stream"
            job = Request(query.route, content, query.model, query.stream, content_type, asked.forwarded)
        else:
            raise InvalidRequest("A route is a path such as /v1/rerank, and a Content-Type is text")
        try:
            model = await self._models.resolve(request[GRANT], job)
        except UnknownModel as error:
            if not (query and query.model and asked.respond_async):
                raise
            return job, f"{error}. The job waits for such a worker."  # as the SDK's `submit` does on Redis
        return (job if model == job.model else msgspec.structs.replace(job, model=model)), None

    async def _caller(self, request: web.Request, token: str, repeat: bool) -> RemoteCaller:
        # A gateway that thaws has requests waiting whose jobs have since run through another. Their clients
        # have hung up, which one turn of the loop shows.
        await asyncio.sleep(0)
        if request.transport is None or request.transport.is_closing():
            raise ConnectionResetError
        caller = caller_id(request[GRANT], token)
        return RemoteCaller(caller, await self._session.job_to_resume(caller) if repeat else None)

    async def _submit_detached(
        self,
        job: Request,
        options: JobOptions,
        grant: Grant,
        asked: parsing.RequestOptions,
        caller: RemoteCaller | None,
        ticket: str,
    ) -> str:
        """The id of a new detached job, which the ticket reads."""
        if job.model in self._pipelines:
            raise InvalidRequest("A pipeline runs in the gateway, so it cannot be detached")
        if not asked.respond_async and options.keep is not None and options.keep < _MIN_KEEP:
            options = msgspec.structs.replace(options, keep=_MIN_KEEP)
        return await self._session.submit(
            job, options, label=digest(ticket), quota=grant.quota, caller=caller, budgets_checked=True
        )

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
            if relay.resumable and isinstance(source, Feed) and source.outcome is None:
                self._monitor.job_detached(source.job_id, labels)
            else:
                self._monitor.job_ended(source, state, labels, relay.first_output)


def _accepted(request: web.Request, job_id: str, ticket: str, warning: str | None) -> web.Response:
    path = f"/v1/jobs/{job_id}"
    stream_url = f"{_origin(request)}{path}/stream?ticket={ticket}"
    response = json_response(wire.Accepted(job_id, stream_url, warning), 202)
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
