"""A channel that stays subscribed. Messages may be lost, so its owner is told whenever some could be."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any, NoReturn

from redis.exceptions import RedisError

from fabric.bus.connection import RedisConnection, pack
from fabric.bus.pool import REPLY_TIMEOUT, RedisPool

_PING_EVERY = 1.0
_RETRY_EVERY = 0.1


class Subscription:
    def __init__(
        self,
        link: RedisPool,
        channel: str,
        on_message: Callable[[bytes], None],
        on_subscribed: Callable[[], None],
    ) -> None:
        self._link, self._channel = link, channel
        self._on_message, self._on_subscribed = on_message, on_subscribed
        self._heard = False

    async def run(self) -> NoReturn:
        while True:
            pause_until = time.monotonic() + _RETRY_EVERY
            with contextlib.suppress(RedisError, OSError):
                await self._listen(await self._link.connect())
            await self._link.reset()
            await asyncio.sleep(pause_until - time.monotonic())

    async def _listen(self, wire: RedisConnection) -> None:
        """Returns or raises when the connection is no longer of use."""
        watch = asyncio.create_task(self._hang_up_when_stale(wire))
        try:
            await wire.listen(pack(("SSUBSCRIBE", self._channel)), self._hear)
        finally:
            watch.cancel()
            await wire.close()

    def _hear(self, message: Any) -> bool:
        self._heard = True
        if message[0] == b"smessage":
            self._on_message(message[2])
        elif message[0] == b"ssubscribe":
            self._on_subscribed()
        return bool(message[0] != b"sunsubscribe")  # which says that the slot has moved

    async def _hang_up_when_stale(self, wire: RedisConnection) -> None:
        unanswered = 0
        # The link may have found another primary even while this connection was being made.
        while unanswered * _PING_EVERY < REPLY_TIMEOUT and self._link.primary in (wire.node, None):
            await asyncio.sleep(_PING_EVERY)
            unanswered, self._heard = 0 if self._heard else unanswered + 1, False
            if unanswered:
                wire.tell(pack(("PING",)))
            await self._link.follow_sentinels()
        await wire.close()
