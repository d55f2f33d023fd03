"""Throughput as equal engines are added, with twice as many callers as slots."""

from benchmarks.compare import plots
from benchmarks.compare.systems import front
from benchmarks.load import Crowd
from benchmarks.rig import bench, header, row

PACE, TOKENS, SLOTS = 0.02, 25, 16


async def measure(name, count, args):
    with bench() as rig:
        engines = [rig.engine(name=str(number), slots=SLOTS, pace=PACE) for number in range(count)]
        async with (
            front(rig, name, engines) as system,
            Crowd(system.wire, 2 * SLOTS * count, TOKENS, ramp=TOKENS * PACE) as crowd,
        ):
            return (await crowd.watch(args.seconds / 2)).rate


async def run(args):
    header("tokens/s", *(f"{count} engines" for count in args.engines))
    results = {}
    for name in args.systems:
        results[name] = [await measure(name, count, args) for count in args.engines]
        row(name, *(f"{rate:,.0f}" for rate in results[name]))

    with plots.panels(args.output / "scaling.svg", 1, width=6) as axes:
        for (name, rates), marker in zip(results.items(), "osD^v", strict=False):
            style = {"color": plots.OURS, "zorder": 3} if name == "fabric" else {"color": plots.THEIRS}
            axes.plot(args.engines, rates, marker=marker, fillstyle="none", label=name, **style)
        axes.set(
            title=f"Tokens/s with {SLOTS} slots an engine", xlabel="engines", xticks=args.engines, ylim=0
        )
        axes.legend()

    if "fabric" not in results:
        return []
    more, gain = args.engines[-1] / args.engines[0], results["fabric"][-1] / results["fabric"][0]
    return [
        (
            f"{more:g} times the engines give {gain:.2f} times the tokens (bar {0.95 * more:g})",
            gain >= 0.95 * more,
        )
    ]
