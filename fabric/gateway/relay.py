"""Passes a job's output to one client."""

import asyncio
import time

from fabric.core.feed import Piece
from fabric.errors import FabricError
from fabric.gateway import errors
from fabric.gateway.exchange import Exchange
from fabric.gateway.source import Source
from fabric.jobs import Head
from fabric.protocol import sse

END = "end"
"""The id of an event after which a job has no more to say."""

_EMPTY = Head(200, "")
_RESUMED_WAIT = 1  # seconds in which a resumed stream can still get a 204 or an error's status


class Relay:
    """The status line waits for the first output, so that an error before it gets a true status."""

    first_output: float | None = None
    """When a streamed reply began, on the monotonic clock."""

    def __init__(self, exchange: Exchange, source: Source, *, streamed: bool) -> None:
        self._exchange = exchange
        self._source = source
        self._streamed = streamed
        exchange.add_header("X-Fabric-Job-Id", source.job_id)

    async def run(self) -> FabricError | None:
        """Sends the whole reply, and returns the error with which it ended, if any."""
        try:
            await (self._stream() if self._streamed else self._whole())
        except FabricError as error:
            self._fail(error)
            return error
        finally:
            self._source.close()
        return None

    async def _whole(self) -> None:
        parts = []
        while piece := await self._source.read():
            parts.append(piece.data)
        self._send(self._source.head or _EMPTY, b"".join(parts))

    async def _stream(self) -> None:
        exchange, source = self._exchange, self._source
        # Tokens go through the tap. A piece comes back here only when the client is behind.
        while piece := await source.read(self._tap):
            self._write(piece.data)
            await exchange.drain()
        self._end()

    def _tap(self, data: bytes) -> bool:
        if self._exchange.begun:
            return self._exchange.offer(data)
        self._write(data)
        return True

    def _write(self, data: bytes) -> None:
        if self._exchange.begun:
            self._exchange.write(data)
        else:
            head = self._source.head or _EMPTY
            self._exchange.begin(head.status, head.content_type, data)
            self.first_output = time.monotonic()

    def _send(self, head: Head, body: bytes) -> None:
        self._exchange.send(head.status, head.content_type, body)

    def _end(self) -> None:
        if self._exchange.begun:
            self._exchange.end()
        else:
            self._send(self._source.head or _EMPTY, b"")

    def _fail(self, error: FabricError) -> None:
        errors.report(self._exchange, error)


class ResumableRelay(Relay):
    """Gives each event of a detached job an id, after which any gateway can carry on.

    An EventSource reconnects whenever a stream ends, until it gets a 204.
    """

    def __init__(self, exchange: Exchange, source: Source, *, streamed: bool) -> None:
        super().__init__(exchange, source, streamed=streamed)
        # Once it has seen an id, OpenAI's client takes any blank line for an event, and fails on it.
        exchange.filler = b": keep-alive\n"

    async def _stream(self) -> None:
        exchange, source = self._exchange, self._source
        timer = asyncio.get_running_loop().call_later(_RESUMED_WAIT, self._break_silence)
        try:
            while piece := await source.read():
                events = source.head and sse.is_stream(source.head.content_type)
                if data := _with_ids(piece) if events else piece.data:
                    self._write(data)
                    await exchange.drain()
        finally:
            timer.cancel()
        if exchange.begun:
            exchange.end()
        else:
            exchange.send(204)

    def _break_silence(self) -> None:
        """A resumed job has had its first output, and a proxy would not wait long for its next."""
        exchange, head = self._exchange, self._source.head
        if head and sse.is_stream(head.content_type) and not exchange.begun:
            exchange.begin(head.status, head.content_type, exchange.filler)

    def _send(self, head: Head, body: bytes) -> None:
        wants_events = sse.is_stream(self._exchange.headers.get("Accept", ""))
        if wants_events and self._exchange.method == "GET" and "json" in head.content_type:
            lines = [b"data: " + line for line in body.splitlines()]
            head, body = Head(head.status, sse.CONTENT_TYPE), _event(END, lines)
        super()._send(head, body)

    def _fail(self, error: FabricError) -> None:
        # An error that is not the job's own, such as Redis being away, leaves the last id to resume from.
        errors.report(self._exchange, error, END if self._source.outcome else None)


def _with_ids(piece: Piece) -> bytes:
    return b"".join(
        _event(piece.cursor(end), event.splitlines())
        for end, event in sse.split(piece.data)
        if sse.payload(event) is not None
    )


def _event(event_id: str, lines: list[bytes]) -> bytes:
    kept = (line for line in lines if line and not line.startswith(b"id:"))
    return b"id: %b\n%b\n\n" % (event_id.encode(), b"\n".join(kept))
