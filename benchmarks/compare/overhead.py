"""What each system adds between callers and one engine. CPU counts all its processes, Redis too.

The systems take turns, and each figure is the median of the rounds.
"""

import json
import statistics
import urllib.request
from typing import NamedTuple

from benchmarks.compare import plots
from benchmarks.compare.systems import front
from benchmarks.load import Crowd
from benchmarks.rig import bench, header, row
from fabric.protocol.routes import CHAT

PACE, TOKENS = 0.02, 100


class Overhead(NamedTuple):
    first_token: float
    requests: float
    tokens: float
    cost: float
    gap: float


def can_short_answers(engine):
    """Has the engine repeat one answer of one token, so that writing them is not what limits requests/s."""
    body = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 1, "stream": True}
    with urllib.request.urlopen(engine.url + CHAT, json.dumps(body).encode()) as reply:
        engine.reply(reply.read(), route=CHAT, times=None)


async def measure(name, args):
    with bench() as rig:
        engine = rig.engine(slots=4 * max(args.streams, 64), pace=PACE)
        async with front(rig, name, [engine]) as system:
            can_short_answers(engine)
            async with Crowd(system.wire, 1, 1, ramp=0) as crowd:
                idle = await crowd.watch(args.seconds / 4)
            async with Crowd(system.wire, 64, 1, ramp=0) as crowd:
                short = await crowd.watch(args.seconds / 2)
            engine.clear()
            async with Crowd(system.wire, args.streams, TOKENS, ramp=TOKENS * PACE) as crowd:
                long = await crowd.watch(args.seconds, **system.processes)
    first_token = statistics.median(idle.first_tokens) * 1000
    gap = statistics.quantiles(long.gaps, n=10)[-1] * 1000
    return Overhead(first_token, short.answers / short.seconds, long.rate, long.cost(), gap)


async def run(args):
    header(
        "overhead",
        "idle first token ms",
        "requests/s",
        f"tokens/s, {args.streams} streams",
        "CPU µs/token",
        "p90 gap ms",
    )
    names, results = ["direct", *args.systems], {}
    rounds = [{name: await measure(name, args) for name in names} for _ in range(args.rounds)]
    for name in names:
        columns = zip(*(each[name] for each in rounds), strict=True)
        got = results[name] = Overhead(*map(statistics.median, columns))
        row(
            name,
            f"{got.first_token:.2f}",
            f"{got.requests:,.0f}",
            f"{got.tokens:,.0f}",
            f"{got.cost:,.0f}",
            f"{got.gap:.0f}",
        )

    del results["direct"]
    titles = (
        "Idle time to first token, ms",
        "Requests/s",
        f"Tokens/s, {args.streams} streams",
        "CPU per token, µs",
    )
    with plots.panels(args.output / "overhead.svg", 4, width=2.8) as axes:
        for place, title in enumerate(titles):
            plots.bars(
                axes[place], title, {name: got[place] for name, got in results.items()}, 2 * (place == 0)
            )

    if not {"fabric", "vllm-router"} <= results.keys():
        return []
    ratio = Overhead(*(a / b for a, b in zip(results["fabric"], results["vllm-router"], strict=True)))
    return [
        (f"CPU per token is {ratio.cost:.2f} times vllm-router's (bar 2)", ratio.cost <= 2),
        (f"the p90 gap between tokens is {ratio.gap:.2f} times its (bar 1.5)", ratio.gap <= 1.5),
        (f"tokens/s are {ratio.tokens:.2f} of its (bar 0.98)", ratio.tokens >= 0.98),
        (f"requests/s are {ratio.requests:.2f} of its (bar 0.3)", ratio.requests >= 0.3),
        (f"idle time to first token is {ratio.first_token:.1f} times its (bar 5)", ratio.first_token <= 5),
    ]
