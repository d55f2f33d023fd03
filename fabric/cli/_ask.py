"""How a command puts one question to the fabric."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from fabric.core.session import Session

T = TypeVar("T")


def ask(redis: str | None, question: Callable[[Session], Awaitable[T]]) -> T:
    async def main() -> T:
        async with Session(redis) as caller:
            return await question(caller)

    return asyncio.run(main())
