"""Sends load, closed-loop or Poisson, and times every chunk of every answer."""

import asyncio
import itertools
import math
import random
from array import array
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from fabric.bench.report import Percentiles, Report
from fabric.bench.targets import Target
from fabric.errors import FabricError, JobTimeout
from fabric.sdk.bodies import Prompt

_WORDS = ("time", "year", "day", "world", "life", "hand", "place", "week", "water", "light", "road")
_TASK = "Write a long story with these words:"


@dataclass(frozen=True, kw_only=True)
class Load:
    """`rate` arrivals a second or else `concurrency` callers, until `requests` or `seconds` run out."""

    concurrency: int = 1
    rate: float | None = None
    requests: int | None = None
    seconds: float = math.inf
    prompt_tokens: int = 100
    max_tokens: int = 100
    timeout: float = 300
    seed: int = 0
    """Fixes the times of arrival."""


@dataclass(slots=True)
class Sample:
    """One request. Times are `perf_counter`'s."""

    began: float
    ended: float = 0
    outputs: "array[float]" = field(default_factory=lambda: array("d"))
    tokens: int = 0
    error: FabricError | None = None
    text: str = ""


def prompt(tokens: int) -> str:
    """Short common words, about a token each. Never seeded: a repeat would be answered from a cache."""
    return " ".join(
        [f"{random.SystemRandom().getrandbits(32):08x}", _TASK, *random.choices(_WORDS, k=tokens)]
    )


async def sample(
    target: Target, prompt: Prompt, max_tokens: int, *, timeout: float = Load.timeout, due: float = math.inf
) -> Sample:
    """Times one request, from when it was `due` if it starts late, which avoids coordinated omission."""
    timing, texts = Sample(min(due, perf_counter())), []

    def on_output(text: str) -> None:
        timing.outputs.append(perf_counter())
        texts.append(text)

    try:
        async with asyncio.timeout(timeout):
            timing.tokens = await target.ask(prompt, max_tokens, on_output) or len(timing.outputs)
    except TimeoutError:
        timing.error = JobTimeout(f"No whole answer within {timeout:g} s")
    except FabricError as error:
        timing.error = error
    timing.ended, timing.text = perf_counter(), "".join(texts)
    return timing


async def run(target: Target, load: Load, on_end: Callable[[Sample], None] = lambda _: None) -> Report:
    """Sends the load, and waits for the answers that are still on their way when it ends."""
    totals, began = _Totals(), perf_counter()
    remaining = iter(range(load.requests)) if load.requests else itertools.count()

    async def send(due: float = math.inf) -> None:
        timing = await sample(
            target, prompt(load.prompt_tokens), load.max_tokens, timeout=load.timeout, due=due
        )
        totals.add(timing)
        on_end(timing)

    async def closed_loop() -> None:
        while perf_counter() - began < load.seconds and next(remaining, None) is not None:
            await send()
            await asyncio.sleep(0)  # a request that fails at once never yields to the event loop

    if load.rate:
        await on_schedule(send, itertools.islice(arrivals(load.rate, load.seconds, load.seed), load.requests))
    else:
        await asyncio.gather(*(closed_loop() for _ in range(load.concurrency)))
    # The last Poisson arrival may come well before the end, but throughput is over the whole duration.
    least = 0 if totals.count == load.requests else load.seconds
    return totals.report(load, max(perf_counter() - began, least))


def arrivals(rate: float, seconds: float, seed: int) -> Iterator[float]:
    """A Poisson process, as seconds from its start, which is its first arrival."""
    at, chance = 0.0, random.Random(seed)
    while at < seconds:
        yield at
        at += chance.expovariate(rate)


async def on_schedule(send: Callable[[float], Coroutine[Any, Any, None]], times: Iterable[float]) -> None:
    """Starts `send(due)` at each time, however many are still running."""
    began = perf_counter()
    async with asyncio.TaskGroup() as sending:
        for at in times:
            await asyncio.sleep(began + at - perf_counter())
            sending.create_task(send(began + at))


class _Totals:
    def __init__(self) -> None:
        self.count = self._tokens = 0
        self._errors: Counter[str] = Counter()
        self._first_tokens, self._gaps, self._latencies = array("d"), array("d"), array("d")

    def add(self, timing: Sample) -> None:
        self.count += 1
        if timing.error:
            self._errors[str(timing.error)] += 1
            return
        self._tokens += timing.tokens
        self._first_tokens.extend(at - timing.began for at in timing.outputs[:1])
        self._gaps.extend(later - earlier for earlier, later in itertools.pairwise(timing.outputs))
        self._latencies.append(timing.ended - timing.began)

    def report(self, load: Load, seconds: float) -> Report:
        return Report(
            concurrency=None if load.rate else load.concurrency,
            rate=load.rate,
            seconds=seconds,
            succeeded=len(self._latencies),
            failed=self._errors.total(),
            errors=dict(self._errors),
            tokens=self._tokens,
            requests_per_second=len(self._latencies) / seconds,
            tokens_per_second=self._tokens / seconds,
            first_token_ms=Percentiles.of(self._first_tokens),
            inter_token_ms=Percentiles.of(self._gaps),
            latency_ms=Percentiles.of(self._latencies),
        )
