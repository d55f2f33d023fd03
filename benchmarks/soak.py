"""Mixed work for a long time: streams through the gateway and the SDK, hang-ups, and detached jobs, each
under a tenant and session of its own. Nothing may grow from the middle third of the run to the last."""

import asyncio
import itertools
import statistics

import psutil

from benchmarks.load import Crowd, Wire
from benchmarks.rig import MB, bench, flags, header, memory, row, verdict
from fabric import AsyncClient, service
from fabric.bench.targets import FabricTarget

PACE, TOKENS, SAMPLES = 0.02, 50, 90
GROWTH = 0.02


async def churn(client):
    for turn in itertools.count():
        names = {"tenant": f"tenant-{turn}", "session": f"session-{turn}"}
        async with client.stream(f"left early {turn}", max_tokens=TOKENS, **names) as chunks:
            await anext(chunks)
        job = await client.submit(
            f"detached {turn}", max_tokens=2, keep=1, idempotency_key=str(turn), **names
        )
        await job.result()


def gauges(rig, processes):
    """Each gauge's reading, and how far it wanders in a steady state."""
    redis = rig.redis.client
    readings = {
        "Redis data MB": (redis.info("memory")["used_memory"] / MB, 0.5),
        "Redis keys": (redis.dbsize(), 30),
    }
    for name, process in processes.items():
        readings[f"{name} MB"] = memory(process), 1
        readings[f"{name} open files"] = psutil.Process(process and process.pid).num_fds(), 10
    return readings


async def main(args):
    with bench() as rig:
        workers = [rig.serve(rig.engine(slots=args.streams, pace=PACE)) for _ in range(2)]
        gateway = rig.gateway()
        processes = {
            "worker 1": workers[0],
            "worker 2": workers[1],
            "gateway": gateway,
            "Redis": rig.redis,
            "SDK": None,
        }
        with Wire(gateway.port) as wire:
            async with (
                AsyncClient(rig.url) as client,
                Crowd(wire, args.streams // 2, TOKENS, ramp=1) as web,
                Crowd(FabricTarget(client, "m"), args.streams // 2, TOKENS, ramp=1) as sdk,
                asyncio.TaskGroup() as tasks,
            ):
                churning, samples = tasks.create_task(churn(client)), []
                for _ in range(SAMPLES):
                    seconds = args.minutes * 60 / SAMPLES
                    await asyncio.gather(web.watch(seconds), sdk.watch(seconds))
                    samples.append(gauges(rig, processes))
                churning.cancel()

    header("median of", "first third", "middle third", "last third")
    grew = []
    for name, (_, wander) in samples[0].items():
        values, third = [sample[name][0] for sample in samples], SAMPLES // 3
        first, middle, last = (statistics.median(values[i : i + third]) for i in range(0, SAMPLES, third))
        row(name, f"{first:,.1f}", f"{middle:,.1f}", f"{last:,.1f}")
        if last - middle > max(GROWTH * middle, wander):
            grew.append(name)
    whole, broken = web.whole + sdk.whole, web.broken + sdk.broken
    return [
        (f"in {args.minutes:g} minutes, {', '.join(grew) or 'nothing'} grew (bar {GROWTH:.0%})", not grew),
        (f"{whole:,} answers whole and {broken} broken (bar 0)", web.lost_nothing and sdk.lost_nothing),
    ]


if __name__ == "__main__":
    verdict(service.run(main(flags(__doc__, minutes=15.0, streams=128))))
