"""As little of an HTTP/1.1 server as will do.

A web framework would cost more than the proxies that are measured against this engine, and would not
let a reply break off at a chosen byte.
"""

import asyncio
from collections.abc import Callable
from typing import cast

import httptools
import msgspec

from fabric.testing._types import Received

HOST = "127.0.0.1"
JSON = "application/json"
SSE = "text/event-stream"


class Connection(asyncio.Protocol):
    def __init__(self, handle: Callable[[Received, "Connection"], None], all_open: set["Connection"]) -> None:
        self._handle = handle
        self._all_open = all_open
        self._parser = httptools.HttpRequestParser(self)
        self._head = b""
        self.idle = True
        """Whether it is between requests."""
        self.on_hang_up: Callable[[], object] | None = None
        self.on_message_begin()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._all_open.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._all_open.discard(self)
        if self.on_hang_up:
            self.on_hang_up()

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError:
            raise
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close()

    def on_message_begin(self) -> None:
        self._url = b""
        self._headers: dict[str, str] = {}
        self._body: list[bytes] = []

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode().lower()] = value.decode(errors="replace")

    def on_body(self, data: bytes) -> None:
        self._body.append(data)

    def on_message_complete(self) -> None:
        self.idle = False
        self._keep_alive = self._parser.should_keep_alive()
        method, route = self._parser.get_method().decode(), self._url.decode("latin-1").partition("?")[0]
        self._handle(Received(method, route, self._headers, b"".join(self._body)), self)

    def reply(self, value: object, status: int = 200, retry_after: int | None = None) -> None:
        body = msgspec.json.encode(value)
        head = _head(status, JSON) + (b"" if retry_after is None else b"Retry-After: %d\r\n" % retry_after)
        self._head = b""
        self._send(b"%sContent-Length: %d\r\n\r\n%s" % (head, len(body), body))
        self._replied()

    def begin(self, status: int, content_type: str) -> None:
        """Starts a chunked reply. The head waits for the first write, as real engines' heads do."""
        self._head = _head(status, content_type) + b"Transfer-Encoding: chunked\r\n\r\n"

    def write(self, data: bytes, *, last: bool = False) -> None:
        chunk = b"%x\r\n%s\r\n" % (len(data), data) if data else b""
        self._send(self._head + chunk + (b"0\r\n\r\n" if last else b""))
        self._head = b""
        if last:
            self._replied()

    @property
    def begun(self) -> bool:
        """Whether the head of the chunked reply has gone out."""
        return not self._head

    def close(self) -> None:
        """Hangs up once what was written has gone out."""
        self._transport.close()

    def _send(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def _replied(self) -> None:
        self.on_hang_up, self.idle = None, True
        if not self._keep_alive:
            self.close()


def _head(status: int, content_type: str) -> bytes:
    return b"HTTP/1.1 %d Simulated\r\nContent-Type: %s\r\n" % (status, content_type.encode())
