"""A proxy that cuts an engine's streams after a given number of events, on the test's own event loop."""

import asyncio
import contextlib
from urllib.parse import urlsplit


class Cutter:
    """`cut_when` is given each event of a reply, and the connection is dropped at the first it accepts."""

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
        replies, engine = await asyncio.open_connection("127.0.0.1", self._port)
        with (
            contextlib.closing(client),
            contextlib.closing(engine),
            contextlib.suppress(asyncio.CancelledError),
        ):
            pumps = [
                asyncio.create_task(self._pump(*ends))
                for ends in ((requests, engine, False), (replies, client, True))
            ]
            try:
                await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for pump in pumps:
                    pump.cancel()

    async def _pump(self, reader, writer, may_cut):
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                for line in data.splitlines(keepends=True):
                    if may_cut and self.cut_when and line.startswith(b"data:") and self.cut_when(line):
                        self.cut_when = None
                        return
                    writer.write(line)
