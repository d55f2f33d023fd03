"""One shard: where its keys are, and how its scripts are run."""

from collections.abc import Callable
from typing import Any

import msgspec

from fabric.bus.connection import Argument
from fabric.bus.pool import BusRefused, RedisPool
from fabric.bus.pubsub import Subscription
from fabric.bus.scripts import Script
from fabric.bus.versions import UpgradeRequired

_PERMIT = Script("permit")
encode = msgspec.json.Encoder().encode


class Shard:
    def __init__(self, number: int, prefix: str, link: RedisPool) -> None:
        self.number, self.prefix, self.link = number, prefix, link
        self._keys = (f"{prefix}shard".encode(), f"{prefix}never".encode())  # see lua/lib/base.lua
        self._permitted = False

    async def run(self, script: Script, params: object, *blobs: Argument, replicas: int = 0) -> Any:
        if not self._permitted:
            if denied := self._unwrap(await self.link.run(_PERMIT, self._keys, ["{}"])):
                raise BusRefused(f"This Redis user may not use the {denied.decode()} {self.prefix}*.")
            self._permitted = True
        return self._unwrap(
            await self.link.run(script, self._keys, (encode(params), *blobs), replicas=replicas)
        )

    def _unwrap(self, reply: Any) -> Any:
        if type(reply) is list and reply and reply[0] == b"!outdated":
            raise UpgradeRequired.of_shard(self.number, reply[1])
        return reply

    def subscribe(
        self, channel: str, on_message: Callable[[bytes], None], on_subscribed: Callable[[], None]
    ) -> Subscription:
        return Subscription(self.link, self.prefix + channel, on_message, on_subscribed)

    async def body(self, job: str, size: int) -> bytes | None:
        """A job's body, fetched outside a script so that its size holds up nobody."""
        body: bytes | None = await self.link.call("GET", f"{self.prefix}body:{job}", expect=size)
        return body
