"""Calls to the server that holds one hash tag, wherever a failover or a resharding takes it."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Sequence
from typing import Any

from redis import exceptions

from fabric.bus.address import Address, Node
from fabric.bus.connection import Argument, RedisConnection, pack
from fabric.bus.errors import BusRefused as BusRefused
from fabric.bus.errors import RateLimitedLog, ScriptError, TooFewReplicas
from fabric.bus.keys import slot_of
from fabric.bus.scripts import Script
from fabric.bus.topology import Locator
from fabric.errors import BusUnavailable, QueueFull

REPLY_TIMEOUT = 3.0
_SLOWEST_TRANSFER = 1 << 20  # bytes a second, for the time that a large call or reply gets on top
_CONNECTIONS = 8
_REPLICA_WAIT_MS = 2000
_SENTINELS_BELIEVED = 1.5  # a subscription asks them more often, so only a link with none waits for it
_PASSING = (  # ASK and TRYAGAIN are waited out, not followed: a shard moves whole or not at all
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.AskError,
    exceptions.TryAgainError,
    exceptions.ClusterDownError,
    OSError,
)
_IN_SCRIPT = re.compile(r"user_script:\d+")
_DENIED = re.compile(r"ACL failure|The user executing|no permissions", re.IGNORECASE)


class RedisPool:
    """A few connections, each with one call at a time.

    A call whose reply is lost is made again, so every script is written to be repeated.
    """

    def __init__(self, address: Address, tag: str) -> None:
        self.address = address
        self.primary: Node | None = None
        self._locator = Locator(address, slot_of(tag))
        self._idle: list[RedisConnection] = []
        self._era = 0  # connections of an earlier one may lead to a former primary
        self._log = RateLimitedLog(logging.getLogger(__name__))
        self._turns = asyncio.Semaphore(_CONNECTIONS)
        self._followed = time.monotonic() if address.kind == "sentinel" else None
        self._down_since: float | None = -address.patience  # so the first failure is reported at once

    async def call(self, *command: Argument, expect: int = 0) -> Any:
        """Runs a command. `expect` is the size of the reply, if that may be large."""
        return await self._persist(pack(command), expect, 0)

    async def run(
        self, script: Script, keys: Sequence[Argument], args: Sequence[Argument], *, replicas: int = 0
    ) -> Any:
        """Runs a script, and then waits until this many replicas have its writes."""
        rest = (len(keys), *keys, *args)
        try:
            return await self._persist(pack((b"EVALSHA", script.sha, *rest)), 0, replicas, script.name)
        except exceptions.NoScriptError:
            return await self._persist(pack((b"EVAL", script.text, *rest)), 0, replicas, script.name)

    async def connect(self) -> RedisConnection:
        """A new connection to the primary."""
        self.primary = self.primary or await self._locator.primary()
        connection = self.address.dial(self.primary)
        async with asyncio.timeout(REPLY_TIMEOUT):
            await connection.connect()  # type: ignore[no-untyped-call]
        return RedisConnection(connection)

    async def follow_sentinels(self) -> None:
        """Leaves a primary that was replaced while it still answers, as its writes will be lost."""
        if self._followed is None:
            return
        self._followed = time.monotonic()
        with contextlib.suppress(exceptions.RedisError, OSError):  # with no Sentinel, nothing has changed
            if (primary := await self._locator.primary()) != self.primary:
                await self.reset(primary)
        self._followed = time.monotonic()

    async def reset(self, primary: Node | None = None) -> None:
        """Closes the connections. The next call finds the primary anew, unless it is given."""
        idle, self._idle, self.primary = self._idle, [], primary
        self._era += 1
        for wire in idle:
            await wire.close()

    async def _persist(self, packed: bytes, expect: int, replicas: int, script: str = "") -> Any:
        pause, timeout = 0.0, REPLY_TIMEOUT + (len(packed) + expect) / _SLOWEST_TRANSFER
        if self._followed is not None and time.monotonic() > self._followed + _SENTINELS_BELIEVED:
            await self.follow_sentinels()
        while True:
            try:
                async with self._turns:
                    reply = await self._exchange(packed, timeout, replicas)
            except exceptions.NoScriptError:
                raise
            except (exceptions.RedisError, OSError) as error:
                await self._recover(error, script)
                await asyncio.sleep(pause)
                pause = min(2 * pause + 0.01, 0.2)
            else:
                self._down_since = None
                return reply

    async def _exchange(self, packed: bytes, timeout: float, replicas: int) -> Any:
        era = self._era
        wire = self._idle.pop() if self._idle else await self.connect()
        try:
            reply = await wire.ask(packed, timeout)
            if replicas:
                wait = pack(("WAIT", replicas, _REPLICA_WAIT_MS))
                if (confirmed := await wire.ask(wait, REPLY_TIMEOUT + _REPLICA_WAIT_MS / 1000)) < replicas:
                    raise TooFewReplicas(
                        f"Only {confirmed} of {replicas} replicas confirmed the job. Check them."
                    )
            return reply
        finally:
            if wire.idle and era == self._era:
                self._idle.append(wire)
            else:
                await wire.close()

    async def _recover(self, error: Exception, script: str) -> None:
        """Gets ready to try again, or raises what the caller should see."""
        where = f"Redis at {self.address.shown}"
        moved = isinstance(error, exceptions.MovedError)
        if isinstance(error, exceptions.OutOfMemoryError):
            raise QueueFull(f"{where} is out of memory. Try again when jobs have finished.") from None
        if isinstance(error, exceptions.AuthenticationError):
            raise BusRefused(f"{where} refused the login. Check the user and password in the URL.") from None
        if moved and self.address.kind != "cluster":
            raise BusRefused(f"{where} is part of a Cluster. Use a redis+cluster:// URL.") from None
        if not isinstance(error, _PASSING):
            if script and _IN_SCRIPT.search(str(error)) and not _DENIED.search(str(error)):
                # Logged here, since most callers are background tasks that can only carry on.
                self._log.error("The script %s failed in Redis: %.300r", script, str(error), key=script)
                raise ScriptError(f"The script {script} failed in Redis: {error!s:.300}") from None
            raise BusRefused(f"{where} refused a call: {error}") from None

        await self.reset(error.node_addr if isinstance(error, exceptions.MovedError) and error.host else None)
        now = time.monotonic()
        if self._down_since is None:
            self._down_since = now
        elif now - self._down_since >= self.address.patience:
            why = str(error) or "no reply in time"
            raise BusUnavailable(
                f"{where} cannot be reached ({why.rstrip('.')}). "
                "Start it, or set --redis or FABRIC_REDIS_URL."
            ) from None
