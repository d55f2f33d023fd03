"""The token path, from one SDK process through Redis to simulated engines.

It holds many streams at 50 tokens/s each, beside a plain baseline; scales from one worker to four; and
weighs a worker under a great many streams. CPU counts the SDK, the worker and Redis, not the engine.
"""

import asyncio
import statistics
import sys

from benchmarks import plain
from benchmarks.load import Crowd
from benchmarks.rig import ROOT, bench, flags, header, memory, row, verdict
from fabric import service
from fabric.bench.targets import fabric_target

PACE = 0.02
SLOTS = 16


async def hold(name, target, args, **processes):
    async with Crowd(target, args.streams, args.tokens, ramp=args.tokens * PACE) as crowd:
        window = await crowd.watch(args.seconds, sdk=None, **processes)
    costs = (f"{window.cost(*names):.1f}" for names in (["sdk"], ["worker"], ["redis"], []))
    row(name, f"{window.rate:,.0f}", *costs, crowd.whole, crowd.broken)
    return window, crowd


async def through_fabric(args):
    with bench() as rig:
        worker = rig.serve(rig.engine(slots=args.streams, pace=PACE))
        async with fabric_target(rig.url) as target:
            return await hold("fabric", target, args, worker=worker, redis=rig.redis)


async def through_baseline(args):
    with bench() as rig:
        engine = rig.engine(slots=args.streams, pace=PACE)
        worker = rig.process(
            sys.executable, "-m", plain.__name__, rig.url, engine.url, env={"PYTHONPATH": str(ROOT)}
        )
        worker.until(lambda: rig.redis.client.exists("jobs"))
        async with plain.connect(rig.url) as redis:
            return await hold("baseline", plain.PlainTarget(redis), args, worker=worker, redis=rig.redis)


async def throughput(workers, args):
    """Twice as many callers as slots, so that the slots are the limit."""
    with bench() as rig:
        for _ in range(workers):
            rig.serve(rig.engine(slots=SLOTS, pace=PACE))
        async with fabric_target(rig.url) as target, Crowd(target, 2 * SLOTS * workers, 50, ramp=1) as crowd:
            window = await crowd.watch(args.seconds)
    row(workers, f"{window.rate:,.0f}")
    return window.rate


async def weight(args):
    """The worker's peak megabytes, and the most streams that its engine had at once."""
    with bench() as rig:
        engine = rig.engine(slots=args.many_streams, pace=PACE)
        worker, peak = rig.serve(engine), 0
        async with fabric_target(rig.url) as target, Crowd(target, args.many_streams, args.tokens, ramp=2):
            for _ in range(round(args.seconds * 10)):
                peak = max(peak, memory(worker))
                await asyncio.sleep(0.1)
        return peak, engine.stats().peak


async def main(args):
    header("", "tokens/s", "SDK µs/token", "worker", "Redis", "all", "whole answers", "broken")
    rounds = [(*await through_fabric(args), (await through_baseline(args))[0]) for _ in range(args.rounds)]
    header("workers", "tokens/s")
    one, four = await throughput(1, args), await throughput(4, args)
    megabytes, streams = await weight(args)

    held = min(ours.rate for ours, _, _ in rounds) / (args.streams / PACE)
    cost = statistics.median(ours.cost() / baseline.cost() for ours, _, baseline in rounds)
    crowds = [crowd for _, crowd, _ in rounds]
    whole, broken = sum(crowd.whole for crowd in crowds), sum(crowd.broken for crowd in crowds)
    return [
        (f"{args.streams} streams get {held:.1%} of 50 tokens/s each (bar 98%)", held >= 0.98),
        (f"{whole} answers whole and {broken} broken (bar 0)", whole and not broken),
        (f"CPU per token is {cost:.3f} of the baseline's, at the median (bar 0.25)", cost <= 0.25),
        (f"four workers give {four / one:.2f} times the throughput of one (bar 3.8)", four / one >= 3.8),
        (
            f"a worker with {streams:,} of {args.many_streams:,} streams takes {megabytes:.0f} MB (bar 200)",
            megabytes < 200 and streams == args.many_streams,
        ),
    ]


if __name__ == "__main__":
    verdict(
        service.run(main(flags(__doc__, streams=256, many_streams=1000, tokens=500, seconds=6.0, rounds=3)))
    )
