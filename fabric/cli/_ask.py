"""Runs the async part of a command, with a session that is open for just that long."""

import asyncio
import getpass
import os
import socket
from collections.abc import Awaitable, Callable
from typing import TypeVar

from fabric.core.operator import Operator
from fabric.core.session import Session
from fabric.text import printable

T = TypeVar("T")


def ask(redis: str | None, operation: Callable[[Session], Awaitable[T]]) -> T:
    async def main() -> T:
        async with Session(redis) as session:
            return await operation(session)

    return asyncio.run(main())


def steer(redis: str | None, operation: Callable[[Operator], Awaitable[T]]) -> T:
    return ask(redis, lambda session: operation(operator(session)))


def operator(session: Session) -> Operator:
    """The audit log has this user's word for who they are. Whoever has a Redis login is trusted."""
    try:
        user = os.environ.get("FABRIC_OPERATOR") or f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # a container may run as a user id that has no name
        user = f"unknown@{socket.gethostname()}"
    return Operator(session, printable(user)[:256])
