"""Runs the async part of a command, on Redis or through a gateway, with a connection for just that long."""

import asyncio
import getpass
import os
import socket
from collections.abc import Awaitable, Callable
from typing import TypeVar

from fabric.core.admin import Admin
from fabric.core.session import Session
from fabric.text import printable

T = TypeVar("T")


def ask(urls: list[str] | None, redis: str | None, operation: Callable[[Admin], Awaitable[T]]) -> T:
    if not urls:
        return on_redis(redis, lambda session: operation(Admin(session, operator_name())))

    async def through_gateway() -> T:
        from fabric.sdk.admin import remote_admin
        from fabric.sdk.gateways import Gateways

        async with Gateways(urls) as gateways:
            return await operation(remote_admin(gateways))

    return asyncio.run(through_gateway())


def on_redis(redis: str | None, operation: Callable[[Session], Awaitable[T]]) -> T:
    async def main() -> T:
        async with Session(redis) as session:
            return await operation(session)

    return asyncio.run(main())


def operator_name() -> str:
    """The audit log has this user's word for who they are. Whoever has a Redis login is trusted."""
    try:
        user = os.environ.get("FABRIC_OPERATOR") or f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # a container may run as a user id that has no name
        user = f"unknown@{socket.gethostname()}"
    return printable(user)[:256]
