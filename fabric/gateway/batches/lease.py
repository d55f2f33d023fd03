"""The right to run a batch. It lasts a few seconds, and every write to the batch's record renews it."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable
from typing import NoReturn, Self

from msgspec.structs import replace

from fabric.bus.file_index import Change, FileIndex
from fabric.bus.schema.files import BatchError, BatchRecord, Ending
from fabric.errors import BusUnavailable, FabricError

DURATION = 10.0
RENEW_EVERY = 1.0


class LeaseLost(Exception):
    """Another run has the batch."""


class Lease:
    """Its token is the fence: a run that was frozen, and wakes after another took over, can write nothing."""

    def __init__(self, index: FileIndex, batch: BatchRecord, asked_at: float) -> None:
        self.batch, self.token = batch, batch.lease
        self.waits: dict[str, str] = {}
        """Why there is no progress, by the kind of cause. The next write stores one as `waiting_for`."""
        self._index = index
        self._renewed = asked_at
        self._writing = asyncio.Lock()

    @classmethod
    async def claim(cls, index: FileIndex, id: str) -> Self | None:
        token, asked_at = secrets.token_hex(6), time.monotonic()

        def take(batch: BatchRecord, now: float) -> BatchRecord | None:
            if batch.ended or batch.lease_until > now:
                return None
            return replace(batch, lease=token, lease_until=now + DURATION)

        batch = await index.update(BatchRecord, id, take)
        return cls(index, batch, asked_at) if batch else None

    @property
    def now(self) -> float:
        """About the time on Redis's clock."""
        return self.batch.lease_until - DURATION + time.monotonic() - self._renewed

    async def keep(self) -> NoReturn:
        """Renews the lease, which also brings word of a cancel."""
        while True:
            await asyncio.sleep(RENEW_EVERY)
            if not self.batch.ended:
                await self.update()

    async def confirm(self) -> None:
        """Raises unless the lease still holds. It asks Redis only if the lease is near its end."""
        if time.monotonic() > self._renewed + DURATION / 2:
            await self.update()

    async def update(
        self, change: Callable[[BatchRecord, float], BatchRecord] = lambda batch, _: batch, *others: Change
    ) -> None:
        """Stores what `change` makes of the record and the time, and makes the other changes with it.

        It waits out an outage of Redis. A reply may be lost, so `change` may be given its own result.
        """
        async with self._writing:
            while True:
                try:
                    if await self._try_update(change, others):
                        return
                except BusUnavailable:
                    await asyncio.sleep(RENEW_EVERY)

    async def end_as(self, ending: Ending, *errors: BatchError) -> None:
        """Decides how the batch will end, unless that is decided."""
        await self.update(
            lambda batch, _: batch if batch.ending else replace(batch, ending=ending, errors=errors)
        )

    async def release(self, *, retry_in: float = 0, waiting_for: str | None = None) -> None:
        """Lets any gateway claim the batch. If Redis is away, the lease runs out instead."""

        def let_go(batch: BatchRecord, now: float) -> BatchRecord | None:
            if batch.lease != self.token or batch.ended:
                return None
            return replace(batch, lease="", lease_until=now + retry_in, waiting_for=waiting_for)

        with contextlib.suppress(FabricError, TimeoutError):
            async with asyncio.timeout(RENEW_EVERY):
                await self._index.update(BatchRecord, self.batch.id, let_go)

    async def _try_update(
        self, change: Callable[[BatchRecord, float], BatchRecord], others: tuple[Change, ...]
    ) -> bool:
        asked_at = time.monotonic()
        batch, now, stored = await self._index.read(BatchRecord, self.batch.id)
        if batch is None and now < self.batch.expires:  # Redis came back empty
            batch = self.batch
        if batch is None or batch.lease != self.token:
            raise LeaseLost
        if batch.lease_until < self.batch.lease_until:
            # A failover lost this run's last writes. Only a cancel can be newer than what it remembers.
            cancel = {} if self.batch.ending else {"ending": batch.ending, "cancelling": batch.cancelling}
            batch = replace(self.batch, **cancel)
        if not batch.ended:
            if now >= batch.expires and not batch.ending:
                batch = replace(batch, ending="expired")
            waiting_for = next(iter(self.waits.values()), None)
            batch = replace(change(batch, now), lease_until=now + DURATION, waiting_for=waiting_for)
            if not await self._index.write(
                batch.tenant, batch.store, Change(batch.id, stored, batch), *others
            ):
                if others and (await self._index.read(BatchRecord, batch.id)).stored == stored:
                    raise LeaseLost  # it is one of the others that has changed, so the run must start again
                return False
        self.batch, self._renewed = batch, asked_at
        return True
