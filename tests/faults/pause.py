"""Prints the longest pause of running streams whose primary is killed with its newest writes."""

import argparse
import asyncio
import contextlib
import tempfile
import time
from pathlib import Path

import fabric
from tests.faults.redis_faults import doomed_writes
from tests.faults.streams import Streams
from tests.support.rig import Rig
from tests.support.topologies import Cluster, Sentinels

TOPOLOGIES = {"sentinel": Sentinels, "cluster": Cluster}
STREAMS, TOKENS, PACE = 40, 600, 0.02


def fail_over(redis):
    with doomed_writes(redis):
        time.sleep(0.5)


async def measure(rig):
    async with fabric.AsyncClient(rig.url) as client:
        streams = Streams(client, STREAMS, length=TOKENS)
        await streams.reach(50)
        await asyncio.to_thread(fail_over, rig.redis)
        whole = len(await streams.whole())
    print(f"{whole} of {STREAMS} streams whole; the longest pause was {streams.longest_pause():.2f} s")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults.pause", description=__doc__)
    parser.add_argument("--redis", choices=TOPOLOGIES, default="sentinel")
    topology = TOPOLOGIES[parser.parse_args().redis]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        rig = Rig(Path(folder))
        stack.callback(rig.close, check_leaks=False)
        rig.use(topology)
        for name in "ab":
            rig.worker(rig.engine(name=name, pace=PACE))
        asyncio.run(measure(rig))


if __name__ == "__main__":
    main()
