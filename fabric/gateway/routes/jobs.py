"""The /v1/jobs routes: look at, follow or cancel a job through any gateway."""

from typing import Any

import msgspec
from aiohttp import web
from msgspec import UNSET, Struct, UnsetType

from fabric.core.feed import Feed
from fabric.core.session import Session
from fabric.errors import InvalidRequest, JobNotFound
from fabric.gateway.auth import GRANT, Authenticator, Grant, ticket_matches
from fabric.gateway.keepalive import KeepAlive
from fabric.gateway.limits import Reservation, TenantLimits
from fabric.gateway.openapi import operation
from fabric.gateway.relay import END, ResumableRelay
from fabric.gateway.responses import job_headers, json_response
from fabric.jobs import JobStatus
from fabric.protocol import sse
from fabric.protocol.apis import api_for
from fabric.protocol.json import dumps, loads

# The same for another tenant's job as for none.
_NOT_FOUND = "There is no such job. A finished one is kept only for its `keep` time"


class JobError(Struct):
    message: str | None
    code: str


class StreamQuery(Struct):
    ticket: str | None = None


_SHOWN = [
    field for field in msgspec.structs.fields(JobStatus) if field.name not in ("label", "code", "reason")
]
JobView = msgspec.defstruct(
    "JobView",
    [
        *((field.name, field.type) for field in _SHOWN),
        ("error", JobError | UnsetType, UNSET),
        ("content_type", str | UnsetType, UNSET),
        ("result", Any, UNSET),
    ],
    module=__name__,
)


class JobRoutes:
    def __init__(
        self, session: Session, auth: Authenticator, limits: TenantLimits, keep_alive: KeepAlive
    ) -> None:
        self._session = session
        self._auth = auth
        self._limits = limits
        self._keep_alive = keep_alive

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/jobs/{id}", self.show, allow_head=False),
            web.delete("/v1/jobs/{id}", self.cancel),
            web.get("/v1/jobs/{id}/stream", self.stream, allow_head=False),
        ]

    @operation(reply=JobView)
    async def show(self, request: web.Request) -> web.Response:
        """Shows a job's state and history, and the result of one that is done."""
        with Reservation(self._limits, request[GRANT].tenant):
            status = await own_job(self._session, request, request[GRANT], request.match_info["id"])
            if status.state != "done":
                return _status_response(status)
            with await self._session.follow(status.id) as feed:
                return _status_response(status, **await _result(feed))

    @operation(reply=JobView)
    async def cancel(self, request: web.Request) -> web.Response:
        """Cancels a job, unless it has ended."""
        status = await own_job(self._session, request, request[GRANT], request.match_info["id"])
        return _status_response(await self._session.cancel(status.id, "Cancelled over HTTP"))

    @operation(query=StreamQuery, reply=sse.CONTENT_TYPE)
    async def stream(self, request: web.Request) -> web.StreamResponse:
        """Sends a job's output, from its start or after the event that Last-Event-ID names.

        The ticket in a job's `stream_url` opens it as well as a key does. It is a 204 when nothing is left.
        """
        job_id, ticket = request.match_info["id"], request.query.get("ticket")
        status = await _status(self._session, job_id) if ticket else None
        if not (ticket and status and ticket_matches(ticket, status.label)):
            grant = await self._auth.authenticate(request.headers)
            status = status or await _status(self._session, job_id)
            _check_owner(request, grant, status)

        after = request.headers.get("Last-Event-ID")
        if after == END:
            return web.Response(status=204)
        with (
            Reservation(self._limits, status.tenant if self._auth.required else None),
            await follow(self._session, status.id, after) as feed,
        ):
            return await ResumableRelay(request, feed).run(self._keep_alive.relays)


async def own_job(session: Session, request: web.Request, grant: Grant, job_id: str) -> JobStatus:
    """The status of a job of the request's tenant."""
    status = await _status(session, job_id)
    _check_owner(request, grant, status)
    return status


async def _status(session: Session, job_id: str) -> JobStatus:
    try:
        return await session.status(job_id)
    except JobNotFound:
        raise JobNotFound(_NOT_FOUND) from None


async def follow(session: Session, job_id: str, last_event_id: str | None) -> Feed:
    """The job's output after the event with this id, or from its start."""
    try:
        return await session.follow(job_id, last_event_id or None)
    except InvalidRequest:
        raise InvalidRequest("Last-Event-ID is not the id of an event") from None


def _check_owner(request: web.Request, grant: Grant, status: JobStatus) -> None:
    if (grant.tenant or request.headers.get("X-Fabric-Tenant")) not in (None, status.tenant):
        raise JobNotFound(_NOT_FOUND)


def _status_response(status: JobStatus, **more: object) -> web.Response:
    fields = {field.name: getattr(status, field.name) for field in _SHOWN}
    error = JobError(status.reason, status.code) if status.code else UNSET
    response = json_response(JobView(**fields, error=error, **more))
    response.headers.update(job_headers(status.id) | {"Cache-Control": "no-store"})
    return response


async def _result(feed: Feed) -> dict[str, object]:
    """A finished job's reply, with a stream folded into the unary shape.

    `result` is None for a reply that JSON cannot hold, such as audio.
    """
    piece = await feed.read()
    content_type = feed.head.content_type if feed.head else ""
    if piece is None or not (content_type.startswith("text/") or "json" in content_type):
        return {"content_type": content_type, "result": None}
    parts = [piece.data]
    while piece := await feed.read():
        parts.append(piece.data)
    return {"content_type": content_type, "result": _as_json(feed.route, content_type, b"".join(parts))}


def _as_json(route: str, content_type: str, output: bytes) -> object:
    try:
        if sse.is_stream(content_type):
            return msgspec.Raw(dumps(api_for(route).fold(output)))
        if "json" in content_type:
            return msgspec.Raw(dumps(loads(output)))
    except ValueError:  # an engine's output may have any shape
        return None
    return output.decode(errors="replace")
