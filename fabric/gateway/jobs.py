"""The /v1/jobs routes: look at, follow or cancel a job through any gateway."""

import msgspec

from fabric.core.feed import Feed
from fabric.core.session import Session
from fabric.errors import InvalidRequest, JobNotFound
from fabric.gateway import results
from fabric.gateway.access import Access, Grant, opens
from fabric.gateway.exchange import Exchange
from fabric.gateway.relay import END, ResumableRelay
from fabric.jobs import JobStatus


class Jobs:
    def __init__(self, caller: Session, access: Access) -> None:
        self._caller = caller
        self._access = access

    async def show(self, exchange: Exchange, grant: Grant, job_id: str) -> None:
        status = await self._owned(exchange, grant, job_id)
        shown = _shown(status)
        if status.state == "done":
            with await self._caller.follow(job_id) as feed:
                shown |= await results.collect(feed)
        _send(exchange, status.id, shown)

    async def cancel(self, exchange: Exchange, grant: Grant, job_id: str) -> None:
        await self._owned(exchange, grant, job_id)
        status = await self._caller.cancel(job_id, "Cancelled over HTTP")
        _send(exchange, status.id, _shown(status))

    async def stream(self, exchange: Exchange, job_id: str) -> None:
        """The one route that the job's own secret opens as well as a key does."""
        ticket = exchange.query("ticket")
        status = await self._status(job_id) if ticket else None
        if ticket and status is None:
            raise _not_found()
        if not (ticket and status and opens(ticket, status.label)):
            status = await self._owned(exchange, await self._access.admit(exchange.headers), job_id)
        exchange.route = status.route
        if feed := await follow(self._caller, exchange, status.id, exchange.headers.get("Last-Event-ID")):
            await ResumableRelay(exchange, feed, streamed=status.streamed).run()

    async def _owned(self, exchange: Exchange, grant: Grant, job_id: str) -> JobStatus:
        tenant = grant.key.tenant if grant.key else exchange.headers.get("X-Fabric-Tenant")
        status = await self._status(job_id)
        if status is None or tenant not in (None, status.tenant):
            raise _not_found()
        return status

    async def _status(self, job_id: str) -> JobStatus | None:
        try:
            return await self._caller.status(job_id)
        except JobNotFound:
            return None


async def follow(caller: Session, exchange: Exchange, job_id: str, after: str | None) -> Feed | None:
    """The job's output after an event's id. If that event was the last, answers 204 and gives None."""
    if after == END:
        exchange.send(204)
        return None
    try:
        return await caller.follow(job_id, after or None)
    except InvalidRequest:
        raise InvalidRequest("Last-Event-ID is not the id of an event") from None


def _shown(status: JobStatus) -> dict[str, object]:
    shown: dict[str, object] = msgspec.structs.asdict(status)
    del shown["label"], shown["code"], shown["reason"]
    if status.code:
        shown["error"] = {"message": status.reason, "code": status.code}
    return shown


def _send(exchange: Exchange, job_id: str, shown: dict[str, object]) -> None:
    exchange.add_header("X-Fabric-Job-Id", job_id)
    exchange.add_header("Cache-Control", "no-store")
    exchange.send_json(200, shown)


def _not_found() -> JobNotFound:
    """The same for another tenant's job as for none."""
    return JobNotFound("There is no such job. A finished one is kept only for its `keep` time")
