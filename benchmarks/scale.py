"""Ten times the streams through one gateway and one worker: CPU per token, and memory per stream.

Both count the gateway, the worker and Redis. Each stream asks for 50 tokens/s. A machine that cannot
carry that many shows it in the tokens/s column.
"""

from benchmarks.load import Crowd, Wire
from benchmarks.rig import bench, flags, header, memory, row, verdict
from fabric import service

PACE, TOKENS = 0.02, 200


async def measure(streams, args):
    with bench() as rig:
        engine = rig.engine(slots=streams, pace=PACE)
        processes = {"worker": rig.serve(engine), "gateway": rig.gateway(), "redis": rig.redis}
        with Wire(processes["gateway"].port) as wire:
            await wire.ask("Load what the first request loads", 1, lambda _: None)
            idle = sum(map(memory, processes.values()))
            async with Crowd(wire, streams, TOKENS, ramp=TOKENS * PACE) as crowd:
                window = await crowd.watch(args.seconds, **processes)
                kilobytes = (sum(map(memory, processes.values())) - idle) * 1000 / streams
        at_once = engine.stats().peak
    row(f"{streams:,}", f"{at_once:,}", f"{window.rate:,.0f}", f"{window.cost():.1f}", f"{kilobytes:.0f}")
    return window.cost(), kilobytes, crowd.lost_nothing


async def main(args):
    header("streams", "most at the engine", "tokens/s", "CPU µs/token", "KB/stream")
    few_cost, few_size, _ = await measure(args.streams // 10, args)
    cost, size, lost_nothing = await measure(args.streams, args)
    return [
        (
            f"CPU per token is {cost / few_cost:.2f} of that at a tenth of the streams (bar 1)",
            cost <= few_cost,
        ),
        (f"memory per stream is {size / few_size:.2f} of it (bar 1.2)", size <= 1.2 * few_size),
        ("every answer is whole", lost_nothing),
    ]


if __name__ == "__main__":
    verdict(service.run(main(flags(__doc__, streams=2560, seconds=15.0))))
