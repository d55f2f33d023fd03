"""One model on a real three-node Redis Cluster: three engines in one shard, then in a shard each."""

from benchmarks.load import Crowd
from benchmarks.rig import bench, flags, header, row, verdict
from fabric import service
from fabric.bench.targets import fabric_target
from tests.support.topologies import Cluster

PACE, TOKENS, ENGINES = 0.02, 100, 3


async def measure(shards, args):
    with bench() as rig:
        nodes = {f"node{i}": node for i, node in enumerate(rig.use(Cluster, replicas=False).nodes)}
        for number in range(ENGINES):
            rig.serve(rig.engine(slots=args.slots, pace=PACE), "--shard", number % shards)
        callers = ENGINES * args.slots * 3 // 2  # more than the slots, so that those are the limit
        async with fabric_target(rig.url) as target, Crowd(target, callers, TOKENS, TOKENS * PACE) as crowd:
            window = await crowd.watch(args.seconds, **nodes)
    shares = [used / sum(window.cpu.values()) for used in window.cpu.values()]
    row(shards, f"{window.rate:,.0f}", f"{window.cost():.1f}", " / ".join(f"{share:.0%}" for share in shares))
    return window.rate, max(shares), crowd.lost_nothing


async def main(args):
    header("shards", "tokens/s", "Redis µs/token", "each node's share of Redis CPU")
    one, _, _ = await measure(1, args)
    three, busiest, lost_nothing = await measure(3, args)
    return [
        (f"the busiest node has {busiest:.0%} of Redis's CPU (bar 45%)", busiest <= 0.45),
        (f"three shards give {three / one:.3f} of one shard's throughput (bar 0.95)", three / one >= 0.95),
        ("every answer is whole", lost_nothing),
    ]


if __name__ == "__main__":
    verdict(service.run(main(flags(__doc__, slots=64, seconds=15.0))))
