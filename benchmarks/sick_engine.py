"""The same requests on three healthy engines, and then beside a fourth that fails every one at once.

Time to first token includes a simulated prefill, as it would on a real engine.
"""

from benchmarks.rig import bench, flags, header, row, verdict
from fabric import AsyncClient, service
from fabric.bench.load import Load, run
from fabric.bench.targets import FabricTarget

HEALTHY, SLOTS, PACE, TOKENS = 3, 32, 0.02, 25


async def main(args):
    load = Load(rate=args.rate, seconds=args.seconds, max_tokens=TOKENS)
    settings = {"slots": SLOTS, "pace": PACE, "prefill": args.prefill}
    with bench() as rig:
        for _ in range(HEALTHY):
            rig.serve(rig.engine(**settings))
        async with AsyncClient(rig.url) as client:
            target = FabricTarget(client, "m")
            await run(target, Load(concurrency=HEALTHY, requests=2 * HEALTHY, max_tokens=TOKENS))
            alone = await run(target, load)
            sick = rig.engine(**settings)
            sick.inject("status", status=args.status, times=None)
            rig.serve(sick)
            beside = await run(target, load)
            calls = sick.stats().requests

    header("fleet", "requests", "failed", "first token p50 ms", "p99 ms")
    for name, report in (("3 healthy", alone), (f"and 1 that answers {args.status}", beside)):
        times = report.first_token_ms
        row(name, report.succeeded + report.failed, report.failed, f"{times.p50:.1f}", f"{times.p99:.1f}")
    ratio = beside.first_token_ms.p99 / alone.first_token_ms.p99
    return [
        (
            f"the sick engine got {calls} calls, and {beside.failed} jobs failed (bar 0)",
            calls and not beside.failed,
        ),
        (
            f"p99 time to first token is {ratio:.2f} times that of the healthy ones alone (bar 1.2)",
            ratio <= 1.2,
        ),
    ]


if __name__ == "__main__":
    verdict(service.run(main(flags(__doc__, rate=40.0, seconds=30.0, status=500, prefill=0.0002))))
