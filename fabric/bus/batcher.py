"""Turns many small calls into few large ones, without ever delaying a lone one."""

import asyncio
import collections
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item")
Reply = TypeVar("Reply")

MAX_ITEMS = 128
MAX_BYTES = 1 << 20


class Batcher(Generic[Item, Reply]):
    """One call is in flight at a time, and whatever arrives meanwhile goes in the next."""

    def __init__(self, send: Callable[[list[Item]], Awaitable[Sequence[Reply]]]) -> None:
        self._send = send
        self._waiting: collections.deque[tuple[Item, int, asyncio.Future[Reply]]] = collections.deque()
        self._sender: asyncio.Task[None] | None = None

    def put(self, item: Item, size: int = 0) -> asyncio.Future[Reply]:
        loop = asyncio.get_running_loop()
        reply: asyncio.Future[Reply] = loop.create_future()
        self._waiting.append((item, size, reply))
        self._sender = self._sender or loop.create_task(self._send_all())
        return reply

    async def settle(self) -> None:
        """Waits until all that was put has been sent and answered."""
        while self._sender:
            await asyncio.wait([self._sender])

    def close(self) -> None:
        if self._sender:
            self._sender.cancel()

    async def _send_all(self) -> None:
        futures: list[asyncio.Future[Reply]] = []
        try:
            while self._waiting:
                items: list[Item] = []
                futures, total = [], 0
                while self._waiting and len(items) < MAX_ITEMS and total < MAX_BYTES:
                    item, size, future = self._waiting.popleft()
                    items.append(item)
                    futures.append(future)
                    total += size
                try:
                    replies = await self._send(items)
                except Exception as error:
                    # Those still waiting would each take as long to meet the same end.
                    for future in [*futures, *self._take_waiting()]:
                        if not future.done():
                            future.set_exception(error)
                else:
                    for future, reply in zip(futures, replies, strict=True):
                        if not future.done():
                            future.set_result(reply)
        finally:
            self._sender = None
            for future in [*futures, *self._take_waiting()]:
                future.cancel()

    def _take_waiting(self) -> list[asyncio.Future[Reply]]:
        waiting, self._waiting = self._waiting, collections.deque()
        return [future for _, _, future in waiting]
