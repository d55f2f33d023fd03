"""What the dispatcher costs Redis with a short queue and a few workers, and with a long one and many.

Workers are played by hand, one slot each and all busy. One dispatch is the call in which a job ends and
the next gets its slot. Times are the server's own, and the median of many calls.
"""

import random
import statistics

from benchmarks.rig import bench, flags, header, row, verdict
from fabric import service
from fabric.bus import producer
from fabric.bus.batcher import MAX_ITEMS
from fabric.bus.schema import FlushMetadata
from tests.support.stage import Stage, submission


async def microseconds(redis, call):
    redis.config_resetstat()
    await call
    return redis.info("commandstats")["cmdstat_evalsha"]["usec"]


async def measure(name, jobs, tenants, workers, misfits, args):
    """`misfits` is the share of tenants whose jobs each require something different, which nobody has."""
    chance, fitting = random.Random(1), round(tenants * (1 - misfits))

    def job_of(tenant):
        requires = () if tenant < fitting else (f"rare-{tenant}",)
        return submission(tenant=f"tenant-{tenant}", requires=requires)

    with bench() as rig:
        async with Stage(rig.url) as stage:
            fleet = [await stage.worker(f"w{number}") for number in range(workers)]
            for first in range(0, jobs + workers, MAX_ITEMS):
                numbers = range(first, min(first + MAX_ITEMS, jobs + workers))
                await producer.submit(stage.shard, "", [job_of(number % tenants) for number in numbers])

            dispatches, submits, redis = [], [], rig.redis.client
            for _ in range(args.calls):
                worker = chance.choice(fleet)
                [job] = await worker.jobs()
                attempt, _ = await worker.start(job)
                dispatches.append(
                    await microseconds(redis, worker.flush(job, attempt, 0, b"", FlushMetadata(kind="done")))
                )
                refill = producer.submit(stage.shard, "", [job_of(chance.randrange(fitting))])
                submits.append(await microseconds(redis, refill))
            [model] = (await stage.session.fleet()).models
    assert (model.queued, model.running) == (jobs, workers), model
    costs = statistics.median(dispatches), statistics.median(submits)
    row(name, f"{jobs:,}", f"{tenants:,}", workers, *(f"{cost:.0f}" for cost in costs))
    return costs


async def main(args):
    header("", "queued jobs", "tenants", "workers", "dispatch µs", "submit µs")
    small = await measure("small", 100, 1, 4, 0, args)
    bars = []
    for name, misfits in (("large", 0), ("large, and 90% of lanes fit nobody", 0.9)):
        large = await measure(name, args.jobs, args.tenants, args.workers, misfits, args)
        dispatch, submit = (a / b for a, b in zip(large, small, strict=True))
        figure = f"{name}: a dispatch costs {dispatch:.2f} times as much, and a submit {submit:.2f} (bar 3)"
        bars.append((figure, max(dispatch, submit) <= 3))
    return bars


if __name__ == "__main__":
    verdict(service.run(main(flags(__doc__, jobs=100_000, tenants=1000, workers=500, calls=1000))))
