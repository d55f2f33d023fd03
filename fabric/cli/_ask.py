"""How a command puts one question to the fabric."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from fabric.client.caller import Caller

T = TypeVar("T")


def ask(redis: str | None, question: Callable[[Caller], Awaitable[T]]) -> T:
    async def main() -> T:
        async with Caller(redis) as caller:
            return await question(caller)

    return asyncio.run(main())
