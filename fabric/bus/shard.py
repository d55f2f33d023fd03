"""One shard: where its keys are, and how its scripts are run."""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import msgspec

from fabric.bus.connection import Argument
from fabric.bus.errors import BusRefused
from fabric.bus.pool import RedisPool
from fabric.bus.pubsub import Subscription
from fabric.bus.schema.layout import SHARD_KEYS
from fabric.bus.schema.messages import OUTDATED, WITH_ERRORS
from fabric.bus.scripts import Script
from fabric.bus.versions import UpgradeRequired
from fabric.errors import FabricError
from fabric.logs import RateLimitedLog

_PERMIT, _REPAIR = Script("permit"), Script("repair")
_REPAIR_PAUSE = 1.0  # after a repair that found nothing, so that a script's bug does not run one per call

encode = msgspec.json.Encoder().encode

Fields = ParamSpec("Fields")
Decoded = TypeVar("Decoded")


class Shard:
    def __init__(self, number: int, prefix: str, pool: RedisPool) -> None:
        self.number, self.prefix, self.pool = number, prefix, pool
        self._keys = (self.key("shard").encode(), self.key("never").encode())  # see lua/lib/base.lua
        self._log = RateLimitedLog(logging.getLogger(__name__))
        self._permitted = False
        self._next_repair = 0.0

    def key(self, name: str, suffix: str = "") -> str:
        """The full name of one of `SHARD_KEYS`."""
        return self.prefix + SHARD_KEYS[name].stem + suffix

    async def run(self, script: Script, params: object, *blobs: Argument, replicas: int = 0) -> Any:
        """Returns the script's reply. Errors that it carried on from are logged, and their cause repaired."""
        if not self._permitted and script is not _PERMIT:
            if denied := await self.run(_PERMIT, {}):
                raise BusRefused(f"This Redis user may not use the {denied.decode()} {self.prefix}*.")
            self._permitted = True
        reply = await self.pool.run(script, self._keys, (encode(params), *blobs), replicas=replicas)
        if type(reply) is list and reply:
            if reply[0] == OUTDATED:
                raise UpgradeRequired.of_shard(self.number, reply[1])
            if reply[0] == WITH_ERRORS:
                _, errors, reply = reply
                await self._handle(script, errors)
        return reply

    def decode(
        self, decoder: Callable[Fields, Decoded], *args: Fields.args, **kwargs: Fields.kwargs
    ) -> Decoded | None:
        """What the decoder makes of one stored record, or None if that is damaged."""
        try:
            return decoder(*args, **kwargs)
        except (msgspec.DecodeError, ValueError, TypeError, KeyError) as error:
            # The error's text is left out, since it may quote the record.
            what = f"{decoder.__name__.replace('_', ' ').strip()} ({type(error).__name__})"
            self._log.error("Shard %d has a damaged %s, which was skipped", self.number, what, key=what)
            return None

    async def _handle(self, script: Script, errors: Sequence[tuple[bytes, bytes]]) -> None:
        texts = [(job.decode(errors="replace"), error.decode(errors="replace")) for job, error in errors]
        job, error = texts[0]
        self._log.error(
            "The script %s carried on from %d error(s) in shard %d. The first, %s: %.300r",
            *(script.name, len(texts), self.number, f"on {job!r:.80}" if job else "on no job"),
            script.locate(error),
            key=script.name,
        )
        if script is not _REPAIR and time.monotonic() >= self._next_repair:
            with contextlib.suppress(FabricError):  # the next call that meets the damage tries again
                if await self.run(_REPAIR, {"jobs": list({job for job, _ in texts if job})}) == b"intact":
                    self._next_repair = time.monotonic() + _REPAIR_PAUSE

    def subscribe(
        self, channel: str, on_message: Callable[[bytes], None], on_subscribed: Callable[[], None]
    ) -> Subscription:
        return Subscription(self.pool, self.prefix + channel, on_message, on_subscribed)

    async def time(self) -> float:
        """Unix seconds on Redis's clock."""
        seconds, microseconds = await self.pool.call("TIME")
        return int(seconds) + int(microseconds) / 1e6

    async def body(self, job: str, size: int) -> bytes | None:
        """A job's body, fetched outside a script so that its size delays no other call."""
        return await self.pool.download(self.key("body", job), size)
