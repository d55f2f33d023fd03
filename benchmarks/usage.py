"""`fabric usage` on 13 months of usage by 1,000 keys: how long it takes, and how long it holds Redis.

Every key is used on every day. The times include the start of the command.
"""

import random
import subprocess
import time

from benchmarks.rig import bench, flags, header, row, verdict
from fabric import service
from fabric.bus import usage
from fabric.bus.usage import Owners, UsageCounts
from fabric.core.operator import Operator
from fabric.core.session import Session
from tests.support.processes import FABRIC

QUERIES = ("--by tenant", "--by key --by model", "--by day", "--by tenant --by day", "--by key --since 30d")


async def fill(url, args):
    chance = random.Random(0)
    owners = [
        Owners(f"team-{k % 50}", f"key-{k}", f"m{m}") for k in range(args.keys) for m in range(args.models)
    ]
    async with Session(url) as session:
        shard = session.bus.shard(0)
        today = await usage.today(shard)
        rows = {who: UsageCounts(*sorted(chance.sample(range(10**7), 5))) for who in owners}
        await usage.restore(shard, dict.fromkeys(range(today - args.days + 1, today + 1), rows))
        await Operator(session, "benchmark").set("prices", "m0", {"input": 0.1, "output": 0.4})


async def main(args):
    with bench() as rig:
        redis = rig.redis.client
        empty = redis.info("memory")["used_memory"]
        await fill(rig.url, args)
        megabytes = (redis.info("memory")["used_memory"] - empty) / 1e6
        redis.config_set("slowlog-log-slower-than", 0)
        redis.config_set("slowlog-max-len", 100_000)
        header("query", "rows", "seconds", "longest command, ms")
        results = []
        for query in QUERIES:
            redis.slowlog_reset()
            began = time.monotonic()
            command = [*FABRIC, "usage", *query.split(), "--csv", "--redis", rig.url]
            lines = subprocess.run(command, capture_output=True, check=True).stdout.count(b"\n")
            seconds = time.monotonic() - began
            held = max(entry["duration"] for entry in redis.slowlog_get(100_000)) / 1000
            row(query, f"{lines - 1:,}", f"{seconds:.2f}", f"{held:.1f}")
            results.append((seconds, held))
    slowest, longest = map(max, zip(*results, strict=True))
    print(f"\nRedis holds it in {megabytes:.0f} MB.")
    return [
        (f"the slowest query takes {slowest:.2f} s (bar 1.5)", slowest <= 1.5),
        (f"Redis is held for at most {longest:.1f} ms (bar 10)", longest <= 10),
    ]


if __name__ == "__main__":
    verdict(service.run(main(flags(__doc__, keys=1000, models=1, days=397))))
