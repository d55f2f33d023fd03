"""The token path: the new output of all attempts goes to Redis in one call."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from fabric.bus import consumer
from fabric.bus.batcher import MAX_BYTES
from fabric.bus.schema import FlushParams, FlushReply, Update
from fabric.bus.schema.messages import REFUSED
from fabric.bus.shard import Shard
from fabric.errors import FabricError
from fabric.worker.attempt import Attempt

_MAX_ATTEMPTS = 512  # in one call
_FOLD_EVERY = 2.0
# An engine sends a decode step's tokens one stream after another. About how long that takes:
_SEND_PER_STREAM, _LONGEST_SEND = 0.0001, 0.008
# The time between flushes grows with the number of streams, up to this many decode steps.
_INTERVAL_PER_STREAM, _STEPS_PER_FLUSH = 0.0005, 4 / 3


class Outbox:
    """Whatever arrives while a call is in flight goes in the next, so the cost of each falls with the load.

    Redis and each reader's socket pay for a flush however many tokens it holds, so tokens gather for up
    to `max_delay`. They go to the worker's journal, which is later folded into the jobs' own streams.
    A stream's first token, its end and any change in how it can be resumed go to its own stream directly.
    """

    def __init__(
        self,
        shard: Shard,
        worker: str,
        on_release: Callable[[Attempt], None],
        active: Mapping[str, Attempt],
        max_delay: float,
        pace: Callable[[], float | None] = lambda: None,
    ) -> None:
        """`on_release` gets each attempt whose end Redis has taken, or that it has refused.

        `pace` gives the seconds that the engine takes for a decode step, if that is known.
        """
        self._shard, self._worker, self._on_release = shard, worker, on_release
        self._active, self._max_delay, self._pace = active, max_delay, pace
        self._released = 0.0
        self._pending: dict[Attempt, bool] = {}  # with whether each may use the journal
        self._gathering: dict[Attempt, bool] = {}
        self._gather_timer: asyncio.Handle | None = None
        self._wake = asyncio.Event()
        self._epoch, self._entry = "", 0
        self._fenced_out = False
        self._unfolded: dict[Attempt, None] = {}
        self._unconfirmed: set[Attempt] = set()  # the journal may have a record of each whose reply was lost
        self._fold_timer: asyncio.Handle | None = None
        self._fold_due = False

    def flush_now(self, attempt: Attempt) -> None:
        self._pending[attempt] = False
        self._wake.set()

    def flush_soon(self, attempt: Attempt) -> None:
        self._gathering[attempt] = True
        if not self._gather_timer:
            self._gather_timer = asyncio.get_running_loop().call_later(self._delay(), self.release)

    def _delay(self) -> float:
        streams = len(self._active)
        interval = min(streams * _INTERVAL_PER_STREAM, (self._pace() or 0) * _STEPS_PER_FLUSH)
        rest_of_step = min(streams * _SEND_PER_STREAM, _LONGEST_SEND)
        return min(self._max_delay, max(rest_of_step, self._released + interval - time.monotonic()))

    def release(self) -> None:
        """Sends what has gathered."""
        self._gather_timer, self._released = None, time.monotonic()
        if self._gathering:
            self._pending, self._gathering = self._gathering | self._pending, {}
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
        while self._pending or self._fold_due:
            if self._pending:
                await self._send_pending()
            if self._fold_due:
                await self._fold()

    async def _send_pending(self) -> None:
        journaled, updated, updates, size = list[Attempt](), list[Attempt](), list[Update](), 0
        records: defaultdict[bytes, list[bytes]] = defaultdict(list)
        for attempt, may_journal in self._pending.items():
            if may_journal and attempt.readers is not None and (record := attempt.record()):
                journaled.append(attempt)
                records[attempt.readers].append(record)
                size += len(record)
            else:
                updated.append(attempt)
                for update in attempt.updates():
                    updates.append(update)
                    size += len(update.data)
            if size >= MAX_BYTES or len(journaled) + len(updated) == _MAX_ATTEMPTS:
                break
        for attempt in (*journaled, *updated):
            del self._pending[attempt]
            self._gathering.pop(attempt, None)

        params = FlushParams(self._worker)
        if records:
            params.epoch, params.entry = self._epoch, self._next_entry()
        try:
            reply = await consumer.flush(self._shard, params, updates, records)
        except BaseException:
            self._pending |= dict.fromkeys((*journaled, *updated), False)
            self._unconfirmed.update(journaled)
            raise
        self._settle(updated, reply)
        self._unconfirmed.difference_update(updated)
        if reply.epoch is not None:
            self._start_epoch(reply.epoch, reply.readers, journaled)
        elif journaled:
            self._fenced_out = False
            if self._unconfirmed:
                self._unconfirmed.difference_update(journaled)
            for attempt in journaled:
                attempt.acknowledge_record()
                self._unfolded[attempt] = None

    def _next_entry(self) -> int:
        self._fold_timer = self._fold_timer or asyncio.get_running_loop().call_later(
            _FOLD_EVERY, self._request_fold
        )
        self._entry += 1
        return self._entry

    def _start_epoch(self, epoch: str, readers: Mapping[str, bytes], refused: Sequence[Attempt]) -> None:
        """The refused records are sent again. After two refusals in a row, they bypass the journal."""
        for attempt in {*self._active.values(), *self._pending, *self._gathering, *refused}:
            attempt.readers = readers.get(attempt.token)
        self._pending = dict.fromkeys(refused, not self._fenced_out) | self._pending
        self._unconfirmed.update(refused)  # a repeated call is refused too
        self._epoch, self._fenced_out = epoch, True

    def _request_fold(self) -> None:
        self._fold_timer, self._fold_due = None, True
        self._wake.set()

    async def _fold(self) -> None:
        """Moves all that the journal has to the jobs' own streams, and empties the journal."""
        while self._fold_due:
            attempts, updates, size = list[Attempt](), list[Update](), 0
            for attempt in list(self._unfolded)[:_MAX_ATTEMPTS]:
                if not (update := attempt.fold()):
                    del self._unfolded[attempt]
                    continue
                attempts.append(attempt)
                updates.append(update)
                if (size := size + len(update.data)) >= MAX_BYTES:
                    break
            is_last = len(attempts) == len(self._unfolded)
            params = FlushParams(self._worker, entry=self._entry + 1, trim=is_last and not self._unconfirmed)
            self._settle(attempts, await consumer.flush(self._shard, params, updates))
            self._fold_due = not is_last

    def _settle(self, updated: Sequence[Attempt], reply: FlushReply) -> None:
        for attempt in updated:
            self._unfolded.pop(attempt, None)
            attempt.readers = reply.readers.get(attempt.token, attempt.readers)
            if (size := reply.unapplied.get(attempt.token)) == REFUSED:
                self._pending.pop(attempt, None)
                self._unconfirmed.discard(attempt)
                attempt.readers = None
                self._on_release(attempt)
            elif size is not None:
                attempt.rewind(size)
                self._pending[attempt] = False
            elif attempt.acknowledge():
                self._pending[attempt] = False
            elif attempt.settled:
                self._on_release(attempt)
