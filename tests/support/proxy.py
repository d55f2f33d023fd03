"""A TCP proxy that breaks as networks do."""

import asyncio
import contextlib
import threading

from anyio.from_thread import start_blocking_portal

from tests.support.ports import free_port


class Proxy:
    """Stands before a loopback port, on a thread of its own. `url` is for a Redis behind it."""

    def __init__(self, target: int):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._target = target
        self._writers = set()
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._refusing = False
        self._trap = None
        self._stack = contextlib.ExitStack()
        self._portal = self._stack.enter_context(start_blocking_portal())
        self._server = self._portal.call(asyncio.start_server, self._accept, "127.0.0.1", self.port)

    def cut(self, *, refuse=False):
        """Drops every connection. With `refuse`, new ones too, until `mend`."""
        self._refusing = refuse
        self._portal.call(self._drop_all)

    def blackhole(self):
        """Connections stay open, but nothing passes either way until `mend`."""
        self._portal.call(self._flowing.clear)

    def mend(self):
        self._refusing = False
        self._portal.call(self._flowing.set)

    def swallow_reply(self, to: bytes = b"", *, hang_up=True) -> threading.Event:
        """The next request that holds `to` arrives, but its reply is lost, with the connection or alone.

        The event is set once that has happened.
        """
        swallowed = threading.Event()
        self._trap = (to, swallowed, hang_up)
        return swallowed

    def close(self):
        self._portal.call(self._server.close)
        self.cut(refuse=True)
        self._stack.close()

    def _drop_all(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _accept(self, requests, to_client):
        swallowed = hang_up = None

        def watch(request):
            nonlocal swallowed, hang_up
            if self._trap and self._trap[0] in request:
                (_, swallowed, hang_up), self._trap = self._trap, None
            return request

        def spring(reply):
            # After NOSCRIPT nothing has run yet: the reply worth losing is the one to the repeat.
            if not swallowed or reply.startswith(b"-NOSCRIPT"):
                return reply
            swallowed.set()
            if hang_up:
                raise ConnectionResetError
            return b""

        # asyncio 3.11 logs an error for a handler that ends cancelled.
        with contextlib.suppress(OSError, asyncio.CancelledError), self._holding(to_client):
            if not self._refusing:
                replies, to_server = await asyncio.open_connection("127.0.0.1", self._target)
                with self._holding(to_server):
                    await asyncio.gather(
                        self._pump(requests, to_server, watch), self._pump(replies, to_client, spring)
                    )

    @contextlib.contextmanager
    def _holding(self, writer):
        self._writers.add(writer)
        try:
            yield
        finally:
            self._writers.remove(writer)
            writer.close()

    async def _pump(self, reader, writer, sift):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                await self._flowing.wait()
                writer.write(sift(data))
                await writer.drain()
            await self._flowing.wait()
