"""The fabric beside nginx, vllm-router, sglang-router and LiteLLM, on the same simulated engines.

The first run installs the peers in the user's cache. Each part prints a table and draws its plot.
"""

import sys
from pathlib import Path

from benchmarks.compare import overhead, placement, scaling, survival, systems
from benchmarks.rig import ROOT, flags, verdict
from fabric import service

PARTS = {"overhead": overhead, "scaling": scaling, "placement": placement, "survival": survival}


async def main(args):
    return [bar for part in args.parts for bar in await PARTS[part].run(args)]


if __name__ == "__main__":
    args = flags(
        __doc__,
        parts=list(PARTS),
        systems=systems.NAMES,
        seconds=3.0,
        rounds=3,
        streams=256,
        engines=[1, 2, 4],
        seed=1,
        output=Path(ROOT, "docs", "plots"),
    )
    if unknown := {*args.parts} - {*PARTS} | {*args.systems} - {*systems.NAMES}:
        sys.exit(f"No such part or system: {', '.join(unknown)}. See --help.")
    args.output.mkdir(parents=True, exist_ok=True)
    for peer in (name for name in args.systems if name != "fabric"):
        systems.install(peer)
        print("Beside", systems.version(peer))
    verdict(service.run(main(args)))
