"""A small HTTP/1.1 client.

A general client costs a task switch for every read, which is more than all the rest of a token's way
through a worker. Here the bytes go from the socket to their receiver in one synchronous call.
"""

import asyncio
import errno
import os
import ssl
from collections import deque
from collections.abc import Mapping
from time import monotonic
from typing import Literal, Protocol, cast

import httptools

from fabric.worker.engine.address import EngineAddress

CONNECT_TIMEOUT = 5.0
IDLE_EXPIRY = 2.0
"""Most engines close an idle connection after 5 s."""
_LARGE_READ = 32 << 10

End = Literal["whole", "cut", "stalled", "garbled", "abandoned"]


class Unreachable(Exception):
    """No connection could be made, so the engine never saw the request."""


class Receiver(Protocol):
    """Takes one reply. What it raises closes the connection and comes out of `HttpPool.send`."""

    def begin(self, status: int, headers: Mapping[bytes, bytes]) -> None:
        """Header names are in lower case. The mapping is valid only during this call."""

    def feed(self, data: bytes) -> bool:
        """Takes part of the body. True if the reply needs no more to be whole."""

    def time_left(self) -> float | None:
        """Seconds until it should be asked again: 0 or less if the reply stalled, None for no limit."""


class HttpPool:
    """Keep-alive connections to one engine. It opens as many as there are calls."""

    def __init__(self, address: EngineAddress) -> None:
        self._address = address
        self._tls = ssl.create_default_context() if address.tls else None
        self._idle: deque[tuple[float, _HttpConnection]] = deque()
        self.busy: dict[Receiver, _HttpConnection] = {}
        self.unreachable = False
        """Whether the last try to connect failed: nothing listens on the port, or the host is gone."""
        self._sweeper: asyncio.TimerHandle | None = None
        self._paused: deque[asyncio.Transport] = deque()
        self._closed = False

    async def send(self, request: bytes, receiver: Receiver, *, repeatable: bool = True) -> End:
        """Raises Unreachable. Cancelling it closes the connection, which is what stops an engine."""
        sent = monotonic()
        if not (connection := self._take(sent)):
            return await (await self._connect()).exchange(request, receiver)
        end = await connection.exchange(request, receiver)
        if end != "cut" or connection.answered or not repeatable or monotonic() - sent > IDLE_EXPIRY:
            return end
        # The engine was probably closing this connection as idle just as the request went out.
        try:
            connection = await self._connect()
        except Unreachable:
            return end  # it is gone, and this request may be what killed it
        return await connection.exchange(request, receiver)

    def abandon(self, receiver: Receiver) -> None:
        """Hangs up on the request that this receiver waits for."""
        if connection := self.busy.get(receiver):
            connection.abandon()

    def close(self) -> None:
        """Closes idle connections now, and the others as their calls end."""
        self._closed = True
        self._sweep()

    def release(self, connection: "_HttpConnection") -> None:
        self._idle.append((monotonic() + IDLE_EXPIRY, connection))
        if self._closed or not self._sweeper:
            self._sweep()

    def wait_for_turn(self, transport: asyncio.Transport) -> None:
        """Pauses a connection that brings data faster than we take it. One goes on in each turn of the loop.

        Otherwise one turn reads megabytes from each of them, and holds up the heartbeat for seconds.
        """
        transport.pause_reading()
        self._paused.append(transport)
        if len(self._paused) == 1:
            asyncio.get_running_loop().call_soon(self._resume_one)

    def _resume_one(self) -> None:
        if not (transport := self._paused.popleft()).is_closing():
            transport.resume_reading()
        if self._paused:
            asyncio.get_running_loop().call_soon(self._resume_one)

    def _take(self, now: float) -> "_HttpConnection | None":
        while self._idle:
            expiry, connection = self._idle.pop()
            if now < expiry and not connection.transport.is_closing():
                return connection
            connection.transport.abort()
        return None

    def _sweep(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
        while self._idle and (self._closed or self._idle[0][0] <= monotonic()):
            self._idle.popleft()[1].transport.abort()
        self._sweeper = asyncio.get_running_loop().call_later(1, self._sweep) if self._idle else None

    async def _connect(self) -> "_HttpConnection":
        loop, address = asyncio.get_running_loop(), self._address
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                _, connection = await loop.create_connection(
                    lambda: _HttpConnection(self, loop), address.host, address.port, ssl=self._tls
                )
        except TimeoutError:
            self.unreachable = True
            raise Unreachable(f"no answer in {CONNECT_TIMEOUT:g} s") from None
        except ConnectionError as error:
            self.unreachable = isinstance(error, ConnectionRefusedError)
            raise Unreachable(os.strerror(error.errno) if error.errno else "Connection closed") from None
        except OSError as error:
            self.unreachable = error.errno in (errno.EHOSTUNREACH, errno.ENETUNREACH)
            raise Unreachable(error.strerror or str(error)) from None
        self.unreachable = False
        return connection


class _HttpConnection(asyncio.Protocol):
    """One request at a time. The `on_` methods are the parser's callbacks."""

    transport: asyncio.Transport
    _ended: asyncio.Future[End]

    def __init__(self, pool: HttpPool, loop: asyncio.AbstractEventLoop) -> None:
        self._pool, self._loop = pool, loop
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._receiver: Receiver | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._headers: dict[bytes, bytes] = {}
        self._expecting = False
        self._ends_at_close = False
        self.answered = False

    async def exchange(self, request: bytes, receiver: Receiver) -> End:
        if self.transport.is_closing():
            return "cut"
        self._receiver, self._expecting, self.answered = receiver, True, False
        ended: asyncio.Future[End] = self._loop.create_future()
        self._ended = ended
        self._pool.busy[receiver] = self
        self.transport.write(request)
        self._watch()
        try:
            return await ended
        finally:
            if self._receiver is receiver:  # cancelled; otherwise the connection may be another call's
                self._abort("cut")

    def abandon(self) -> None:
        self._abort("abandoned")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if not (self._expecting and self._parser):
            return self._abort("garbled")  # such as the 408 with which some servers close
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            self._abort(error.__context__ or error)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._abort("garbled")
        if len(data) >= _LARGE_READ and self._receiver:
            self._pool.wait_for_turn(self.transport)
        if self._expecting and not (self._receiver or self._timer):
            # The reply is whole. The end of its HTTP message normally follows, and saves the connection.
            self._timer = self._loop.call_later(IDLE_EXPIRY, self.transport.abort)
        return None

    def connection_lost(self, error: Exception | None) -> None:
        self._parser = None  # it refers back to this object
        self._settle("whole" if self._ends_at_close and not error else "cut")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        assert self._parser
        status, headers = self._parser.get_status_code(), self._headers
        if status < 200 or not self._receiver:
            return
        self.answered = True
        self._ends_at_close = b"content-length" not in headers and b"transfer-encoding" not in headers
        if headers.get(b"content-encoding", b"").lower() in (b"", b"identity"):
            self._receiver.begin(status, headers)
        else:
            self._abort("garbled")

    def on_body(self, data: bytes) -> None:
        if self._receiver and not self._ended.cancelled() and self._receiver.feed(data):
            self._settle("whole")

    def on_message_complete(self) -> None:
        assert self._parser
        self._headers.clear()
        if not (self.answered and self._expecting):  # a 1xx, with the reply still to come
            return
        self._expecting = self._ends_at_close = False
        self._settle("whole")
        if self._parser.should_keep_alive() and not self.transport.get_write_buffer_size():
            self._pool.release(self)
        else:
            self.transport.abort()

    def _watch(self) -> None:
        """Looks for a stall only when one could be due, so that a token need not touch a timer."""
        if not self._receiver or (time_left := self._receiver.time_left()) is None:
            return
        if time_left > 0:
            self._timer = self._loop.call_later(time_left, self._watch)
        else:
            self._abort("stalled")

    def _abort(self, end: End | BaseException) -> None:
        self._expecting = False
        self._settle(end)
        self.transport.abort()

    def _settle(self, end: End | BaseException) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        receiver, self._receiver = self._receiver, None
        if receiver is None:
            return
        del self._pool.busy[receiver]
        if not self._ended.done():
            if isinstance(end, str):
                self._ended.set_result(end)
            else:
                self._ended.set_exception(end)
