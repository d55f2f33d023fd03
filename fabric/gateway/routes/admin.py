"""Serves `Admin`: all of it under /admin/v1 to admin keys, and a tenant's own part under /v1/account."""

from collections.abc import Callable
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Struct

from fabric.bus.api_keys import ApiKey
from fabric.config import Tenant
from fabric.core import reports
from fabric.core.admin import Admin
from fabric.core.endpoints import ACCOUNT_PATH, ADMIN_PATH, Endpoint, endpoints
from fabric.core.reports import Spent, UsageFilter
from fabric.core.session import Session
from fabric.gateway import body, origins
from fabric.gateway.auth import GRANT, Authenticator
from fabric.gateway.errors import Forbidden
from fabric.gateway.limits import Reservation, TenantLimits
from fabric.gateway.openapi import operation
from fabric.gateway.parsing import parse_json, parse_query
from fabric.gateway.reply_cache import ReplyCache
from fabric.gateway.responses import bytes_response, json_response

Admit = Callable[[web.Request], Admin]

_MAX_BODY = 4 << 20
_COMPRESS_FROM = 64 << 10


class Account(Struct, kw_only=True):
    """Who is calling. On a fabric with no keys, `key` is null and `admin` is true."""

    admin: bool
    key: ApiKey | None = None
    key_spent: Spent | None = None
    tenant_limits: Tenant | None = None
    tenant_spent: Spent | None = None


class AdminRoutes:
    def __init__(self, session: Session, auth: Authenticator, limits: TenantLimits) -> None:
        self._session, self._auth, self._limits = session, auth, limits
        self._admin, self._cache = Admin(session), ReplyCache()

    def routes(self) -> list[web.RouteDef]:
        routes = [web.get(ACCOUNT_PATH, self.account, allow_head=False)]
        for prefix, admit in ((ADMIN_PATH, self._as_admin), (ACCOUNT_PATH, self._as_tenant)):
            routes.append(web.get(f"{prefix}/usage.csv", self._usage_csv(admit), allow_head=False))
            for each in endpoints(Admin):
                if prefix == ADMIN_PATH or each.for_teams:
                    path = prefix + each.path.replace("{name}", "{name:.+}")  # a name may have slashes
                    options = {"allow_head": False} if each.method == "GET" else {}
                    handler = self._handler(each, admit)
                    routes.append(
                        web.route(each.method, path, handler, expect_handler=body.defer_continue, **options)
                    )
        return routes

    @operation(reply=Account)
    async def account(self, request: web.Request) -> web.Response:
        """The caller's key and its tenant's limits, with the tokens that count against their budgets."""
        grant = request[GRANT]
        if (key := grant.key) is None:
            origins.check(request, has_key=False)
            return _private(json_response(Account(admin=True)))
        account = Account(
            admin=key.admin,
            key=key,
            key_spent=(await reports.spent(self._session, "key", [key.name]))[key.name],
            tenant_limits=grant.tenant_limits,
            tenant_spent=(await reports.spent(self._session, "tenant", [key.tenant]))[key.tenant],
        )
        return _private(json_response(account))

    def _as_admin(self, request: web.Request) -> Admin:
        key = request[GRANT].key
        origins.check(request, has_key=key is not None)
        if key and not key.admin:
            raise Forbidden("This route needs a key that was made with --admin")
        return self._admin.acting_as(f"key {key.name}" if key else f"no key, from {request.remote}")

    def _as_tenant(self, request: web.Request) -> Admin:
        key = request[GRANT].key
        return self._admin.acting_as(f"key {key.name}", key.tenant) if key else self._as_admin(request)

    def _handler(self, endpoint: Endpoint, admit: Admit) -> Handler:
        query, content, reply = map(endpoint.types.get, ("query", "body", "return"))

        @operation(query=query, body=endpoint.schema or content, reply=reply, status=200 if reply else 204)
        async def handle(request: web.Request) -> web.Response:
            admin, arguments = admit(request), dict[str, Any](request.match_info)

            async def call() -> bytes:
                return msgspec.json.encode(await endpoint.function(admin, **arguments))

            with Reservation(self._limits, tenant := request[GRANT].tenant) as reservation:
                if query:
                    arguments["query"] = parse_query(request, query)
                if content:
                    arguments["body"] = parse_json(await body.read(request, _MAX_BODY, reservation), content)
                if endpoint.method == "GET":
                    scope = tenant if request.path.startswith(ACCOUNT_PATH) else None
                    result = await self._cache.get((scope, request.raw_path), request.headers, call)
                else:
                    result = await call()
                    self._changed(endpoint)
            return _private(bytes_response(result, "application/json")) if reply else web.Response(status=204)

        handle.__doc__ = endpoint.function.__doc__
        return handle

    def _changed(self, endpoint: Endpoint) -> None:
        """Whoever makes a change through this gateway expects to see it at once."""
        self._cache.clear()
        if endpoint.path.startswith("/keys"):
            self._auth.expire_cache()

    def _usage_csv(self, admit: Admit) -> Handler:
        @operation(query=UsageFilter, reply="text/csv")
        async def handle(request: web.Request) -> web.Response:
            """The usage, for a spreadsheet."""
            admin, query = admit(request), parse_query(request, UsageFilter)
            text = reports.usage_csv(await admin.usage(query), query.by)
            return _private(bytes_response(text.encode("utf-8-sig"), "text/csv; charset=utf-8"))

        return handle


def _private(response: web.Response) -> web.Response:
    response.headers.update({"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"})
    if (response.content_length or 0) >= _COMPRESS_FROM:
        response.enable_compression()
    return response
