"""Turns many small calls into few large ones, without ever delaying a lone one."""

import asyncio
import collections
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from fabric.errors import BusUnavailable, FabricError

T = TypeVar("T")
R = TypeVar("R")

MAX_ITEMS = 128
MAX_BYTES = 1 << 20


class Batcher(Generic[T, R]):
    """One call is in flight at a time, and whatever arrives meanwhile goes in the next."""

    def __init__(self, send: Callable[[list[T]], Awaitable[Sequence[R | FabricError]]]) -> None:
        """`send` raises an error that is every item's, and returns one that is only some items'."""
        self._send = send
        self._waiting: collections.deque[tuple[T, int, asyncio.Future[R]]] = collections.deque()
        self._sender: asyncio.Task[None] | None = None

    def put(self, item: T, size: int = 0) -> asyncio.Future[R]:
        loop = asyncio.get_running_loop()
        reply: asyncio.Future[R] = loop.create_future()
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
        futures: list[asyncio.Future[R]] = []
        try:
            while self._waiting:
                items: list[T] = []
                futures, total = [], 0
                while self._waiting and len(items) < MAX_ITEMS and total < MAX_BYTES:
                    item, size, future = self._waiting.popleft()
                    items.append(item)
                    futures.append(future)
                    total += size
                try:
                    for future, reply in zip(futures, await self._send(items), strict=True):
                        if future.done():
                            continue
                        if isinstance(reply, FabricError):
                            future.set_exception(reply)
                        else:
                            future.set_result(reply)
                except Exception as error:
                    if isinstance(error, BusUnavailable):  # each later batch would wait as long, and fail too
                        futures += self._take_waiting()
                    for future in futures:
                        if not future.done():
                            future.set_exception(error)
        finally:
            self._sender = None
            for future in [*futures, *self._take_waiting()]:
                future.cancel()

    def _take_waiting(self) -> list[asyncio.Future[R]]:
        waiting, self._waiting = self._waiting, collections.deque()
        return [future for _, _, future in waiting]
