"""Runs the async part of a command, with a session that is open for just that long."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from fabric.core.session import Session

T = TypeVar("T")


def ask(redis: str | None, operation: Callable[[Session], Awaitable[T]]) -> T:
    async def main() -> T:
        async with Session(redis) as session:
            return await operation(session)

    return asyncio.run(main())
