"""What an idle worker, a job and a token each cost Redis, and so what one Redis core carries.

Each cost is net of those before it. A flush carries whatever tokens have arrived, so a token costs less
the more streams a worker has: it is measured at two sizes, and the dearer one goes into the estimate.
"""

import asyncio
import math
import time

from benchmarks.load import Crowd
from benchmarks.rig import bench, flags, header, redis_counters, row, verdict
from fabric import service
from fabric.bench.targets import fabric_target
from fabric.worker import Worker, WorkerSettings

PACE, TOKENS = 0.02, 250
FLEETS = (10, 50, 100, 1000)


async def load_on(redis, seconds):
    """Cores that Redis uses."""
    before, began = redis_counters(redis)[0], time.perf_counter()
    await asyncio.sleep(seconds)
    return (redis_counters(redis)[0] - before) / (time.perf_counter() - began)


async def per_worker(args):
    with bench() as rig:
        engine = rig.engine()
        empty = await load_on(rig.redis, args.seconds / 4)
        workers = [
            Worker(WorkerSettings(engine=engine.url, name=f"w{i}", capacity=64), rig.url)
            for i in range(args.workers)
        ]
        async with asyncio.TaskGroup() as running:
            for worker in workers:  # one by one, so that their heartbeats are spread as a real fleet's are
                running.create_task(worker.run())
                await worker.joined.wait()
            cores = await load_on(rig.redis, args.seconds)
            for worker in workers:
                worker.stop()
    return (cores - empty) / args.workers


async def under_load(callers, tokens, args):
    """Cores that the load adds to Redis, and its jobs and tokens a second."""
    with bench() as rig:
        rig.serve(rig.engine(slots=callers, pace=PACE))
        idle = await load_on(rig.redis, args.seconds / 4)
        async with fabric_target(rig.url) as target, Crowd(target, callers, tokens, tokens * PACE) as crowd:
            cores, window = await asyncio.gather(load_on(rig.redis, args.seconds), crowd.watch(args.seconds))
    assert crowd.lost_nothing
    return cores - idle, window.answers / window.seconds, window.rate


async def main(args):
    header("unit", "Redis CPU, µs", "one core carries")
    worker = await per_worker(args)
    row("an idle worker, each second", f"{worker * 1e6:.0f}", f"{1 / worker:,.0f} workers")

    cores, jobs, _ = await under_load(args.streams[0], 1, args)
    job = cores / jobs
    row("a job of one token", f"{job * 1e6:.0f}", f"{1 / job:,.0f} jobs/s")

    token = 0
    for streams in args.streams:
        cores, jobs, tokens = await under_load(streams, TOKENS, args)
        cost = (cores - jobs * job) / tokens
        row(f"a token, at {streams} streams a worker", f"{cost * 1e6:.1f}", f"{1 / cost:,.0f} tokens/s")
        token = max(token, cost)

    rate = args.streams[0] / PACE
    per_gpu = worker + rate * token + rate / TOKENS * job
    print(f"\nBy arithmetic, with a worker and {rate:,.0f} tokens/s for each GPU, in answers of {TOKENS}:")
    header("GPUs", "Redis cores kept busy", "shards, each at half load")
    for gpus in FLEETS:
        row(f"{gpus:,}", f"{gpus * per_gpu:.1f}", math.ceil(2 * gpus * per_gpu))


if __name__ == "__main__":
    service.run(main(flags(__doc__, workers=100, streams=[64, 256], seconds=10.0)))
    verdict([])
