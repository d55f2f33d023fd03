"""A channel that stays subscribed. Messages may be lost, so its owner is told whenever some could be."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any, NoReturn

from fabric.bus.connection import ErrorReply, RedisConnection, pack
from fabric.bus.errors import permanent_error
from fabric.bus.pool import REPLY_TIMEOUT, RedisPool
from fabric.errors import BusUnavailable
from fabric.logs import RateLimitedLog

_PING_EVERY = 1.0
_RETRY_EVERY = 0.1


class Subscription:
    """`on_subscribed` is called on each subscription, and after any message that could not be handled."""

    def __init__(
        self,
        pool: RedisPool,
        channel: str,
        on_message: Callable[[bytes], None],
        on_subscribed: Callable[[], None],
    ) -> None:
        self._pool, self._channel = pool, channel
        self._on_message, self._on_subscribed = on_message, on_subscribed
        self._subscribed = False
        self._check_due = asyncio.Event()
        self._log = RateLimitedLog(logging.getLogger(__name__))

    async def run(self) -> NoReturn:
        self._pool.watchers.add(self._check_due)
        try:
            while True:
                retry_at = time.monotonic() + _RETRY_EVERY
                try:
                    await self._listen(await self._pool.connect())
                except (ErrorReply, OSError) as error:
                    if isinstance(error, ErrorReply) and (
                        refusal := permanent_error(error, self._pool.address)
                    ):
                        self._log.error("Cannot subscribe with SSUBSCRIBE. %s", refusal)
                        retry_at += _PING_EVERY
                    else:
                        self._log.info("The subscription to Redis was lost (%r); subscribing again.", error)
                await self._pool.reset()
                await asyncio.sleep(retry_at - time.monotonic())
        finally:
            self._pool.watchers.discard(self._check_due)

    async def _listen(self, connection: RedisConnection) -> None:
        """Returns or raises when the connection is no longer of use."""
        self._subscribed = False
        roles = [
            connection.listen(pack(("SSUBSCRIBE", self._channel)), self._receive),
            asyncio.create_task(self._keep_alive(connection)),
            asyncio.create_task(self._stay_on_primary(connection)),
        ]
        try:
            ended, _ = await asyncio.wait(roles, return_when=asyncio.FIRST_COMPLETED)
            for role in ended:
                role.result()
        finally:
            for role in roles:
                if not role.cancel() and not role.cancelled():
                    role.exception()  # retrieves it, so that asyncio does not log it
            await connection.close()

    def _receive(self, message: Any) -> bool:
        if isinstance(message, ErrorReply):
            if not self._subscribed:
                raise message
        elif message[0] == b"smessage":
            try:
                self._on_message(message[2])
            except Exception:
                self._log.exception("A message from Redis could not be handled, and was skipped.")
                self._on_subscribed()
        elif message[0] == b"ssubscribe":
            self._subscribed = True
            self._check_due.set()
            self._on_subscribed()
        elif message[0] == b"sunsubscribe":  # the slot has moved to another node
            return False
        return True

    async def _keep_alive(self, connection: RedisConnection) -> None:
        """Returns once Redis is silent. Any byte shows life, also an error such as BUSY in reply to PING."""
        silent_for, received = 0.0, 0
        while silent_for < REPLY_TIMEOUT:
            await asyncio.sleep(_PING_EVERY)
            silent_for = silent_for + _PING_EVERY if received == connection.bytes_received else 0
            received = connection.bytes_received
            if silent_for:
                connection.tell(pack(("PING",)))
            await self._pool.follow_sentinels()

    async def _stay_on_primary(self, connection: RedisConnection) -> None:
        """Returns once the pool's calls go to another server than this connection does.

        A demoted primary keeps its subscribers and answers their pings, and behind one address it looks
        just like its successor. So the server that takes the calls is asked whether it has this subscriber.
        """
        while True:
            await self._check_due.wait()
            self._check_due.clear()
            if self._pool.primary not in (connection.node, None):
                return
            if self._subscribed:
                # The owner's own calls report an outage, and the new connection that ends it prompts a check.
                with contextlib.suppress(BusUnavailable):
                    _, subscribers = await self._pool.call("PUBSUB", "SHARDNUMSUB", self._channel)
                    if not subscribers:
                        return
