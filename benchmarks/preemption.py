"""Interactive requests on an idle fleet, then the same requests while preemptible streams fill every slot."""

import asyncio

from benchmarks.load import Crowd
from benchmarks.rig import bench, flags, header, row, verdict
from fabric import AsyncClient, service
from fabric.bench.load import Load, run
from fabric.bench.targets import FabricTarget

PACE, ENGINES = 0.02, 2
INTERACTIVE_TOKENS, BATCH_TOKENS = 25, 200


async def main(args):
    load = Load(rate=args.rate, seconds=args.seconds, max_tokens=INTERACTIVE_TOKENS)
    slots = ENGINES * args.slots
    with bench() as rig:
        engines = [rig.engine(slots=args.slots, pace=PACE) for _ in range(ENGINES)]
        for engine in engines:
            rig.serve(engine)
        async with (
            AsyncClient(rig.url) as user,
            AsyncClient(rig.url, priority=-10, preemptible=True) as batch,
        ):
            interactive = FabricTarget(user, "m")
            await run(interactive, Load(requests=1, max_tokens=1))
            idle = await run(interactive, load)
            async with Crowd(
                FabricTarget(batch, "m"), 2 * slots, BATCH_TOKENS, ramp=BATCH_TOKENS * PACE
            ) as crowd:
                busy, window = await asyncio.gather(run(interactive, load), crowd.watch(args.seconds))
                preempted = sum(engine.stats().aborted for engine in engines)

    header("fleet", "interactive requests", "failed", "first token p50 ms", "p99 ms")
    for name, report in (("idle", idle), ("saturated", busy)):
        times = report.first_token_ms
        row(name, report.succeeded, report.failed, f"{times.p50:.1f}", f"{times.p99:.1f}")
    delay = busy.first_token_ms.p99 - idle.first_token_ms.p99
    allowed = slots / PACE - busy.tokens_per_second
    share = window.rate / allowed
    return [
        (f"p99 time to first token is {delay:+.1f} ms from the idle fleet's (bar 50)", delay <= 50),
        (
            f"batch gets {window.rate:,.0f} of the {allowed:,.0f} tokens/s left: {share:.1%} (bar 90%)",
            share >= 0.9,
        ),
        (
            f"{preempted} preemptions broke {crowd.broken + busy.failed} answers (bar 0)",
            preempted and crowd.lost_nothing and not busy.failed,
        ),
    ]


if __name__ == "__main__":
    verdict(service.run(main(flags(__doc__, slots=32, rate=20.0, seconds=20.0))))
