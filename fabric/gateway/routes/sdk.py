"""The routes with which the SDK reads jobs and the fleet. `inference.py` has the one that makes a job."""

import contextlib
import hashlib
import re
from typing import Any

import msgspec
from aiohttp import web
from msgspec.structs import replace

from fabric.bus.keys import shard_of
from fabric.core.session import Session
from fabric.errors import JobNotFound
from fabric.fleet import Fleet, Outage, WorkerStatus
from fabric.gateway import body, origins
from fabric.gateway.auth import GRANT, Grant
from fabric.gateway.frame_relay import FrameRelay
from fabric.gateway.limits import Reservation, TenantLimits
from fabric.gateway.openapi import operation
from fabric.gateway.parsing import parse_json, parse_query
from fabric.gateway.responses import json_response
from fabric.gateway.routes.jobs import own_job
from fabric.gateway.routes.models import ModelRoutes
from fabric.jobs import JobStatus, Request
from fabric.sdk import wire

_MAX_JSON = 2**16
_ADDRESS = re.compile(r".+:\d+")  # a worker's default name is its engine's host and port


def caller_id(grant: Grant, token: str) -> str:
    """What stands for a caller's token in Redis. No token gives the same in two tenants."""
    return hashlib.blake2b(msgspec.json.encode((grant.tenant, token)), digest_size=16).hexdigest()


class SdkRoutes:
    def __init__(self, session: Session, limits: TenantLimits, models: ModelRoutes) -> None:
        self._session = session
        self._limits = limits
        self._models = models

    def routes(self) -> list[web.RouteDef]:
        job = wire.JOBS + "/{id}"
        return [
            web.get(job, self.status, allow_head=False),
            web.get(f"{job}/feed", self.feed, allow_head=False),
            web.post(f"{job}/touch", self.touch),
            web.post(f"{job}/cancel", self.cancel, expect_handler=body.defer_continue),
            web.post(wire.LEAVE, self.leave, expect_handler=body.defer_continue),
            web.get(wire.MODEL, self.model, allow_head=False),
            web.get(wire.FLEET, self.fleet, allow_head=False),
        ]

    @operation(reply=JobStatus)
    async def status(self, request: web.Request) -> web.Response:
        """Where a job stands, without its result."""
        return _status_response(await self._job(request))

    @operation(query=wire.FeedQuery, reply=wire.FRAMES)
    async def feed(self, request: web.Request) -> web.StreamResponse:
        """A job's output as frames, from its start or after a cursor."""
        after = parse_query(request, wire.FeedQuery).after
        with Reservation(self._limits, request[GRANT].tenant):
            status = await self._job(request)
            with await self._session.follow(status.id, after) as feed:
                return await FrameRelay(request, feed).run(set())

    @operation(status=204)
    async def touch(self, request: web.Request) -> web.Response:
        """Says that a job's reader is still there, though it is too slow to take more output."""
        await self._session.touch((await self._job(request)).id)
        return web.Response(status=204)

    @operation(body=wire.Cancellation, reply=JobStatus)
    async def cancel(self, request: web.Request) -> web.Response:
        """Cancels a job, with a reason for its readers."""
        reason = (await self._json(request, wire.Cancellation)).reason
        return _status_response(await self._session.cancel((await self._job(request)).id, reason))

    @operation(body=wire.Leaves, status=204)
    async def leave(self, request: web.Request) -> web.Response:
        """Callers leave their attached jobs.

        A job with no other caller is then cancelled, or if it has ended, kept only for its `keep` time.
        """
        grant, leaves = request[GRANT], []
        for leave in await self._json(request, wire.Leaves):
            caller = caller_id(grant, leave.caller)
            if not (job := leave.job or await self._session.job_of(caller)):
                continue
            with contextlib.suppress(JobNotFound):
                shard_of(job)
                if not job.endswith(caller):  # it joined an earlier job, by an idempotency key
                    await own_job(self._session, request, grant, job)
                leaves.append((job, caller))
        await self._session.leave(leaves)
        return web.Response(status=204)

    @operation(query=wire.ModelQuery, reply=str)
    async def model(self, request: web.Request) -> web.Response:
        """The full name of the model that a request would get."""
        query = parse_query(request, wire.ModelQuery)
        return json_response(
            await self._models.resolve(request[GRANT], Request(query.route, b"{}", query.model))
        )

    @operation(reply=Fleet)
    async def fleet(self, request: web.Request) -> web.Response:
        """The live workers, and the models behind each model name.

        A team's key, or a web page, sees only what it may use, and nothing of their engines or their load.
        """
        fleet, grant = await self._session.fleet(), request[GRANT]
        if not (grant.key.admin if grant.key else origins.is_trusted(request)):
            fleet = _seen_by(grant, fleet)
        return json_response(Fleet(workers=fleet.workers, names=fleet.names, models=(), shards=()))

    async def _job(self, request: web.Request) -> JobStatus:
        return await own_job(self._session, request, request[GRANT], request.match_info["id"])

    async def _json(self, request: web.Request, kind: Any) -> Any:
        # It is not counted among the tenant's open requests: one at its limit must be able to end some.
        reservation = Reservation(self._limits, request[GRANT].tenant)
        try:
            return parse_json(await body.read(request, _MAX_JSON, reservation), kind)
        finally:
            reservation.release_bytes()


def _status_response(status: JobStatus) -> web.Response:
    response = json_response(replace(status, label=""))
    response.headers["Cache-Control"] = "no-store"
    return response


def _seen_by(grant: Grant, fleet: Fleet) -> Fleet:
    """A model that the key may use only through a model name goes by that name."""
    names = {name: behind for name, behind in fleet.names.items() if grant.allows(name)}
    required = set(grant.quota.requires if grant.quota else ())
    workers = []
    for worker in fleet.workers:
        models = [model for model in worker.models if grant.allows(model)]
        for name, behind in names.items():
            if any(worker.serves(model) and not grant.allows(model) for model in behind):
                models.append(name)
        if models and required <= set(worker.capabilities):
            workers.append(_public_view(worker, tuple(dict.fromkeys(models))))
    names = {name: (*filter(grant.allows, behind), name) for name, behind in names.items()}
    return replace(fleet, workers=tuple(workers), names=names)


def _public_view(worker: WorkerStatus, models: tuple[str, ...]) -> WorkerStatus:
    """Built from the fields that a team may see, so that a new field is hidden until it is listed here."""
    return WorkerStatus(
        id=worker.id,
        name=worker.id if _ADDRESS.fullmatch(worker.name) else worker.name,
        provider=worker.provider,
        state=worker.state,
        role=worker.role,
        shard=worker.shard,
        version=worker.version,
        script_version=worker.script_version,
        models=models,
        routes=worker.routes,
        capacity=worker.capacity,
        capabilities=tuple(name for name in worker.capabilities if not name.startswith("engine=")),
        context_lengths={model: n for model, n in worker.context_lengths.items() if model in models},
        out_of_service={
            model: Outage("", o.since) for model, o in worker.out_of_service.items() if model in models
        },
        running=0,
        requests=0,
        succeeded=0,
        failed=0,
        mean_seconds=0,
        tokens=0,
        pace=None,
    )
