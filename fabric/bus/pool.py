"""Calls to the server that holds one hash tag, wherever a failover or a resharding takes it."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fabric.bus import connection as connections
from fabric.bus.address import Address, Node
from fabric.bus.connection import Argument, ErrorReply, RedisConnection, pack, pack_large
from fabric.bus.errors import ScriptError, TooFewReplicas, permanent_error, unavailable
from fabric.bus.keys import slot_of
from fabric.bus.scripts import Script
from fabric.bus.topology import PrimaryLocator
from fabric.logs import RateLimitedLog

REPLY_TIMEOUT = 3.0
"""Seconds for which a call may make no progress on its socket."""
LARGE_UPLOAD = 2 << 20
"""A command above this size has a connection to itself. Batches of flushes and small submits stay below."""

_CONNECTIONS = 8
_BYTES_IN_FLIGHT = 2 << 20  # of large transfers, each way: 170 ms of a 100 Mbit/s link
_DOWNLOAD_CHUNK = 1 << 20
# The end of an upload waits in the buffers of kernels and proxies, where its progress cannot be seen.
_BUFFERED_BYTES, _SLOWEST_RATE = 8 << 20, 1 << 20
_REPLICA_WAIT_MS = 2000
_SENTINEL_ANSWER_TTL = 1.5  # a subscription asks more often, so calls wait for an answer only without one


class _Bulkhead:
    """Connections for one kind of traffic, which therefore never waits behind another kind."""

    def __init__(self) -> None:
        self.idle: list[RedisConnection] = []
        self.slots = asyncio.Semaphore(_CONNECTIONS)
        self._reserving = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def reserve(self, size: int) -> AsyncIterator[None]:
        """Takes slots in proportion to a transfer's size, which bounds the bytes queued on a slow link."""
        async with contextlib.AsyncExitStack() as held:
            async with self._reserving:  # two transfers that each held half of their slots would deadlock
                for _ in range(min(_CONNECTIONS, math.ceil(size * _CONNECTIONS / _BYTES_IN_FLIGHT))):
                    await held.enter_async_context(self.slots)
            yield


class RedisPool:
    """A few connections, each with one call at a time.

    A call whose reply is lost is made again, so every script is written to be repeated.
    """

    def __init__(self, address: Address, tag: str) -> None:
        self.address = address
        self.primary: Node | None = None
        self.watchers: set[asyncio.Event] = set()
        """Each is set whenever calls may have begun to go to another server."""
        self._locator = PrimaryLocator(address, slot_of(tag))
        self._small, self._uploads, self._downloads = _Bulkhead(), _Bulkhead(), _Bulkhead()
        self._generation = 0  # a connection from an earlier one may lead to a former primary
        self._sentinels_asked = time.monotonic() if address.kind == "sentinel" else None
        self._unreachable_since = -math.inf  # so that a wrong address is reported at once
        self._log = RateLimitedLog(logging.getLogger(__name__))

    async def call(self, *command: Argument, expect: int = 0) -> Any:
        """Runs a command. `expect` is the size of the reply, if that may be large."""
        return await self._retry(pack(command), expect=expect)

    async def run(
        self, script: Script, keys: Sequence[Argument], args: Sequence[Argument], *, replicas: int = 0
    ) -> Any:
        """Runs a script, and then waits until this many replicas have its writes."""
        rest = (len(keys), *keys, *args)
        try:
            return await self._retry(pack((b"EVALSHA", script.sha, *rest)), script.name, replicas)
        except ErrorReply:  # NOSCRIPT, the only one that is not translated
            return await self._retry(pack((b"EVAL", script.text, *rest)), script.name, replicas)

    async def upload(self, key: str, value: bytes, lifetime_ms: int) -> None:
        """Stores a string, unless the key exists."""
        await self._retry(pack_large(b"SET", key.encode(), value, b"NX", b"PX", b"%d" % lifetime_ms))

    async def download(self, key: str, size: int) -> bytes | None:
        """A string that never changes, or None if it is gone. Other calls pass between its chunks."""
        if size <= _DOWNLOAD_CHUNK:
            value: bytes | None = await self.call("GET", key, expect=size)
            return value
        chunks = []
        for start in range(0, size, _DOWNLOAD_CHUNK):
            length = min(_DOWNLOAD_CHUNK, size - start)
            chunks.append(await self.call("GETRANGE", key, start, start + length - 1, expect=length))
            if len(chunks[-1]) < length:
                return None
        return b"".join(chunks)

    async def connect(self) -> RedisConnection:
        """A new connection to the primary."""
        self.primary = primary = self.primary or await self._locator.primary()
        async with asyncio.timeout(REPLY_TIMEOUT):
            return await connections.connect(self.address, primary)

    async def follow_sentinels(self) -> None:
        """Leaves a primary that was replaced while it still answers, as its writes will be lost."""
        if self._sentinels_asked is None:
            return
        self._sentinels_asked = time.monotonic()
        try:
            if (primary := await self._locator.primary()) != self.primary:
                await self.reset(primary)
                self._notify_watchers()
        except (ErrorReply, OSError) as error:
            self._log.info("No Sentinel answers (%r), so calls stay with the last known primary.", error)
        self._sentinels_asked = time.monotonic()

    async def reset(self, primary: Node | None = None) -> None:
        """Closes the connections. The next call finds the primary anew, unless it is given."""
        self.primary = primary
        self._generation += 1
        for bulkhead in (self._small, self._uploads, self._downloads):
            while bulkhead.idle:
                await bulkhead.idle.pop().close()

    async def _retry(self, packed: bytes, script: str = "", replicas: int = 0, expect: int = 0) -> Any:
        """Makes a call until it succeeds, fails for good, or has failed for `patience` seconds."""
        if self._sentinels_asked and time.monotonic() > self._sentinels_asked + _SENTINEL_ANSWER_TTL:
            await self.follow_sentinels()
        backoff, failing_since = 0.0, math.inf
        while True:
            try:
                reply = await self._send(packed, replicas, expect)
            except (ErrorReply, OSError) as error:
                failing_since = await self._recover(error, script, failing_since)
                await asyncio.sleep(backoff)
                backoff = min(2 * backoff + 0.01, 0.2)
            else:
                self._unreachable_since = math.inf
                return reply

    async def _send(self, packed: bytes, replicas: int, expect: int) -> Any:
        if not expect and len(packed) <= LARGE_UPLOAD:
            async with self._small.slots:
                return await self._exchange(self._small.idle, packed, replicas)
        bulkhead = self._downloads if expect else self._uploads
        async with bulkhead.reserve(expect or len(packed)):
            return await self._exchange(bulkhead.idle, packed, replicas)

    async def _exchange(self, idle: list[RedisConnection], packed: bytes, replicas: int) -> Any:
        generation = self._generation
        if idle:
            connection = idle.pop()
        else:
            connection = await self.connect()
            self._notify_watchers()  # one address can lead to a new primary
        try:
            timeout = REPLY_TIMEOUT + min(len(packed), _BUFFERED_BYTES) / _SLOWEST_RATE
            reply = await connection.ask(packed, timeout)
            if replicas:
                wait = pack(("WAIT", replicas, _REPLICA_WAIT_MS))
                confirmed = await connection.ask(wait, REPLY_TIMEOUT + _REPLICA_WAIT_MS / 1000)
                if confirmed < replicas:
                    raise TooFewReplicas(
                        f"Only {confirmed} of {replicas} replicas confirmed the job. Check them."
                    )
            return reply
        finally:
            if connection.idle and generation == self._generation:
                idle.append(connection)
            else:
                await connection.close()

    async def _recover(self, error: ErrorReply | OSError, script: str, failing_since: float) -> float:
        """Raises what the caller should see, or prepares a retry and returns when the failures began."""
        now, moved_to = time.monotonic(), None
        failing_since = min(failing_since, now)
        if isinstance(error, ErrorReply):
            self._unreachable_since = math.inf
            if error.code == "NOSCRIPT":
                raise error
            if permanent := permanent_error(error, self.address, script):
                if isinstance(permanent, ScriptError):  # logged here, as a background task can only carry on
                    self._log.error("%s", permanent, key=script)
                raise permanent from None
            if error.code == "MOVED":
                host, _, port = str(error).split()[-1].rpartition(":")
                moved_to = (host, int(port)) if host not in ("", "?") else None
        else:  # in an outage that has already outlasted `patience`, new calls fail at once
            failing_since = self._unreachable_since = min(failing_since, self._unreachable_since)
        # Even a server that answers may have been replaced, and only a new connection finds its successor.
        await self.reset(moved_to)
        if now > failing_since and now - failing_since >= self.address.patience:  # always one more try
            raise unavailable(error, self.address) from None
        return failing_since

    def _notify_watchers(self) -> None:
        for watcher in self.watchers:
            watcher.set()
