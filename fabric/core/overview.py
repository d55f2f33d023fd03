"""The fleet and its last ten minutes, as the console shows them."""

import asyncio
import collections
import contextlib
import math
import statistics

from msgspec import Struct

from fabric.bus import history
from fabric.core.inspector import Inspector
from fabric.errors import BusUnavailable
from fabric.fleet import Fleet, Queue

_STEP = 5  # seconds between samples
_SAMPLES = 120


class FleetSample(Struct, frozen=True, kw_only=True):
    """The five seconds up to `time`. Rates are by the second, of the jobs that ended. Null is not known."""

    time: float
    requests: float | None = None
    failed: float | None = None
    input_tokens: float | None = None
    output_tokens: float | None = None
    ttft_p50: float | None = None
    """Seconds from submission to the first token, of streamed jobs."""
    ttft_p95: float | None = None
    queued: int | None = None
    """This and `running` are known only for the times when someone was watching through this gateway."""
    running: int | None = None


class Overview(Struct, frozen=True, kw_only=True):
    """The fleet at `time`, on Redis's clock, with what waits and the recent samples, the oldest first."""

    time: float
    fleet: Fleet
    queues: list[Queue]
    samples: list[FleetSample]


class _Interval(Struct):
    """What is known of one sample's time."""

    requests: int = 0
    failed: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    ttfts: list[float] = []
    queued: int | None = None
    running: int | None = None

    def sample(self, end: float, has_history: bool) -> FleetSample:
        if not has_history:
            return FleetSample(time=end, queued=self.queued, running=self.running)
        self.ttfts.sort()
        return FleetSample(
            time=end,
            requests=self.requests / _STEP,
            failed=self.failed / _STEP,
            input_tokens=self.input_tokens / _STEP,
            output_tokens=self.output_tokens / _STEP,
            ttft_p50=statistics.median(self.ttfts) if self.ttfts else None,
            ttft_p95=self.ttfts[math.ceil(0.95 * len(self.ttfts)) - 1] if self.ttfts else None,
            queued=self.queued,
            running=self.running,
        )


class Sampler:
    """Reads Redis only when asked, and of the history only what is new.

    The rates come from that history, so every gateway shows the same, from the first look on.
    """

    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector
        self._lock = asyncio.Lock()
        self._newest: dict[int, history.HistoryEntry] = {}  # by shard: the last that was counted
        self._steps = collections.defaultdict[int, _Interval](_Interval)  # by Unix time // _STEP
        self._known_from = 0.0

    async def overview(self) -> Overview:
        fleet, now = await self._inspector.fleet(), await self._inspector.bus.shard(0).time()
        current = int(now // _STEP)
        first = current - _SAMPLES
        for shard in fleet.shards:
            with contextlib.suppress(BusUnavailable):  # the next snapshot warns of it
                async with self._lock:
                    await self._add_ended(shard.number, first * _STEP, shard.settings.history, now)
        self._steps[current].queued = sum(model.queued for model in fleet.models)
        self._steps[current].running = sum(model.running for model in fleet.models)
        for old in [step for step in self._steps if step < first]:
            del self._steps[old]
        samples = [
            self._steps[step].sample((step + 1) * _STEP, has_history=step * _STEP >= self._known_from)
            for step in range(first, current)
        ]
        return Overview(time=now, fleet=fleet, queues=fleet.queues(), samples=samples)

    async def _add_ended(self, shard: int, since: float, remembered: int, now: float) -> None:
        # Nothing is counted until all is read, so that a request that is cancelled meanwhile loses nothing.
        newest, jobs = None, []
        async for entry in history.latest(self._inspector.bus.shard(shard), self._newest.get(shard)):
            newest = newest or entry
            if entry.record.ended < since * 1000:
                break
            jobs.append(entry.record)
        if newest:
            self._newest[shard] = newest
        if len(jobs) >= 0.9 * remembered:  # the history may have dropped some before they were read
            self._known_from = max(self._known_from, jobs[-1].ended / 1000 if jobs else now)
        for job in jobs:
            step = self._steps[job.ended // (_STEP * 1000)]
            step.requests += 1
            step.failed += job.state == "failed"
            step.input_tokens += job.input_tokens
            step.output_tokens += job.output_tokens
            if job.first_output:
                step.ttfts.append((job.first_output - job.submitted) / 1000)
