"""The /v1/jobs routes: look at, follow or cancel a job through any gateway."""

import msgspec
from aiohttp import web

from fabric.core.feed import Feed
from fabric.core.session import Session
from fabric.errors import InvalidRequest, JobNotFound
from fabric.gateway.auth import GRANT, Authenticator, Grant, ticket_matches
from fabric.gateway.keepalive import KeepAlive
from fabric.gateway.limits import Reservation, TenantLimits
from fabric.gateway.relay import END, ResumableRelay
from fabric.gateway.responses import job_headers, json_response
from fabric.jobs import JobStatus
from fabric.protocol import sse
from fabric.protocol.apis import api_for
from fabric.protocol.json import dumps, loads

# The same for another tenant's job as for none.
_NOT_FOUND = "There is no such job. A finished one is kept only for its `keep` time"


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

    async def show(self, request: web.Request) -> web.Response:
        with Reservation(self._limits, request[GRANT].tenant):
            status = await self._status(request)
            _check_owner(request, request[GRANT], status)
            if status.state != "done":
                return _status_response(status)
            with await self._session.follow(status.id) as feed:
                return _status_response(status, **await _result(feed))

    async def cancel(self, request: web.Request) -> web.Response:
        status = await self._status(request)
        _check_owner(request, request[GRANT], status)
        return _status_response(await self._session.cancel(status.id, "Cancelled over HTTP"))

    async def stream(self, request: web.Request) -> web.StreamResponse:
        """The one route that the job's own ticket opens as well as a key does."""
        ticket = request.query.get("ticket")
        status = await self._status(request) if ticket else None
        if not (ticket and status and ticket_matches(ticket, status.label)):
            grant = await self._auth.authenticate(request.headers)
            status = status or await self._status(request)
            _check_owner(request, grant, status)

        after = request.headers.get("Last-Event-ID")
        if after == END:
            return web.Response(status=204)
        with (
            Reservation(self._limits, status.tenant if self._auth.required else None),
            await follow(self._session, status.id, after) as feed,
        ):
            return await ResumableRelay(request, feed).run(self._keep_alive.relays)

    async def _status(self, request: web.Request) -> JobStatus:
        try:
            return await self._session.status(request.match_info["id"])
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
    fields: dict[str, object] = msgspec.structs.asdict(status)
    del fields["label"], fields["code"], fields["reason"]
    if status.code:
        fields["error"] = {"message": status.reason, "code": status.code}
    response = json_response(fields | more)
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
