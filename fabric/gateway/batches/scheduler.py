"""Finds what is due in this gateway's file store: batches that no gateway is running, and bytes to delete."""

import asyncio
import collections
import contextlib
import logging
import math
import time
from collections.abc import Container, Iterator
from typing import NoReturn

from msgspec.structs import replace

from fabric.bus.file_index import PAGE
from fabric.bus.schema.files import BatchRecord
from fabric.core.session import Session
from fabric.errors import BusUnavailable, FabricError
from fabric.gateway.batches.lease import Lease, LeaseLost
from fabric.gateway.batches.run import BatchRun
from fabric.gateway.batches.snapshot import SharedSnapshot
from fabric.gateway.errors import public_message
from fabric.gateway.files.service import FILE_PREFIX, FileService
from fabric.gateway.files.store import StoreUnavailable
from fabric.logs import RateLimitedLog

MAX_RUNS = 64
"""Batches that one process runs at once. Once half are taken, the rest are for tenants that have none."""
MAX_TENANT_RUNS = 4

_MAX_WINDING_DOWN = 4  # beyond those limits, so that a cancel or an expiry does not wait for room
_POLL_EVERY = 2.0
_IDENTIFY_EVERY = 30.0
_DELETE_OUTDATED_EVERY = 3600.0
_RETRY_RUN_IN = 3.0

log = logging.getLogger("fabric.gateway")


class BatchScheduler:
    """Every gateway process has one. While nothing is due, it makes one call to Redis at each poll."""

    def __init__(self, session: Session, files: FileService, pipelines: Container[str]) -> None:
        self._session, self._files, self._index, self._pipelines = session, files, files.index, pipelines
        self._store, self._identified = "", -math.inf
        self._runs: set[str] = set()
        self._runs_of = collections.Counter[str]()  # by tenant
        self._winding_down: set[str] = set()  # those that were claimed beyond the limits
        self._validating = asyncio.Lock()
        self._snapshots = SharedSnapshot(session.fleet)
        self._woken, self._purge_due = asyncio.Event(), asyncio.Event()
        self._log = RateLimitedLog(log)

    def wake(self) -> None:
        self._identified = -math.inf
        self._woken.set()

    async def run(self) -> NoReturn:
        """Cancelling it hands its batches over to the other gateways."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._purge_when_due())
            group.create_task(self._delete_outdated())
            while True:
                self._woken.clear()
                with self._carrying_on("look for batches"):
                    await self._poll(group)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_EVERY):
                        await self._woken.wait()

    async def _poll(self, group: asyncio.TaskGroup) -> None:
        if time.monotonic() > self._identified + _IDENTIFY_EVERY:
            self._store, self._identified = await self._files.store.identify(), time.monotonic()
        due = await self._index.due(self._store)
        if due.purges:
            self._purge_due.set()
        for tenant in filter(self._has_room, due.tenants):
            ids = await self._index.unleased(self._store, tenant)
            if not any([await self._claim(id, group) for id in ids if self._has_room(tenant)]):
                await self._index.trim(tenant, self._store, *ids[:1])  # in case Redis has discarded them
        for id in due.endings:
            if len(self._winding_down) < _MAX_WINDING_DOWN and await self._claim(id, group):
                self._winding_down.add(id)

    def _has_room(self, tenant: str) -> bool:
        held = self._runs_of[tenant]
        return held < MAX_TENANT_RUNS and len(self._runs) < (MAX_RUNS // 2 if held else MAX_RUNS)

    async def _claim(self, id: str, group: asyncio.TaskGroup) -> bool:
        if id in self._runs:
            return False
        if lease := await Lease.claim(self._index, id):
            self._runs.add(id)
            self._runs_of[lease.batch.tenant] += 1
            group.create_task(self._run(lease))
        elif not (await self._index.read(BatchRecord, id)).record:
            await self._index.unindex(self._store, id)
        return lease is not None

    async def _run(self, lease: Lease) -> None:
        id, tenant = lease.batch.id, lease.batch.tenant
        fields = {"batch": id, "tenant": tenant}
        log.info("running a batch", extra={"fields": fields})
        try:
            run = BatchRun(
                self._session,
                self._files,
                self._pipelines,
                self._snapshots,
                lease,
                lambda: self._runs_of[tenant],
            )
            async with asyncio.TaskGroup() as group:
                renewals = group.create_task(lease.keep())
                await run.run(self._validating)
                renewals.cancel()
            log.info("a batch ended", extra={"fields": fields | {"status": lease.batch.ending}})
        except asyncio.CancelledError:
            await lease.release()
            raise
        except Exception as error:
            await lease.release(retry_in=_RETRY_RUN_IN, waiting_for=self._report(error, fields))
        finally:
            self._runs.remove(id)
            self._winding_down.discard(id)
            self._runs_of -= collections.Counter([tenant])
            self._woken.set()

    def _report(self, error: BaseException, fields: dict[str, str]) -> str | None:
        """Logs why a run stopped, and returns what its tenant is to be told."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, LeaseLost):
            log.info("lost the lease on a batch", extra={"fields": fields})
            return None
        if isinstance(error, FabricError):
            self._log.warning("The batch %s is paused. %s", fields["batch"], error)
            return public_message(error)
        self._log.exception("The run of the batch %s crashed.", fields["batch"])
        return "The gateway failed. Its log says why"

    async def _purge_when_due(self) -> NoReturn:
        while True:
            await self._purge_due.wait()
            self._purge_due.clear()
            with self._carrying_on("delete files"):
                store = await self._files.store.identify()
                purges = (await self._index.due(store)).purges
                for id in purges:
                    purge = self._files.purge if id.startswith(FILE_PREFIX) else self._purge_parts
                    if not await purge(id):
                        await self._index.unindex(store, id)
                if len(purges) == PAGE:
                    self._purge_due.set()

    async def _purge_parts(self, id: str) -> bool:
        """False if the batch has no record."""
        batch = (await self._index.read(BatchRecord, id)).record
        if batch and batch.ended:
            await self._files.store.delete(batch.folder)
            await self._index.update(BatchRecord, id, lambda batch, _: replace(batch, purge_at=None))
        return batch is not None

    async def _delete_outdated(self) -> NoReturn:
        while True:
            with self._carrying_on("delete outdated files"):
                # Either clock alone could be wrong.
                await self._files.store.delete_outdated(min(await self._index.now(), time.time()))
            await asyncio.sleep(_DELETE_OUTDATED_EVERY)

    @contextlib.contextmanager
    def _carrying_on(self, what: str) -> Iterator[None]:
        """No failure here may stop the gateway. Outages of Redis and of the store are logged elsewhere."""
        try:
            yield
        except (BusUnavailable, StoreUnavailable):
            pass
        except Exception:
            self._log.exception("Could not %s.", what, key=what)
