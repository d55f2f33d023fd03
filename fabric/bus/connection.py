"""One connection to Redis: an asyncio protocol that feeds hiredis straight from the socket.

redis-py's own connections take a timer and a task switch for every reply, which costs more than all
the rest of a call here.
"""

import asyncio
import socket
from collections.abc import Callable
from typing import Any, cast

import hiredis

from fabric.bus import tls
from fabric.bus.address import Address, Node

Argument = str | bytes | int | float

pack: Callable[[tuple[Any, ...]], bytes] = hiredis.pack_command

_TIMER_TICK = 0.25
_WRITE_SIZE = 256 << 10


def pack_large(*command: bytes) -> bytes:
    """As `pack`, which copies each argument three times."""
    parts = [part for argument in command for part in (b"$%d\r\n" % len(argument), argument, b"\r\n")]
    return b"".join([b"*%d\r\n" % len(command), *parts])


class ErrorReply(Exception):
    """An error that Redis sent. `code` is its first word, such as ERR or READONLY."""

    def __init__(self, message: str) -> None:
        # Redis quotes the arguments of a command that it does not know, and they may hold a prompt.
        super().__init__(message.partition(", with args beginning with")[0])
        self.code = message.partition(" ")[0]


class RedisConnection(asyncio.Protocol):
    """Has one request in flight at a time, which raises ErrorReply or an OSError if it fails."""

    def __init__(self, node: Node | None) -> None:
        self.node = node
        self.bytes_received = 0
        self._transport: asyncio.Transport
        self._parser = hiredis.Reader(ConnectionError, ErrorReply)
        self._loop = asyncio.get_running_loop()
        self._reply: asyncio.Future[Any] | None = None
        self._listener: Callable[[Any], bool] | None = None
        self._unsent = memoryview(b"")
        self._write_paused = False
        self._timeout = self._stalled_for = 0.0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def idle(self) -> bool:
        """Whether it can take a request. It cannot after a cancelled one, whose reply is still to come."""
        return self._reply is None and not self._transport.is_closing()

    def ask(self, packed: bytes, timeout: float) -> asyncio.Future[Any]:
        """Sends a command. It times out once no byte has moved either way for `timeout` seconds."""
        if not self.idle:
            raise ConnectionError("the connection was closed")
        if len(packed) <= _WRITE_SIZE:
            self._transport.write(packed)
        else:
            self._unsent = memoryview(packed)
            self._write_unsent()
        self._reply, self._timeout, self._stalled_for = self._loop.create_future(), timeout, 0
        self._timer = self._timer or self._loop.call_later(_TIMER_TICK, self._check_timeout)
        return self._reply

    def listen(self, packed: bytes, listener: Callable[[Any], bool]) -> asyncio.Future[Any]:
        """Sends commands. The listener gets every reply, errors too, until it returns False or raises."""
        self._listener = listener
        return self.ask(packed, float("inf"))

    def tell(self, packed: bytes) -> None:
        """Sends a command whose reply is for the listener."""
        if not self._transport.is_closing():
            self._transport.write(packed)

    async def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if sock := transport.get_extra_info("socket"):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    def data_received(self, data: bytes) -> None:
        self.bytes_received += len(data)
        self._stalled_for = 0
        try:
            self._parser.feed(data)
            while self._reply and (reply := self._parser.gets()) is not False:
                if not self._listener:
                    self._resolve(reply)
                elif not self._listener(reply):
                    self._resolve(None)
        except Exception as error:
            self._fail(error)

    def pause_writing(self) -> None:
        self._write_paused = True

    def resume_writing(self) -> None:
        self._write_paused, self._stalled_for = False, 0
        self._loop.call_soon(self._write_unsent)  # the transport is in the middle of its own write

    def connection_lost(self, error: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._resolve(error or ConnectionError("the connection was closed"))

    def _write_unsent(self) -> None:
        """Writes a large command only as the socket takes it, so that progress shows, also over TLS."""
        while self._unsent and not self._write_paused and not self._transport.is_closing():
            self._transport.write(self._unsent[:_WRITE_SIZE])
            self._unsent = self._unsent[_WRITE_SIZE:] or memoryview(b"")  # an empty slice would keep it alive

    def _check_timeout(self) -> None:
        """One timer serves a run of requests. It counts ticks, so a blocked event loop is no stall."""
        self._timer = None
        if self._reply and not self._listener:
            self._stalled_for += _TIMER_TICK
            if self._stalled_for >= self._timeout:
                self._fail(TimeoutError())
            else:
                self._timer = self._loop.call_later(_TIMER_TICK, self._check_timeout)

    def _fail(self, error: Exception) -> None:
        self._resolve(error)
        self._transport.abort()

    def _resolve(self, reply: Any) -> None:
        future, self._reply, self._listener = self._reply, None, None
        if self._unsent:  # Redis answered before it had the whole command, so the two are out of step
            self._transport.abort()
        if future and not future.done():
            (future.set_exception if isinstance(reply, Exception) else future.set_result)(reply)


async def connect(address: Address, node: Node | None, *, sentinel: bool = False) -> RedisConnection:
    """Connects to a node, or else to the address itself, and logs in. The caller sets the timeout."""
    loop, options = asyncio.get_running_loop(), address.options
    credentials = await address.credentials(sentinel=sentinel)
    connection = RedisConnection(node)
    if "path" in options:
        await loop.create_unix_connection(lambda: connection, options["path"])
    else:
        host, port = node or (options.get("host", "localhost"), int(options.get("port", 6379)))
        context = tls.context(address.tls) if address.tls else None
        await loop.create_connection(lambda: connection, host, port, ssl=context)
    try:
        await _handshake(
            connection, credentials, 0 if sentinel else options.get("db"), options.get("client_name")
        )
    except BaseException:
        await connection.close()
        raise
    return connection


async def _handshake(
    connection: RedisConnection, credentials: tuple[str, ...], db: int | None, name: str | None
) -> None:
    """Takes one round trip. Its last command shows whether Redis wants a login that we do not have."""
    commands: list[tuple[Argument, ...]] = [("AUTH", *credentials)] if credentials else []
    commands += [("SELECT", db)] if db else []
    commands += [("CLIENT", "SETNAME", name) if name else ("PING",)]

    def check(reply: Any) -> bool:
        command = commands.pop(0)[0]
        if isinstance(reply, ErrorReply):
            if (
                reply.code in ("NOAUTH", "DENIED")
                or "max number of clients" in str(reply)
                or command == "SELECT"
            ):
                raise reply
            if command == "AUTH":
                raise ErrorReply("WRONGPASS") if reply.code == "ERR" else reply
            # Any other error is harmless: managed services disable CLIENT, and a name is only a courtesy.
        return bool(commands)

    await connection.listen(b"".join(map(pack, commands)), check)
