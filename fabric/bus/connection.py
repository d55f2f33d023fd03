"""One connection to Redis, read straight from its socket.

redis-py opens it and logs in. Its own reading takes a timer and a task switch for every reply, which
is more than all the rest of a call costs here, so from then on hiredis is fed directly.
"""

import asyncio
from collections.abc import Callable
from typing import Any, cast

import hiredis
from redis import exceptions
from redis.asyncio.connection import AbstractConnection, DefaultParser

Argument = str | bytes | int | float

pack: Callable[[tuple[Any, ...]], bytes] = hiredis.pack_command

_WATCH_EVERY = 0.5


class RedisConnection(asyncio.Protocol):
    """Has one question open at a time. Redis's errors, and the loss of the connection, are raised from it."""

    def __init__(self, connection: AbstractConnection) -> None:
        assert connection._writer
        self.node = getattr(connection, "host", None), getattr(connection, "port", None)
        self._connection = connection
        self._transport = cast(asyncio.Transport, connection._writer.transport)
        self._transport.set_protocol(self)
        self._parser = hiredis.Reader(exceptions.ConnectionError, DefaultParser.parse_error)
        self._loop = asyncio.get_running_loop()
        self._answer: asyncio.Future[Any] | None = None
        self._listener: Callable[[Any], bool] | None = None
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def idle(self) -> bool:
        """Whether it can be asked again. After a question was given up, its reply would be in the way."""
        return self._answer is None and not self._transport.is_closing()

    def ask(self, packed: bytes, timeout: float) -> asyncio.Future[Any]:
        if not self.idle:
            raise exceptions.ConnectionError("the connection was closed")
        self._transport.write(packed)
        self._answer, self._deadline = self._loop.create_future(), self._loop.time() + timeout
        self._timer = self._timer or self._loop.call_later(_WATCH_EVERY, self._watch)
        return self._answer

    def listen(self, packed: bytes, listener: Callable[[Any], bool]) -> asyncio.Future[Any]:
        """Gives every reply to the listener, until that returns False."""
        self._listener = listener
        return self.ask(packed, float("inf"))

    def tell(self, packed: bytes) -> None:
        """Sends a command whose reply is for the listener."""
        if not self._transport.is_closing():
            self._transport.write(packed)

    async def close(self) -> None:
        self._transport.abort()
        await self._connection.disconnect(nowait=True)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed(data)
            while self._answer and (reply := self._parser.gets()) is not False:
                if isinstance(reply, Exception) or not (self._listener and self._listener(reply)):
                    self._settle(reply)
        except Exception as error:
            self._fail(error)

    def connection_lost(self, error: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._settle(error or exceptions.ConnectionError("the connection was closed"))

    def _watch(self) -> None:
        """One timer serves a run of questions."""
        self._timer = None
        if self._answer and self._loop.time() >= self._deadline:
            self._fail(TimeoutError())
        elif self._answer and not self._listener:
            self._timer = self._loop.call_later(
                min(_WATCH_EVERY, self._deadline - self._loop.time()), self._watch
            )

    def _fail(self, error: Exception) -> None:
        self._settle(error)
        self._transport.abort()

    def _settle(self, reply: Any) -> None:
        answer, self._answer = self._answer, None
        if answer and not answer.done():
            (answer.set_exception if isinstance(reply, Exception) else answer.set_result)(reply)
