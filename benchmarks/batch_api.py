"""A batch of a tenth of the lines through /v1/files and /v1/batches, then one of all the lines.

Interactive requests go through the gateway that runs the batch, from the start of the upload to the end of
the download. The engines' busy share is taken from the batch's creation to its end, validation included.
"""

import asyncio
import contextlib
import json
import random
import time
from typing import NamedTuple

import aiohttp

from benchmarks.batch import is_answered, line_of
from benchmarks.load import Wire, is_whole
from benchmarks.rig import MB, bench, flags, header, memory, row, verdict
from fabric import service
from fabric.bench.load import prompt, sample
from fabric.bench.report import Percentiles
from fabric.protocol.routes import CHAT
from fabric.sdk.window import JOBS_PER_SLOT

ENGINES, INTERACTIVE_TOKENS = 2, 3


class Outcome(NamedTuple):
    seconds: float
    busy: float
    complete: bool


def write_input(path, lines, size, spread):
    """Each line is padded to `size` bytes with one long word, which costs a simulated engine little."""
    with path.open("w") as file:
        for number in range(lines):
            line = line_of(number, spread)
            line["body"]["messages"][0]["content"] += " " + "x" * (size - len(json.dumps(line)) - 2)
            file.write(json.dumps(line) + "\n")


async def run_batch(http, engines, source):
    """Uploads the file, waits for the batch, and saves its output beside the input."""
    with source.open("rb") as file:
        async with http.post("/v1/files", data={"purpose": "batch", "file": file}) as response:
            asked = {"input_file_id": (await response.json())["id"], "endpoint": CHAT}
    busy_before, began = sum(engine.stats().busy for engine in engines), time.perf_counter()
    async with http.post("/v1/batches", json=asked) as response:
        batch = await response.json()
    while batch["status"] in ("validating", "in_progress", "finalizing"):
        await asyncio.sleep(0.1)
        async with http.get(f"/v1/batches/{batch['id']}") as response:
            batch = await response.json()
    seconds, busy = time.perf_counter() - began, sum(e.stats().busy for e in engines) - busy_before
    assert batch["status"] == "completed", batch
    async with http.get(f"/v1/files/{batch['output_file_id']}/content") as response:
        with source.with_suffix(".out").open("wb") as file:
            async for data in response.content.iter_any():
                file.write(data)
    return seconds, busy / (seconds * sum(engine.settings.slots for engine in engines))


def is_complete(output, lines):
    with output.open() as file:
        answered = [line["custom_id"] for line in map(json.loads, file) if is_answered(line)]
    return len(answered) == len(set(answered)) == lines


@contextlib.asynccontextmanager
async def interactive(port, rate):
    """Poisson arrivals for as long as the block lasts. Yields a list that gets their samples at its end."""
    samples, tasks = [], []

    async def arrive(wire):
        due = time.perf_counter()
        while True:
            due += random.expovariate(rate)
            await asyncio.sleep(due - time.perf_counter())
            tasks.append(asyncio.create_task(sample(wire, prompt(100), INTERACTIVE_TOKENS, due=due)))

    with Wire(port) as wire:
        arrivals = asyncio.create_task(arrive(wire))
        try:
            yield samples
        finally:
            arrivals.cancel()
        samples += await asyncio.gather(*tasks)


def first_token_p99(samples):
    return Percentiles.of(each.outputs[0] - each.began for each in samples if each.outputs).p99


class Peaks:
    """The most that the gateways and Redis hold. It looks from a thread, so as not to delay the callers."""

    def __init__(self, gateways, redis):
        self._gateways, self._redis = gateways, redis
        self._before = [memory(gateway) for gateway in gateways], self._redis_memory()
        self.growth = self.redis_growth = self.jobs = 0

    async def watch(self):
        while True:
            await asyncio.to_thread(self._look)
            await asyncio.sleep(0.2)

    def _look(self):
        gateways, redis = self._before
        self.growth = max(
            self.growth, *(memory(g) - mb for g, mb in zip(self._gateways, gateways, strict=True))
        )
        self.redis_growth = max(self.redis_growth, self._redis_memory() - redis)
        unfinished, kept = (
            self._redis.pipeline().zcard("fabric:1:{0}:due").zcard("fabric:1:{0}:kept").execute()
        )
        self.jobs = max(self.jobs, unfinished + kept)

    def _redis_memory(self):
        return self._redis.info("memory")["used_memory"] / MB


async def main(args):
    with bench() as rig:
        engines = [rig.engine(slots=args.slots, pace=args.pace) for _ in range(ENGINES)]
        for engine in engines:
            rig.serve(engine)
        gateways = [rig.gateway("--files", rig.folder / "files") for _ in range(2)]
        # The history has a bound of its own, and would hide what a batch holds.
        assert rig.cli("configure", "--history", 100).returncode == 0
        for seconds in (2, args.idle_seconds):  # the first round warms every process up
            async with interactive(gateways[0].port, args.rate) as idle:
                await asyncio.sleep(seconds)

        header(
            "lines", "MB", "seconds", "engines busy", "gateway +MB", "jobs in Redis", "Redis +MB", "p99 ms"
        )
        peaks, outcomes = Peaks(gateways, rig.redis.client), []
        async with aiohttp.ClientSession(gateways[0].url, raise_for_status=True) as http:
            for lines in (args.lines // 10, args.lines):
                write_input(source := rig.folder / f"{lines}.jsonl", lines, args.line_bytes, args.spread)
                watcher = asyncio.create_task(peaks.watch())
                async with interactive(gateways[0].port, args.rate) as loaded:
                    seconds, busy = await run_batch(http, engines, source)
                watcher.cancel()
                outcomes.append(Outcome(seconds, busy, is_complete(source.with_suffix(".out"), lines)))
                sizes = f"{lines:,}", f"{source.stat().st_size / MB:.0f}"
                held = f"{peaks.growth:.0f}", f"{peaks.jobs:,}", f"{peaks.redis_growth:.1f}"
                row(*sizes, f"{seconds:.1f}", f"{busy:.1%}", *held, f"{first_token_p99(loaded):.1f}")

    small, large = outcomes
    window = JOBS_PER_SLOT * ENGINES * args.slots
    idle_p99 = first_token_p99(idle)
    delay, ratio = first_token_p99(loaded) - idle_p99, large.seconds / small.seconds
    broken = sum(not is_whole(each.text, INTERACTIVE_TOKENS) for each in loaded)
    return [
        ("every line has exactly one whole answer", small.complete and large.complete),
        (f"the engines are {large.busy:.1%} busy (bar 95%)", large.busy >= 0.95),
        (f"a gateway grows by {peaks.growth:.0f} MB (bar 100)", peaks.growth <= 100),
        (
            f"Redis holds up to {peaks.jobs / window:.2f} windows of {window:,} jobs (bar 1.5)",
            peaks.jobs <= 1.5 * window,
        ),
        (f"p99 time to first token is {delay:+.1f} ms from the idle {idle_p99:.1f} (bar 50)", delay < 50),
        (f"{broken} of {len(loaded):,} interactive answers are broken (bar 0)", not broken),
        (f"ten times the lines take {ratio:.1f} times as long (bar 11)", ratio <= 11),
    ]


if __name__ == "__main__":
    options = flags(
        __doc__, lines=100_000, line_bytes=2000, slots=200, pace=0.1, spread=5, rate=5.0, idle_seconds=20.0
    )
    verdict(service.run(main(options)))
