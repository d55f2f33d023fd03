"""One request and its reply.

aiohttp parses the request. The reply goes straight to the transport, because aiohttp's own writer must
be awaited, and a token has to reach the socket from the inbox with no task switch.
"""

import asyncio
import email.utils
import functools
import http.client
import re
import time
from collections.abc import Mapping
from typing import cast

import msgspec
from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from fabric.errors import InvalidRequest
from fabric.gateway.errors import TooLarge, TooSlow
from fabric.gateway.sockets import url_of
from fabric.protocol import sse

_HIGH_WATER = 2**16  # the transports' own, above which they make drain() wait
_UPLOAD_STALL = 60
_HOST = re.compile(r"([\w.-]{1,253}|\[[0-9a-f:.]{2,45}\])(:\d{1,5})?", re.IGNORECASE | re.ASCII)


class Exchange:
    begun = False
    """Whether the status line has been sent."""
    ended = False
    sends_events = False
    status = 0
    last = b""
    """What was written last."""
    filler = b": keep-alive\n\n"
    _quiet = False

    def __init__(self, request: web.BaseRequest) -> None:
        self._request = request
        self._transport = cast(asyncio.Transport, request.transport)
        self._chunked = request.version >= HttpVersion11
        self._headers = ""
        self.method = request.method
        self.path = request.rel_url.raw_path
        self.route = self.path
        """The route whose dialect the reply speaks."""
        self.headers: Mapping[str, str] = request.headers
        self.reusable = request.keep_alive and self._chunked
        """Whether the connection stays open afterwards."""

    def query(self, name: str) -> str | None:
        return self._request.query.get(name)

    def origin(self) -> str:
        """The scheme and host by which the client came. It chose them, so tell them to nobody else."""
        host = self.headers.get("Host", "")
        if not _HOST.fullmatch(host):
            return url_of(self._transport.get_extra_info("sockname"))
        secure = self.headers.get("X-Forwarded-Proto", "").partition(",")[0].strip().lower() == "https"
        return f"{'https' if secure else 'http'}://{host}"

    async def body(self, limit: int) -> bytes:
        """The request's body. One that declares more than the limit is refused unread."""
        request, content = self._request, self._request.content
        size = 0
        parts = []
        if (request.content_length or 0) <= limit:
            if not content.is_eof() and self.headers.get("Expect", "").lower() == "100-continue":
                self._put(b"HTTP/1.1 100 Continue\r\n\r\n")
            while size <= limit and not content.at_eof():
                parts.append(part := await self._receive())
                size += len(part)
            if size <= limit:
                return b"".join(parts)
        raise TooLarge(f"The request's body is over the limit of {limit:,} bytes")

    async def _receive(self) -> bytes:
        content = self._request.content
        try:
            if part := content.read_nowait():
                return part
            async with asyncio.timeout(_UPLOAD_STALL):
                return await content.readany()
        except TimeoutError:
            raise TooSlow(f"None of the request's body came for {_UPLOAD_STALL} s") from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise InvalidRequest("The request's body is not encoded as its headers say") from None

    def add_header(self, name: str, value: str) -> None:
        """The value is sent as it is, so it must not be a client's unchecked text."""
        self._headers += f"{name}: {value}\r\n"

    def send(self, status: int, content_type: str = "", body: bytes = b"") -> None:
        """A whole reply."""
        length = "" if status == 204 else f"Content-Length: {len(body)}\r\n"
        head = self._head(status, content_type, length)
        self._put(head if self.method == "HEAD" else head + body)
        self.ended = True

    def send_json(self, status: int, value: object) -> None:
        self.send(status, "application/json", msgspec.json.encode(value))

    def begin(self, status: int, content_type: str, data: bytes) -> None:
        """The status line and the first piece of a reply of unknown length, in one write."""
        self.sends_events = sse.is_stream(content_type)
        self.last = data
        headers = "Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n"
        if self._chunked:
            headers += "Transfer-Encoding: chunked\r\n"
        self._put(self._head(status, content_type, headers) + self._frame(data))

    def write(self, data: bytes) -> None:
        self.last, self._quiet = data, False
        self._put(self._frame(data))

    def offer(self, data: bytes) -> bool:
        """Writes, unless the client is behind. This runs for every token."""
        if self._transport.get_write_buffer_size() > _HIGH_WATER:
            return False
        self.write(data)
        return True

    async def drain(self) -> None:
        """Waits while the client is behind."""
        if self._transport.get_write_buffer_size() > _HIGH_WATER:
            await self._request.writer.drain()

    def keep_alive(self) -> None:
        """Called at intervals: sends a comment if no event was sent since the last call."""
        if self._quiet and self.sends_events and not self._transport.get_write_buffer_size():
            self._put(self._frame(self.filler))
        self._quiet = True

    def end(self) -> None:
        if self._chunked:
            self._put(b"0\r\n\r\n")
        self.ended = True

    def cut(self) -> None:
        """Closes with the reply unfinished, so that the client cannot take it for whole."""
        self.ended, self.reusable = True, False
        self._transport.close()

    def _head(self, status: int, content_type: str, framing: str) -> bytes:
        self.begun, self.status = True, status
        self.reusable &= self._request.content.is_eof()
        closing = "" if self.reusable else "Connection: close\r\n"
        opening = _opening(status, content_type, int(time.time()))
        return f"{opening}{self._headers}{framing}{closing}\r\n".encode(errors="replace")

    def _frame(self, data: bytes) -> bytes:
        return b"%x\r\n%b\r\n" % (len(data), data) if self._chunked and data else data

    def _put(self, data: bytes) -> None:
        if not (self.ended or self._transport.is_closing()):
            self._transport.write(data)


@functools.lru_cache(maxsize=16)
def _opening(status: int, content_type: str, now: int) -> str:
    lines = [f"HTTP/1.1 {status} {http.client.responses.get(status, '')}"]
    lines.append(f"Date: {email.utils.formatdate(now, usegmt=True)}")
    if content_type and content_type.isprintable():
        lines.append(f"Content-Type: {content_type}")
    return "\r\n".join(lines) + "\r\n"
