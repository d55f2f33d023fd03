"""Proxies that cut an engine's stream after a given number of events."""

import asyncio
import contextlib
import threading
from urllib.parse import urlsplit

from anyio.from_thread import start_blocking_portal


class Cutter:
    """`cut_when` is given each event of a reply, and the connection is dropped at the first it accepts.

    It runs on the test's own event loop.
    """

    def __init__(self, url):
        self._port = urlsplit(url).port
        self._tasks = set()
        self.cut_when = None

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks)

    def cut_after(self, count, marker):
        """Cuts the next stream once `count` events that hold `marker` have passed."""
        seen = 0

        def cut_when(event):
            nonlocal seen
            seen += marker in event
            return seen > count

        self.cut_when = cut_when

    async def _serve(self, requests, client):
        self._tasks.add(asyncio.current_task())
        try:
            replies, engine = await asyncio.open_connection("127.0.0.1", self._port)
        except (OSError, asyncio.CancelledError):
            return client.close()
        with (
            contextlib.closing(client),
            contextlib.closing(engine),
            contextlib.suppress(asyncio.CancelledError),
        ):
            pumps = [
                asyncio.create_task(self._pump(*ends, client))
                for ends in ((requests, engine, False), (replies, client, True))
            ]
            try:
                await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for pump in pumps:
                    pump.cancel()

    async def _pump(self, reader, writer, is_reply, connection):
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                for line in data.splitlines(keepends=True):
                    if await self._cuts(line, connection, is_reply):
                        return
                    writer.write(line)

    async def _cuts(self, line, connection, is_reply):
        if cuts := bool(is_reply and self.cut_when and line.startswith(b"data:") and self.cut_when(line)):
            self.cut_when = None
        return cuts


class Gate(Cutter):
    """Keeps an answer from ending before its engine is killed, however quick the engine is.

    The stream that holds `marker` waits for `open` after `events` events. What the engine sent before it
    died then follows, but never a finish reason. Later streams pass. The gate has a thread of its own.
    """

    def __init__(self, url, marker, events):
        super().__init__(url)
        self._marker, self._left, self._opened = marker, events, threading.Event()
        self._held = None  # that stream's connection
        with contextlib.ExitStack() as stack:
            portal = stack.enter_context(start_blocking_portal())
            stack.enter_context(portal.wrap_async_context_manager(self))
            self.close = stack.pop_all().close

    def open(self):
        self._opened.set()

    async def _cuts(self, line, connection, is_reply):
        if not (is_reply or self._opened.is_set()) and self._marker in line:
            self._held = connection
        if not (is_reply and connection is self._held and line.startswith(b"data:")):
            return False
        self._left -= 1
        while self._left < 0 and not self._opened.is_set():
            await asyncio.sleep(0.01)
        return b'"finish_reason":"' in line
