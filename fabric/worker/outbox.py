"""The token path: the new output of all attempts goes to Redis in one call."""

import asyncio
import time
from collections.abc import Callable, Sized
from typing import NoReturn

from fabric.bus import consumer
from fabric.bus.batcher import MAX_BYTES
from fabric.bus.shard import Shard
from fabric.errors import FabricError
from fabric.worker.attempt import Attempt

_MAX_UPDATES = 512
_PIECES_PER_SECOND = 5000


class Outbox:
    """Whatever arrives while a call is in flight goes in the next. So a lone token is not delayed,
    and the cost of each falls as the load rises.

    Redis and the reader pay for each piece of a stream, however many tokens it holds. So with many
    streams, tokens gather for up to `max_delay`. A stream's first token and its end never wait.
    """

    def __init__(
        self,
        shard: Shard,
        worker: str,
        on_release: Callable[[Attempt], None],
        active: Sized,
        max_delay: float,
    ) -> None:
        """`on_over` gets each attempt whose end Redis has taken, or that it has refused."""
        self._shard, self._worker, self._on_release = shard, worker, on_release
        self._active, self._max_delay = active, max_delay
        self._pending: dict[Attempt, None] = {}
        self._gathering: dict[Attempt, None] = {}
        self._timer: asyncio.Handle | None = None
        self._released = 0.0
        self._wake = asyncio.Event()

    def flush_now(self, attempt: Attempt) -> None:
        self._pending[attempt] = None
        self._wake.set()

    def flush_soon(self, attempt: Attempt) -> None:
        self._gathering[attempt] = None
        if not self._timer:
            due = self._released + min(self._max_delay, len(self._active) / _PIECES_PER_SECOND)
            self._timer = asyncio.get_running_loop().call_later(due - time.monotonic(), self.release)

    def release(self) -> None:
        """Sends what has gathered."""
        self._timer, self._released = None, time.monotonic()
        if self._gathering:
            self._pending |= self._gathering
            self._gathering.clear()
            self._wake.set()

    async def run(self) -> NoReturn:
        while True:
            await self._wake.wait()
            if len(self._active) > 1:  # an end comes one turn of the loop after the last output
                await asyncio.sleep(0)
            self._wake.clear()
            try:
                await self.flush()
            except FabricError:  # the heartbeat says so in the log; the engines keep generating
                await asyncio.sleep(0.1)
                self._wake.set()

    async def flush(self) -> None:
        while self._pending:
            attempts, updates, size = [], [], 0
            for attempt in self._pending:
                attempts.append(attempt)
                updates.append(update := attempt.update())
                size += len(update[3])
                if size >= MAX_BYTES or len(updates) == _MAX_UPDATES:
                    break
            for attempt in attempts:
                del self._pending[attempt]
                self._gathering.pop(attempt, None)
            try:
                unapplied = await consumer.flush(self._shard, self._worker, updates)
            except BaseException:
                self._pending |= dict.fromkeys(attempts)
                raise
            for index, attempt in enumerate(attempts):
                if (has := unapplied.get(index)) == consumer.REFUSED:
                    self._pending.pop(attempt, None)
                    self._on_release(attempt)
                elif has is not None:
                    attempt.rewind(has)
                    self._pending[attempt] = None
                elif attempt.acknowledge():
                    self._pending[attempt] = None
                elif attempt.settled:
                    self._on_release(attempt)
