"""The /admin/v1 routes, with which an admin key looks at the fleet and steers it."""

import msgspec
from aiohttp import web

from fabric.core import reports
from fabric.core.operator import Operator
from fabric.core.session import Session
from fabric.errors import InvalidRequest
from fabric.gateway import body
from fabric.gateway.auth import GRANT
from fabric.gateway.errors import Forbidden
from fabric.gateway.limits import Reservation, TenantLimits
from fabric.gateway.responses import json_response

_MAX_BODY = 64 << 10


class AdminRoutes:
    def __init__(self, session: Session, limits: TenantLimits) -> None:
        self._session, self._limits = session, limits

    async def status(self, request: web.Request) -> web.Response:
        _admit(request)
        return json_response(await self._session.fleet())

    async def job(self, request: web.Request) -> web.Response:
        _admit(request)
        return json_response(await reports.explain(self._session, request.match_info["id"]))

    async def drain(self, request: web.Request) -> web.Response:
        """PUT drains a worker, and DELETE puts it back in service."""
        operator = Operator(self._session, _admit(request))
        await operator.drain(request.match_info["name"], undo=request.method == "DELETE")
        return web.Response(status=204)

    async def set_model(self, request: web.Request) -> web.Response:
        operator = Operator(self._session, _admit(request))
        with Reservation(self._limits, request[GRANT].tenant) as reservation:
            content = await body.read(request, _MAX_BODY, reservation)
        try:
            values = msgspec.json.decode(content, type=dict[str, object])
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"Bad JSON in the request's body: {error}") from None
        await operator.set("models", request.match_info["name"], values)
        return web.Response(status=204)

    async def remove_model(self, request: web.Request) -> web.Response:
        await Operator(self._session, _admit(request)).remove_model(request.match_info["name"])
        return web.Response(status=204)


def _admit(request: web.Request) -> str:
    """Who the caller is, for the audit log. Raises unless they may use these routes."""
    # A gateway with no keys trusts whoever reaches it, and any page that its user opens could.
    if "Origin" in request.headers or "Sec-Fetch-Site" in request.headers:
        raise Forbidden("A web page cannot use the admin routes")
    if (key := request[GRANT].key) is None:
        return f"no key, from {request.remote}"
    if not key.admin:
        raise Forbidden("This route needs a key that was made with --admin")
    return f"key {key.name}"
