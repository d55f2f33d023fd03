"""Keeps a window of a batch's requests in flight, and saves their results."""

import asyncio
import collections
import contextlib
from collections.abc import Callable
from typing import NoReturn

from fabric.errors import (
    BusUnavailable,
    FabricError,
    InvalidRequest,
    QueueFull,
    StreamInterrupted,
    UnknownModel,
)
from fabric.fleet import Fleet
from fabric.gateway.batches import lines
from fabric.gateway.batches.breaker import MAX_TRIES, CircuitBreaker
from fabric.gateway.batches.jobs import BatchJobs
from fabric.gateway.batches.lease import Lease
from fabric.gateway.batches.lines import Span
from fabric.gateway.batches.parts import Answer, PartWriter
from fabric.gateway.batches.snapshot import SharedSnapshot
from fabric.gateway.errors import Forbidden, RateLimited, public_message
from fabric.gateway.files.service import FileService, QuotaExceeded
from fabric.gateway.files.store import CHUNK
from fabric.protocol.batch import RequestLine
from fabric.sdk.window import Window

MAX_WINDOW = 10_000

_SAVE_EVERY = 1.0
_CHECK_EVERY = 2.0
_MIN_PART = 16  # lines, unless `_SAVE_EVERY` passes first
_MAX_UNSENT = 32  # requests that are in memory because Redis has not accepted them yet
_MAX_DROPS = 3
_FIRST_BACKOFF, _MAX_BACKOFF = 0.05, 2.0


class Execution:
    def __init__(
        self,
        snapshots: SharedSnapshot,
        files: FileService,
        lease: Lease,
        jobs: BatchJobs,
        parts: PartWriter,
        siblings: Callable[[], int],
    ) -> None:
        """`siblings` counts the tenant's batches that this process is running, this one included."""
        self._files, self._lease, self._jobs, self._parts = files, lease, jobs, parts
        self._snapshots, self._siblings = snapshots, siblings
        self._window = Window(self._fleet, set(lease.batch.models.values()), jobs.requires, None)
        self._in_flight = self._unsent = self._unsent_bytes = self._submitting = 0
        self._changed = asyncio.Event()  # what `_until` waits for may now hold
        self._save_due = asyncio.Event()
        self._retrying = asyncio.Lock()
        self._stopping = False
        self._breaker = CircuitBreaker(lease)
        self._set_aside = collections.deque[tuple[Span, int]]()  # lines that an outage failed, and how often

    async def run(self) -> None:
        """Returns once every request has a result, or the batch's `ending` is set. It cancels no job."""
        await self._check_quota()
        with contextlib.closing(self._window):
            async with asyncio.TaskGroup() as group:
                feeder, watcher = group.create_task(self._feed()), group.create_task(self._watch_limits())
                feeder.add_done_callback(lambda _: self._save_due.set())
                while not (feeder.done() or self._lease.batch.ending):
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_SAVE_EVERY):
                            await self._save_due.wait()
                    self._save_due.clear()
                    saved = await self._parts.save()
                    self._changed.set()
                    await self._jobs.forget(saved)
                feeder.cancel()
                watcher.cancel()
            # A submit that was cut short could still reach Redis, after the search for jobs to cancel.
            self._stopping = True
            await self._until(lambda: not self._submitting)

    async def _feed(self) -> None:
        async for span, line in self._parts.remaining():
            await self._start(span, line, tries=1)
            # New lines probe an outage, since those that have failed may be at fault themselves.
            while len(self._set_aside) > (MAX_WINDOW if self._breaker.is_open else 0):
                await self._start_again()
        while self._in_flight or self._set_aside:
            await self._until(lambda: bool(self._set_aside) or not self._in_flight)
            if self._set_aside:
                await self._start_again()
        await self._window.drain()

    async def _start(self, span: Span, line: RequestLine, tries: int) -> None:
        await self._window.room()
        await self._breaker.pace()
        await self._until(self._has_room)  # last, since a limit may be reached during the other waits
        self._parts.begin(span)
        self._in_flight += 1
        self._hold(span, 1)
        self._window.start(self._run_request(span, line, tries))

    async def _start_again(self) -> None:
        span, tries = self._set_aside.popleft()
        await self._start(span, await self._read_again(span), tries + 1)

    async def _read_again(self, span: Span) -> RequestLine:
        again = lines.read_requests(self._files.store, self._lease.batch.input, [span])
        [line] = [request async for _, request in again]
        return line

    def _has_room(self) -> bool:
        # Half of a limit on jobs is left for the interactive requests of the same key or tenant.
        return (
            self._in_flight < min(MAX_WINDOW, max(1, self._jobs.max_jobs // (2 * self._siblings())))
            and self._unsent < _MAX_UNSENT
            and self._unsent_bytes < CHUNK
            and self._parts.unsaved_lines < 2 * self._part_size()
            and self._parts.unsaved_bytes < 2 * CHUNK
            and "quota" not in self._lease.waits
        )

    def _part_size(self) -> int:
        """A quarter of a window, since a job stays in Redis until its line is saved."""
        return max(_MIN_PART, min(self._window.size, MAX_WINDOW) // 4)

    async def _run_request(self, span: Span, line: RequestLine, tries: int) -> None:
        custom_id, drops = line.custom_id, 0
        try:
            while True:
                try:
                    job = await self._submit(span.number, line)
                finally:
                    del line
                    self._hold(span, -1)
                result = await self._jobs.result(job) if isinstance(job, str) else job
                # Redis drops an answer that passes a limit on bytes, perhaps for the batch's own other jobs.
                if isinstance(result, StreamInterrupted) and (drops := drops + 1) < _MAX_DROPS:
                    await self._jobs.forget([str(job)])
                elif result and await self._breaker.explains(result) and tries < MAX_TRIES:
                    await self._jobs.forget([str(job)])
                    return self._set_aside.append((span, tries))
                elif result:
                    return self._finish(span, custom_id, result)
                await asyncio.sleep(_MAX_BACKOFF / 4)
                async with self._retrying:  # if Redis has lost the whole window, not all is read at once
                    line = await self._read_again(span)
                self._hold(span, 1)
        finally:
            self._in_flight -= 1
            self._changed.set()

    def _finish(self, span: Span, custom_id: str | int, result: Answer | FabricError) -> None:
        self._parts.end(span, custom_id, result)
        if self._parts.unsaved_lines >= self._part_size() or self._parts.unsaved_bytes >= CHUNK:
            self._save_due.set()

    async def _submit(self, number: int, line: RequestLine) -> str | FabricError:
        """The request's job, or why it can have none. A refusal that may pass is waited out."""
        if outcome := await self._try_submit(number, line):
            return outcome
        async with self._retrying:  # one request at a time asks again
            backoff = _FIRST_BACKOFF
            while not (outcome := await self._try_submit(number, line)):
                self._save_due.set()  # jobs that have ended count toward a limit on bytes until then
                await asyncio.sleep(backoff)
                backoff = min(2 * backoff, _MAX_BACKOFF)
            self._lease.waits.pop("refusal", None)
            return outcome

    async def _try_submit(self, number: int, line: RequestLine) -> str | FabricError | None:
        if self._stopping:
            return None
        self._submitting += 1
        try:
            return await self._jobs.submit(number, line)
        except (InvalidRequest, Forbidden) as error:
            return error
        except (QueueFull, RateLimited, BusUnavailable, UnknownModel) as error:
            self._lease.waits["refusal"] = public_message(error)[:300]
            return None
        finally:
            self._submitting -= 1
            self._changed.set()

    def _hold(self, span: Span, count: int) -> None:
        self._unsent += count
        self._unsent_bytes += count * (span.end - span.start)
        self._changed.set()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    async def _watch_limits(self) -> NoReturn:
        while True:
            await asyncio.sleep(_CHECK_EVERY)
            with contextlib.suppress(BusUnavailable):
                await self._jobs.authorize()
                await self._check_quota()
            self._changed.set()

    async def _check_quota(self) -> None:
        try:
            await self._files.check_quota(self._lease.batch.tenant)
            self._lease.waits.pop("quota", None)
        except QuotaExceeded as error:
            self._lease.waits["quota"] = str(error)

    async def _fleet(self) -> Fleet:
        """The window asks for it every few seconds."""
        fleet, requires = await self._snapshots.get(), self._jobs.requires
        self._lease.waits.pop("worker", None)
        for model in self._lease.batch.models.values():
            if not fleet.workers_for(model, requires):
                self._lease.waits["worker"] = f"No worker is ready for {' + '.join([model, *requires])}"
        return fleet
