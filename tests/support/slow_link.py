"""A loopback proxy that behaves like a slow link to a far Redis."""

import asyncio
import contextlib
import time

from anyio.from_thread import start_blocking_portal

from tests.support.ports import free_port

_SEGMENT = 64 << 10
_WINDOW = 4 << 20  # what one connection may have in flight: Linux's largest send buffer


class _Direction:
    """One first-in, first-out queue that all connections share, as at a router with a deep buffer."""

    def __init__(self, bytes_per_second, delay):
        self._rate, self._delay = bytes_per_second, delay
        self._free_at = 0.0

    async def carry(self, reader, writer):
        in_flight = asyncio.Queue(_WINDOW // _SEGMENT)

        async def send():
            while data := await reader.read(_SEGMENT):
                self._free_at = max(self._free_at, time.monotonic()) + len(data) / self._rate
                await in_flight.put((self._free_at + self._delay, data))
            await in_flight.put(None)

        async def arrive():
            while segment := await in_flight.get():
                await asyncio.sleep(segment[0] - time.monotonic())
                writer.write(segment[1])
                await writer.drain()
            writer.close()

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(send())
            tasks.create_task(arrive())


class SlowLink:
    """Stands before a loopback port, on a thread of its own. `delay` is one way, in seconds."""

    def __init__(self, target: int, *, megabits=100.0, delay=0.05):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._target = target
        self._up, self._down = (_Direction(megabits * 1e6 / 8, delay) for _ in range(2))
        self._stack = contextlib.ExitStack()
        self._portal = self._stack.enter_context(start_blocking_portal())
        self._server = self._portal.call(asyncio.start_server, self._accept, "127.0.0.1", self.port)

    def close(self):
        self._portal.call(self._server.close)
        self._stack.close()

    async def _accept(self, requests, to_client):
        # asyncio 3.11 logs an error for a handler that ends cancelled.
        ends = contextlib.suppress(OSError, ExceptionGroup, asyncio.CancelledError)
        with ends, contextlib.closing(to_client):
            replies, to_server = await asyncio.open_connection("127.0.0.1", self._target)
            with contextlib.closing(to_server):
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._up.carry(requests, to_server))
                    tasks.create_task(self._down.carry(replies, to_client))
