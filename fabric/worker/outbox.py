"""The token path: the new output of all attempts goes to Redis in one call."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from fabric.bus import working
from fabric.bus.batcher import MAX_BYTES
from fabric.bus.shard import Shard
from fabric.errors import FabricError
from fabric.worker.attempt import Attempt

_MAX_UPDATES = 512


class Outbox:
    """Whatever arrives while a call is in flight goes in the next. So a lone token is not delayed,
    and the cost of each falls as the load rises.
    """

    def __init__(self, shard: Shard, worker: str, on_over: Callable[[Attempt], None]) -> None:
        """`on_over` gets each attempt whose end Redis has taken, or that it has refused."""
        self._shard, self._worker, self._on_over = shard, worker, on_over
        self._pending: dict[Attempt, None] = {}
        self._wake = asyncio.Event()

    def post(self, attempt: Attempt) -> None:
        self._pending[attempt] = None
        self._wake.set()

    async def run(self) -> NoReturn:
        while True:
            await self._wake.wait()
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
            try:
                unapplied = await working.flush(self._shard, self._worker, updates)
            except BaseException:
                self._pending |= dict.fromkeys(attempts)
                raise
            for index, attempt in enumerate(attempts):
                if (has := unapplied.get(index)) == working.REFUSED:
                    self._pending.pop(attempt, None)
                    self._on_over(attempt)
                elif has is not None:
                    attempt.rewind(has)
                    self._pending[attempt] = None
                elif attempt.applied():
                    self._pending[attempt] = None
                elif attempt.settled:
                    self._on_over(attempt)
