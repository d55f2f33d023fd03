"""Passes a job's output to one client. This is the only code that writes to a socket itself.

aiohttp's writer must be awaited, which would cost a task switch for every token. So a stream is a
`DirectResponse`, which the inbox writes to synchronously. Unary replies and errors are plain responses.
"""

import asyncio
import contextlib
import email.utils
import functools
import http.client
import socket
import struct
import sys
import time
from collections.abc import Callable, Mapping
from typing import cast

from aiohttp import HttpVersion11, web

from fabric.core.feed import Piece
from fabric.errors import EngineError, FabricError
from fabric.gateway.errors import error_event, error_response
from fabric.gateway.responses import (
    CORS_HEADERS,
    RATE_LIMIT_HEADERS,
    bytes_response,
    content_type_header,
    job_headers,
    model_header,
)
from fabric.gateway.source import Source
from fabric.jobs import Head, JobResult
from fabric.protocol import sse

END = "end"
"""The id of an event after which a job has no more to say."""

HIGH_WATER = 2**16  # the transport's own limit, above which `drain` waits
_DONE = sse.encode(sse.DONE)
_NO_HEAD = Head(200, "")
_EVENT_STREAM = Head(200, sse.CONTENT_TYPE)
_LINGER = struct.Struct("HH" if sys.platform == "win32" else "ii")


class DirectResponse(web.StreamResponse):
    """A streamed response that frames its own bytes and writes them to the transport.

    Its headers go out with the first write, in one packet. As with any response, aiohttp calls
    `write_eof` when the handler returns it.
    """

    _ended = False

    def __init__(
        self,
        request: web.Request,
        transport: asyncio.Transport,
        head: Head,
        headers: Mapping[str, str],
    ) -> None:
        super().__init__(status=head.status)
        self.sends_events = sse.is_stream(head.content_type)
        self._transport = transport
        self._framed = request.version >= HttpVersion11
        self._reusable = self._framed and request.keep_alive

        lines = _common_headers(head, self._framed, self._reusable, int(time.time()))
        for name, value in headers.items():
            lines += f"{name}: {value}\r\n"
        if not self._framed:
            self._reset_on_close(True)
        self._unsent_head = f"{lines}\r\n".encode(errors="replace")

    @property
    def keep_alive(self) -> bool:
        return self._reusable

    def force_close(self) -> None:
        self._reusable = False

    def write_nowait(self, data: bytes) -> None:
        """Sends `data` as one chunk. It must not be empty, since an empty chunk ends the body."""
        if not self._transport.is_closing():
            head, self._unsent_head = self._unsent_head, b""
            self._transport.write(
                b"%b%x\r\n%b\r\n" % (head, len(data), data) if self._framed else head + data
            )

    def end(self, data: bytes) -> None:
        """Sends the last data and the end of the body, in one packet."""
        if self._ended or self._transport.is_closing():
            return
        self._ended = True
        if self._framed:
            chunk = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
            self._transport.write(b"%b%b0\r\n\r\n" % (self._unsent_head, chunk))
        else:
            self._transport.write(self._unsent_head + data)
            self._reset_on_close(False)

    def abort(self) -> None:
        """Closes with the body unfinished, so that the client cannot take it for whole."""
        self._reusable = False
        self._transport.close()

    async def prepare(self, request: web.BaseRequest) -> None:
        """The headers have been sent."""

    async def write_eof(self, data: bytes = b"") -> None:
        self.end(data)

    def _reset_on_close(self, reset: bool) -> None:
        """HTTP/1.0, which nginx speaks by default, ends a body by closing, so a cut one would look whole.

        With a linger time of zero the kernel closes with a TCP reset instead, even if we are killed.
        """
        if sock := self._transport.get_extra_info("socket"):
            with contextlib.suppress(OSError):  # the client has gone
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER.pack(reset, 0))


@functools.lru_cache(maxsize=16)
def _common_headers(head: Head, chunked: bool, keep_alive: bool, now: int) -> str:
    """The status line and the headers that streams of one second share."""
    headers = content_type_header(head.content_type) | model_header(head.model)
    headers["Date"] = email.utils.formatdate(now, usegmt=True)
    headers |= {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    if chunked:
        headers["Transfer-Encoding"] = "chunked"
    if not keep_alive:
        headers["Connection"] = "close"
    status_line = f"HTTP/1.1 {head.status} {http.client.responses.get(head.status, '')}\r\n"
    return status_line + "".join(f"{name}: {value}\r\n" for name, value in headers.items())


class Relay:
    """The status line waits for the first output, so that an error before it gets a true status.

    If that wait is long, `KeepAlive` sends the status line early, with `start_early`.
    """

    resumable = False
    """Whether the job goes on when the client hangs up."""
    _COMMENT = b": keep-alive\n\n"

    def __init__(
        self, request: web.Request, source: Source, on_first_output: Callable[[], None] | None = None
    ) -> None:
        self.source = source
        self.stream: DirectResponse | None = None
        """Set once a stream's status line has been sent."""
        self.first_output: float | None = None
        """When a stream's first output was sent, on the monotonic clock."""
        self.silence = 0.0
        """Seconds since the last write, as `KeepAlive` counts them. So a token need not read the clock."""
        self._last = b""
        self._failed_outcome: JobResult | None = None
        """Set if the job's own failure ended the relay. After a shutdown, output may be left to send."""
        self._request = request
        self._transport = cast(asyncio.Transport, request.transport)  # the request loses it on a hang-up
        self._headers = (
            job_headers(source.job_id) | CORS_HEADERS.get({}) | request.get(RATE_LIMIT_HEADERS, {})
        )
        self._on_first_output = on_first_output

    async def run(self, watched: set["Relay"]) -> web.StreamResponse:
        """Sends the whole reply. If this raises, the error middleware ends the reply with `fail`.

        A stream is in `watched` while it runs, to be given keep-alives.
        """
        try:
            return await self._send(watched)
        except BaseException as error:
            self._failed_outcome = self.source.outcome if isinstance(error, FabricError) else None
            self._request[FAILED_RELAY] = self
            raise
        finally:
            watched.discard(self)

    async def _send(self, watched: set["Relay"]) -> web.StreamResponse:
        source = self.source
        if not source.streamed:
            piece = await source.read()
            return self._unary(source.head or _NO_HEAD, piece.data if piece else b"")
        watched.add(self)
        # Tokens go through the tap. A piece comes back here only when the tap declines it.
        while piece := await source.read(self._tap):
            if not self._fits_stream():
                raise EngineError("The engine did not answer this streamed request with SSE events")
            data = self._encode(piece)
            if self._is_last(piece):
                self._write(data, last=True)
            elif data:
                self._write(data)
                await self._request.writer.drain()
        return self._empty() if self.stream is None else self.stream

    def fail(self, error: FabricError) -> web.StreamResponse:
        """Ends the reply with the error, in the best way that is still open."""
        if self.stream is None:
            response = error_response(error, self.source.route)
            response.headers.update(self._headers)
            return response
        if self.stream.sends_events:
            self.stream.write_nowait(self._error_event(error))
        else:  # audio has no way to say it
            self.stream.abort()
        return self.stream

    def start_early(self) -> None:
        """Sends the status line of an SSE stream before its first output."""
        self._start(self.source.head or _EVENT_STREAM).write_nowait(self._COMMENT)

    def send_keep_alive(self) -> None:
        if (
            self.stream is not None
            and self.stream.sends_events
            and not self._transport.get_write_buffer_size()
        ):
            self.stream.write_nowait(self._COMMENT)
            self.silence = 0.0

    def _tap(self, data: bytes) -> bool:
        """The inbox calls this for every token. It declines while the client is behind."""
        if data.endswith(_DONE):  # `run` takes the last output, to end the body with it
            return False
        if self.stream is None:
            self._write(data)
            return True
        # It also takes the first output after an early start, to check its type.
        if not self.first_output or self._transport.get_write_buffer_size() > HIGH_WATER:
            return False
        self._last, self.silence = data, 0.0
        self.stream.write_nowait(data)
        return True

    def _write(self, data: bytes, *, last: bool = False) -> None:
        self._last, self.silence = data, 0.0
        stream = self._start(self.source.head or _NO_HEAD) if self.stream is None else self.stream
        (stream.end if last else stream.write_nowait)(data)
        if self.first_output is None:
            self._note_first_output()

    def _note_first_output(self) -> None:
        self.first_output = time.monotonic()
        if self._on_first_output:
            self._on_first_output()

    def _start(self, head: Head) -> DirectResponse:
        self.stream, self.silence = DirectResponse(self._request, self._transport, head, self._headers), 0.0
        return self.stream

    def _is_last(self, piece: Piece) -> bool:
        outcome = self.source.outcome
        return bool(outcome and outcome.state == "done" and piece.data.endswith(_DONE))

    def _fits_stream(self) -> bool:
        """False if an early start promised SSE, and the engine then sent something else."""
        return self.stream is None or self.stream.sends_events == _has_events(self.source)

    def _unary(self, head: Head, body: bytes) -> web.Response:
        response = bytes_response(body, head.content_type, head.status)
        response.headers.update(self._headers | model_header(head.model))
        return response

    def _empty(self) -> web.Response:
        return self._unary(self.source.head or _NO_HEAD, b"")

    def _encode(self, piece: Piece) -> bytes:
        return piece.data

    def _error_event(self, error: FabricError) -> bytes:
        return error_event(error, self.source.route, self._last)


class ResumableRelay(Relay):
    """Gives each event of a detached job an id, after which any gateway can carry on."""

    resumable = True
    # Once it has seen an id, OpenAI's client takes any blank line for an event, and fails on it.
    _COMMENT = b": keep-alive\n"

    def _tap(self, data: bytes) -> bool:
        """Declines everything: an id needs the offset, which only a Piece has."""
        return False

    def _unary(self, head: Head, body: bytes) -> web.Response:
        """An EventSource reads only events, so it gets a JSON reply as one."""
        wants_events = sse.is_stream(self._request.headers.get("Accept", ""))
        if wants_events and self._request.method == "GET" and "json" in head.content_type:
            lines = [b"data: " + line for line in body.splitlines()]
            head, body = Head(head.status, sse.CONTENT_TYPE), _event(END, lines)
        return super()._unary(head, body)

    def _empty(self) -> web.Response:
        """An EventSource reconnects whenever a stream ends, until it gets a 204."""
        return self._unary(Head(204, ""), b"")

    def _encode(self, piece: Piece) -> bytes:
        if not _has_events(self.source):
            return piece.data
        return b"".join(
            _event(piece.cursor(end), event.splitlines())
            for end, event in sse.split(piece.data)
            if sse.payload(event) is not None
        )

    def _error_event(self, error: FabricError) -> bytes:
        # An error that is not the job's own, such as a Redis outage, leaves the last id to resume from.
        final_id = f"id: {END}\n".encode() if self._failed_outcome else b""
        return final_id + super()._error_event(error)


FAILED_RELAY = web.RequestKey("failed_relay", Relay)
"""The relay that was running when a handler raised."""


def _has_events(source: Source) -> bool:
    return source.head is not None and sse.is_stream(source.head.content_type)


def _event(event_id: str, lines: list[bytes]) -> bytes:
    kept = (line for line in lines if line and not line.startswith(b"id:"))
    return b"id: %b\n%b\n\n" % (event_id.encode(), b"\n".join(kept))
