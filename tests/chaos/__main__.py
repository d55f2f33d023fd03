"""Runs jobs on a private fabric while its parts are broken at random, and checks every job."""

import argparse
import contextlib
import functools
import shutil
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from tests.chaos import crashes, faults, partial
from tests.chaos.fleet import TOPOLOGIES, Fleet
from tests.chaos.run import PATHS, Run
from tests.support.leaks import assert_no_leaks
from tests.support.rig import Rig

DECKS = {"crashes": [crashes], "partial": [partial], "all": [crashes, partial]}

say = functools.partial(print, file=sys.stderr, flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--jobs", type=int, default=20_000, help="at least so many (%(default)s)")
    parser.add_argument("--faults", type=int, default=100, help="(%(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="fixes the jobs and the faults, but not timing")
    parser.add_argument("--redis", choices=TOPOLOGIES, default="single")
    parser.add_argument("--deck", choices=DECKS, default="crashes", help="which faults (%(default)s)")
    parser.add_argument("--tokenizer", choices=["word", "subword"], default="word", help="the engines'")
    parser.add_argument("--only", default="", metavar="WORDS", help="only the faults with this in their name")
    asked = parser.parse_args()

    folder = Path(tempfile.mkdtemp(prefix="fabric-chaos-"))
    say(f"The logs are in {folder}, and stay there if the run fails.")
    with contextlib.ExitStack() as stack:
        rig = Rig(folder)
        stack.callback(rig.close, check_leaks=False)
        fleet = Fleet(
            rig, asked.redis, pair_kind=("vllm", "sglang")[asked.seed % 2], tokenizer=asked.tokenizer
        )
        kinds = [kind for module in DECKS[asked.deck] for kind in module.kinds(fleet)]
        drawn, began = faults.draw(kinds, asked.seed, asked.faults, asked.only), time.monotonic()
        paths = () if asked.only else PATHS  # some faults, such as a gateway's, move no answer
        partial_failures = partial in DECKS[asked.deck]
        run = Run(fleet, asked.seed, asked.jobs, drawn, say, partial_failures=partial_failures, paths=paths)
        report = uvloop.run(run.run())
        if not report.broken:
            report.broken += leaks(fleet)

    took = time.monotonic() - began
    print(f"{report.jobs} jobs and {report.faults.total()} faults in {took:.0f} s")
    for title, counts in (("Endings", report.endings), ("Faults", report.faults), ("Seen", report.seen)):
        print(f"{title}: {', '.join(f'{name} {count}' for name, count in counts.most_common())}")
    for complaint in report.broken:
        print(f"BROKEN: {complaint}")
    if report.broken:
        return 1
    print("Every promise held, and Redis is clean.")
    shutil.rmtree(folder)
    return 0


def leaks(fleet):
    for site in fleet.sites:
        site.process.kill()
    try:
        assert_no_leaks(fleet.rig.url)
    except AssertionError as error:
        return [str(error)]
    return []


if __name__ == "__main__":
    sys.exit(main())
