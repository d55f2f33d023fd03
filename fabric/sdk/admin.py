"""`Admin` through a gateway: each of its methods becomes a call of the route that it declares."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, cast

import msgspec

from fabric.core.admin import Admin
from fabric.core.endpoints import ACCOUNT_PATH, ADMIN_PATH, Endpoint
from fabric.errors import InvalidRequest
from fabric.sdk.gateways import CONNECT_TIMEOUT, Gateways, Unanswered, segment


def remote_admin(gateways: Gateways) -> Admin:
    return cast(Admin, _RemoteAdmin(gateways))


class _RemoteAdmin:
    def __init__(self, gateways: Gateways) -> None:
        self._gateways = gateways
        self._is_admin: bool | None = None

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        endpoint: Endpoint = getattr(Admin, name).endpoint

        async def call(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(endpoint.function).bind(self, *args, **kwargs).arguments
            names = {name: segment(value) for name, value in given.items() if isinstance(value, str)}
            if not {"", ".", ".."}.isdisjoint(names.values()):
                raise InvalidRequest(
                    "A name that is empty, `.` or `..` cannot be part of a URL. Use --redis."
                )
            path = await self._prefix(endpoint) + endpoint.path.format_map(names)
            try:
                return await self._gateways.call(
                    endpoint.method,
                    path,
                    query=msgspec.to_builtins(given.get("query")),
                    json=given.get("body"),
                    reply=endpoint.types["return"],
                )
            except Unanswered as error:
                if endpoint.method == "GET":
                    raise
                raise Unanswered(
                    f"{error}. It is not known whether the change took effect: see `fabric audit`."
                ) from None

        return call

    async def _prefix(self, endpoint: Endpoint) -> str:
        """A team's key gets its own tenant's jobs and usage.

        This quick question also passes over a frozen gateway, before a call that may be slow or unrepeatable.
        """
        if self._is_admin is None and (endpoint.for_teams or self._gateways.urls[1:]):
            self._is_admin = (await self._gateways.call("GET", ACCOUNT_PATH, timeout=CONNECT_TIMEOUT))[
                "admin"
            ]
        return ACCOUNT_PATH if endpoint.for_teams and not self._is_admin else ADMIN_PATH
