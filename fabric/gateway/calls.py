"""The POST routes: each request becomes a job."""

import time
from collections.abc import Mapping

import msgspec

from fabric.bus.api_keys import digest
from fabric.core.session import Session
from fabric.errors import InvalidRequest
from fabric.gateway import parsing
from fabric.gateway.access import Access, Grant
from fabric.gateway.exchange import Exchange
from fabric.gateway.jobs import follow
from fabric.gateway.models import Models
from fabric.gateway.monitor import Monitor
from fabric.gateway.relay import Relay, ResumableRelay
from fabric.gateway.source import Opener, Source
from fabric.jobs import JobOptions, Request

_LEAST_KEEP = 1.0  # seconds, or a quick detached job would be gone before its own request has read it


class Calls:
    def __init__(
        self,
        caller: Session,
        access: Access,
        models: Models,
        pipelines: Mapping[str, Opener],
        monitor: Monitor,
        max_body: int,
    ) -> None:
        self._caller = caller
        self._access = access
        self._models = models
        self._pipelines = pipelines
        self._monitor = monitor
        self._max_body = max_body

    async def post(self, exchange: Exchange, grant: Grant) -> None:
        wishes = parsing.read_headers(exchange.headers)
        detached = wishes.detach or wishes.respond_async
        options = grant.options(wishes.options, detached)
        body = await exchange.body(self._max_body)
        began = time.monotonic()
        content_type = exchange.headers.get("Content-Type", "")
        request = parsing.read_request(exchange.path, content_type, body, wishes.forwarded)
        model = await self._models.resolve(grant, request)
        if model != request.model:
            request = msgspec.structs.replace(request, model=model)
        await self._access.spend(grant)

        source: Source
        if detached:
            if not wishes.respond_async and options.keep is not None and options.keep < _LEAST_KEEP:
                options = msgspec.structs.replace(options, keep=_LEAST_KEEP)
            job_id, ticket = await self._submit(request, options, grant)
            if wishes.respond_async:
                self._monitor.detached(job_id, model, options.tenant)
                return _accepted(exchange, job_id, ticket)
            # Only a repeat of the same request can have events behind it.
            after = exchange.headers.get("Last-Event-ID") if options.idempotency_key else None
            if not (feed := await follow(self._caller, exchange, job_id, after)):
                return None
            source = feed
        elif pipeline := self._pipelines.get(model):
            source = await pipeline(self._caller, request, options, quota=grant.quota)
        else:
            label = digest(self._access.ticket(options)) if options.idempotency_key else ""
            source = await self._caller.call(request, options, label=label, quota=grant.quota)

        relay = (ResumableRelay if detached else Relay)(exchange, source, streamed=request.streamed)
        state = "cancelled"
        try:
            state = "failed" if await relay.run() else "done"
        finally:
            if detached and source.outcome is None:
                self._monitor.detached(source.job_id, model, options.tenant)
            else:
                self._monitor.ended(source, state, model, options.tenant, began, relay.first_output)

    async def _submit(self, request: Request, options: JobOptions, grant: Grant) -> tuple[str, str]:
        """The id of a new detached job, and the secret that reads it."""
        if request.model in self._pipelines:
            raise InvalidRequest("A pipeline runs in the gateway, so it cannot be detached")
        ticket = self._access.ticket(options)
        return await self._caller.submit(request, options, label=digest(ticket), quota=grant.quota), ticket


def _accepted(exchange: Exchange, job_id: str, ticket: str) -> None:
    path = f"/v1/jobs/{job_id}"
    exchange.add_header("X-Fabric-Job-Id", job_id)
    exchange.add_header("Location", path)
    exchange.add_header("Preference-Applied", "respond-async")
    exchange.send_json(202, {"id": job_id, "stream_url": f"{exchange.origin()}{path}/stream?ticket={ticket}"})
