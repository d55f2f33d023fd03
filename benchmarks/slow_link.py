"""A worker far from Redis takes large requests while it streams. Do its tokens and heartbeats get through?

The link is a loopback proxy with one queue for all connections. A stream's pause is the longest gap
between two of its tokens, as its reader sees them.
"""

import asyncio
import json
import time

import fabric
from benchmarks.rig import MB, bench, flags, header, row, verdict
from fabric import service
from fabric.core.session import Session
from fabric.jobs import JobOptions, Request
from fabric.protocol.routes import CHAT
from tests.faults.streams import Streams
from tests.support.slow_link import SlowLink

PACE = 0.02


async def measure(requests, args):
    body = {"messages": [{"role": "user", "content": "hi"}], "padding": "x" * int(args.megabytes * MB)}
    large = Request(CHAT, json.dumps(body).encode(), "m", False)
    least_seconds = args.requests * args.megabytes * 8 / args.megabits
    with bench() as rig:
        link = rig.own(SlowLink(rig.redis.port, megabits=args.megabits, delay=args.delay))
        worker = rig.serve(rig.engine(pace=PACE), "--redis", link.url)
        async with Session(rig.url) as session:
            client = fabric.AsyncClient(session)
            streams = Streams(client, args.streams, length=round((1.5 * least_seconds + 2) / PACE))
            await streams.reach(1)
            began = time.monotonic()
            jobs = [await session.submit(large, JobOptions()) for _ in range(requests)]
            results = await asyncio.gather(*(client.job(job).result() for job in jobs))
            seconds = time.monotonic() - began
            results += await streams.whole()
        rejoins = worker.log.count("joining again")
    retried = sum(result.attempts > 1 for result in results)
    carried = f"{requests * args.megabytes * 8 / seconds:.0f}" if requests else "-"
    row(requests, f"{streams.longest_pause():.2f}", carried, retried, rejoins)
    return streams.longest_pause(), retried + rejoins


async def main(args):
    header(f"{args.megabytes:g} MB requests", "longest pause s", "Mbit/s", "jobs retried", "worker given up")
    await measure(0, args)
    pause, faults = await measure(args.requests, args)
    return [
        ("the worker stays alive, and every job runs once", not faults),
        (f"the longest pause is {pause:.2f} s, under 2 s", pause < 2),
    ]


if __name__ == "__main__":
    arguments = flags(__doc__, megabits=100.0, delay=0.05, megabytes=20.0, requests=10, streams=8)
    verdict(service.run(main(arguments)))
