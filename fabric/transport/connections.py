"""The I/O under an exchange, which is written once for the blocking and the async clients."""

import asyncio
import threading
import time
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeAlias, TypeVar, cast

import anyio
import httpx2

T = TypeVar("T")
WeakAction: TypeAlias = weakref.WeakMethod[Callable[[], Coroutine[Any, Any, None]]]


class Io(Protocol):
    """One connection at a time, blocking or async."""

    async def send(self, request: httpx2.Request) -> httpx2.Response: ...

    async def receive(self) -> bytes:
        """More of the last response's body, or nothing at its end."""

    async def hang_up(self) -> None: ...

    async def sleep(self, seconds: float) -> None: ...

    def another(self) -> "Io":
        """For a second connection at the same time."""

    def repeat(self, action: WeakAction, seconds: float) -> Callable[[], object]:
        """Runs it in the background at this interval while its object lives. Returns what stops that."""


class AsyncIo:
    def __init__(self, transport: httpx2.AsyncBaseTransport) -> None:
        self._transport = transport

    async def send(self, request: httpx2.Request) -> httpx2.Response:
        self._response = await self._transport.handle_async_request(request)
        self._chunks = self._response.aiter_bytes()
        return self._response

    async def receive(self) -> bytes:
        return await anext(self._chunks, b"")

    async def hang_up(self) -> None:
        await self._response.aclose()

    async def sleep(self, seconds: float) -> None:
        await anyio.sleep(seconds)

    def another(self) -> Io:
        return AsyncIo(self._transport)

    def repeat(self, action: WeakAction, seconds: float) -> Callable[[], object]:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:  # Trio has no task that outlives the call that starts it
            return lambda: None

        async def keep_on() -> None:
            await asyncio.sleep(seconds)
            while await _act(action):
                await asyncio.sleep(seconds)

        return loop.create_task(keep_on()).cancel


class BlockingIo:
    """Its coroutines block and never suspend, so `run` needs no event loop for an exchange."""

    def __init__(self, transport: httpx2.BaseTransport) -> None:
        self._transport = transport

    async def send(self, request: httpx2.Request) -> httpx2.Response:
        self._response = self._transport.handle_request(request)
        self._chunks = self._response.iter_bytes()
        return self._response

    async def receive(self) -> bytes:
        return next(self._chunks, b"")

    async def hang_up(self) -> None:
        self._response.close()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def another(self) -> Io:
        return BlockingIo(self._transport)

    def repeat(self, action: WeakAction, seconds: float) -> Callable[[], object]:
        stopped = threading.Event()

        def keep_on() -> None:
            while not stopped.wait(seconds) and run(_act(action)):
                pass

        threading.Thread(target=keep_on, name="fabric-transport", daemon=True).start()
        return stopped.set


async def _act(action: WeakAction) -> bool:
    """False if its object is gone."""
    if method := action():
        await method()
    return method is not None


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    raise AssertionError("blocking I/O does not suspend")
