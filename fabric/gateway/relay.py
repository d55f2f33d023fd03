"""Passes a job's output to one client. This is the only code that writes to a socket itself.

aiohttp sends the status line, the first piece and the end of a stream. Its writer must be awaited, which
would cost a task switch for each token, so the pieces between go from the inbox straight to the transport.
"""

import asyncio
import contextlib
import socket
import struct
import sys
import time
from collections.abc import Callable
from typing import cast

from aiohttp import HttpVersion11, web

from fabric.core.feed import Piece
from fabric.errors import EngineError, FabricError
from fabric.gateway.errors import error_event, error_response
from fabric.gateway.responses import bytes_response, content_type_header, job_headers
from fabric.gateway.source import Source
from fabric.jobs import Head
from fabric.protocol import sse

END = "end"
"""The id of an event after which a job has no more to say."""

_HIGH_WATER = 2**16  # the transport's own limit, above which aiohttp's writer waits
_NO_HEAD = Head(200, "")
_EVENT_STREAM = Head(200, sse.CONTENT_TYPE)
_LINGER = struct.Struct("HH" if sys.platform == "win32" else "ii")


class Relay:
    """The status line waits for the first output, so that an error before it gets a true status.

    If that wait is long, `KeepAlive` sends the status line early with `start_early`.
    """

    response: web.StreamResponse | None = None
    """Set once the status line has been sent."""
    first_output: float | None = None
    """When a stream's first output was sent, on the monotonic clock."""
    silence = 0.0
    """Seconds since the last write, as `KeepAlive` counts them. So a token need not read the clock."""

    _COMMENT = b": keep-alive\n\n"
    _sends_events = False
    _last = b""

    def __init__(self, request: web.Request, source: Source) -> None:
        self.source = source
        self._request = request
        self._transport = cast(asyncio.Transport, request.transport)
        self._chunked = request.version >= HttpVersion11

    async def run(self, on_first_output: Callable[[], None] = lambda: None) -> web.StreamResponse:
        """Sends the whole reply. If this raises, the error middleware ends the reply with `fail`."""
        try:
            piece = await self.source.read()
            on_first_output()
            if piece is None:
                return await self._end_empty()
            if not self.source.streamed:
                return await self._send_unary(self.source.head or _NO_HEAD, piece.data)
            return await self._stream(piece)
        except BaseException:
            self._request[FAILED_RELAY] = self
            raise

    def fail(self, error: FabricError) -> web.StreamResponse:
        """Ends the reply with the error, in the best way that is still open."""
        if self.response is None:
            response = error_response(error, self.source.route)
            response.headers.update(job_headers(self.source.job_id))
            return response
        if self._sends_events:
            self._write(self._error_event(error))
            self._reset_on_close(False)
        else:  # audio has no way to say it, so the client must see the body cut short
            self._transport.close()
        return self.response

    async def start_early(self) -> None:
        """Sends the status line of an SSE stream before its first output."""
        if self.response is None:
            await self._start(self.source.head or _EVENT_STREAM, self._COMMENT)

    def send_keep_alive(self) -> None:
        if self._sends_events and not self._transport.get_write_buffer_size():
            self._write(self._COMMENT)

    async def _send_unary(self, head: Head, body: bytes) -> web.StreamResponse:
        # Written here, not after the handler returns, so that it counts as an open request until it is read.
        self.response = response = bytes_response(body, head.content_type, head.status)
        response.headers.update(job_headers(self.source.job_id))
        await response.prepare(self._request)
        await response.write_eof()
        return response

    async def _stream(self, first: Piece) -> web.StreamResponse:
        head = self.source.head or _NO_HEAD
        if self.response is None:
            response = await self._start(head, self._encode(first))
        elif sse.is_stream(head.content_type):
            response = self.response
            await response.write(self._encode(first))
        else:
            raise EngineError("The engine did not answer this streamed request with a stream of events")
        self._last, self.first_output = first.data, time.monotonic()

        # Tokens go through the tap. A piece comes back here only when the tap declines it.
        while piece := await self.source.read(self._tap):
            if data := self._encode(piece):
                self._last, self.silence = data, 0.0
                await response.write(data)  # which waits for a slow client
        self._reset_on_close(False)
        return response

    async def _end_empty(self) -> web.StreamResponse:
        if self.response is None:
            return await self._send_unary(self._empty_head(), b"")
        self._reset_on_close(False)
        return self.response

    async def _start(self, head: Head, data: bytes) -> web.StreamResponse:
        headers = content_type_header(head.content_type) | job_headers(self.source.job_id)
        headers["Cache-Control"], headers["X-Accel-Buffering"] = "no-cache", "no"
        if self._chunked:
            # Unlike StreamResponse, Response sends its headers in the same packet as the first write.
            response: web.StreamResponse = web.Response(status=head.status, headers=headers)
            response.enable_chunked_encoding()
        else:
            response = web.StreamResponse(status=head.status, headers=headers)
            response.force_close()
            self._reset_on_close(True)
        self.response, self._sends_events = response, sse.is_stream(head.content_type)
        await response.prepare(self._request)
        await response.write(data)
        return response

    def _tap(self, data: bytes) -> bool:
        """Runs for every token, called by the inbox. It declines while the client is behind."""
        if self._transport.get_write_buffer_size() > _HIGH_WATER:
            return False
        self._last = data
        self._write(data)
        return True

    def _write(self, data: bytes) -> None:
        self.silence = 0.0
        if not self._transport.is_closing():
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)

    def _reset_on_close(self, reset: bool) -> None:
        """HTTP/1.0, which nginx speaks by default, ends a body by closing, so a cut one would look whole.

        With a linger time of zero the kernel closes with a TCP reset instead, even if we are killed.
        """
        if not self._chunked and (sock := self._transport.get_extra_info("socket")):
            with contextlib.suppress(OSError):  # the client has gone
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER.pack(reset, 0))

    def _encode(self, piece: Piece) -> bytes:
        return piece.data

    def _empty_head(self) -> Head:
        return self.source.head or _NO_HEAD

    def _error_event(self, error: FabricError) -> bytes:
        return error_event(error, self.source.route, self._last)


class ResumableRelay(Relay):
    """Gives each event of a detached job an id, after which any gateway can carry on."""

    # Once it has seen an id, OpenAI's client takes any blank line for an event, and fails on it.
    _COMMENT = b": keep-alive\n"

    async def _send_unary(self, head: Head, body: bytes) -> web.StreamResponse:
        """An EventSource reads only events, so it gets a JSON reply as one."""
        wants_events = sse.is_stream(self._request.headers.get("Accept", ""))
        if wants_events and self._request.method == "GET" and "json" in head.content_type:
            lines = [b"data: " + line for line in body.splitlines()]
            head, body = Head(head.status, sse.CONTENT_TYPE), _event(END, lines)
        return await super()._send_unary(head, body)

    def _tap(self, data: bytes) -> bool:
        """Declines everything: an id needs the offset, which only a Piece has."""
        return False

    def _encode(self, piece: Piece) -> bytes:
        if not self._is_event_stream():
            return piece.data
        return b"".join(
            _event(piece.cursor(end), event.splitlines())
            for end, event in sse.split(piece.data)
            if sse.payload(event) is not None
        )

    def _is_event_stream(self) -> bool:
        return sse.is_stream((self.source.head or _NO_HEAD).content_type)

    def _empty_head(self) -> Head:
        """An EventSource reconnects whenever a stream ends, until it gets a 204."""
        return Head(204, "") if self.source.streamed else super()._empty_head()

    def _error_event(self, error: FabricError) -> bytes:
        # An error that is not the job's own, such as a Redis outage, leaves the last id to resume from.
        final_id = f"id: {END}\n".encode() if self.source.outcome else b""
        return final_id + super()._error_event(error)


FAILED_RELAY = web.RequestKey("failed_relay", Relay)
"""The relay that was running when a handler raised."""


def _event(event_id: str, lines: list[bytes]) -> bytes:
    kept = (line for line in lines if line and not line.startswith(b"id:"))
    return b"id: %b\n%b\n\n" % (event_id.encode(), b"\n".join(kept))
