"""The same seeded traffic through each system. The routers use their default policy, cache_aware.

uneven  Poisson arrivals with long-tailed lengths, at 85% of what two fast and two slow engines can do.
chats   Conversations that grow turn by turn, on four equal engines whose caches hold only their share.
"""

import asyncio
import random
from time import perf_counter

from benchmarks.compare import plots
from benchmarks.compare.systems import front
from benchmarks.load import is_whole
from benchmarks.rig import bench, header, row
from fabric.bench.load import arrivals, on_schedule, sample
from fabric.bench.report import Percentiles

SLOTS = 4
PACES, MEAN_TOKENS, UTILISATION = (0.004, 0.004, 0.012, 0.012), 32, 0.85
CHATTERS, TURNS, DOCUMENT_BYTES = 20, 8, 2500


async def uneven(name, args):
    """Percentiles of time to first token, and how many answers were not whole."""
    chance, waits, failed = random.Random(args.seed), [], []
    rate = UTILISATION * sum(SLOTS / (MEAN_TOKENS * pace) for pace in PACES)

    async def ask(due):
        tokens = 1 + round(chance.expovariate(1 / (MEAN_TOKENS - 1)))
        timing = await sample(system.wire, chance.randbytes(200).hex(), tokens, due=due)
        waits.extend(at - timing.began for at in timing.outputs[:1])
        failed.append(not is_whole(timing.text, tokens))

    with bench() as rig:
        engines = [rig.engine(name=str(i), slots=SLOTS, pace=pace) for i, pace in enumerate(PACES)]
        async with front(rig, name, engines, policy="cache_aware") as system:
            await on_schedule(ask, arrivals(rate, 2 * args.seconds, args.seed))
    return Percentiles.of(waits), sum(failed)


async def chats(name, args):
    """Whole turns a second, and the share of prompt tokens that were cached."""

    async def converse(number):
        chance, served = random.Random(f"{args.seed} {number}"), 0
        await asyncio.sleep(chance.random() / 2)
        while True:
            messages = [{"role": "system", "content": "Answer from the document. " * 20}]
            for turn in range(TURNS):
                words = chance.randbytes(80 if turn else DOCUMENT_BYTES).hex()
                messages.append({"role": "user", "content": words})
                tokens = chance.randint(10, 30)
                timing = await sample(system.wire, messages, tokens)
                if timing.ended > end:
                    return served
                served += is_whole(timing.text, tokens)
                messages.append({"role": "assistant", "content": timing.text})
                await asyncio.sleep(chance.expovariate(20))

    with bench() as rig:
        engines = [
            rig.engine(name=str(i), slots=SLOTS, pace=0.008, prefill=0.00025, cache=20_000) for i in range(4)
        ]
        async with front(rig, name, engines, policy="cache_aware") as system:
            end = perf_counter() + 2 * args.seconds
            served = sum(await asyncio.gather(*map(converse, range(CHATTERS))))
        stats = [engine.stats() for engine in engines]
    return served / (2 * args.seconds), sum(s.cached_tokens for s in stats) / sum(
        s.prompt_tokens for s in stats
    )


async def run(args):
    header("placement", "uneven: first token p50 ms", "p99 ms", "failed", "chats: turns/s", "cache hits")
    tails, turns, hits, failures = {}, {}, {}, {}
    for name in args.systems:
        waits, failures[name] = await uneven(name, args)
        tails[name], (turns[name], hits[name]) = waits.p99, await chats(name, args)
        row(
            name,
            f"{waits.p50:,.0f}",
            f"{waits.p99:,.0f}",
            failures[name],
            f"{turns[name]:.1f}",
            f"{hits[name]:.0%}",
        )

    with plots.panels(args.output / "placement.svg", 3) as axes:
        plots.bars(axes[0], "Unequal engines: p99 first token, ms", tails)
        plots.bars(axes[1], "Chats: turns/s", turns)
        plots.bars(axes[2], "Chats: cache hits, %", {name: 100 * share for name, share in hits.items()})

    if "fabric" not in tails or len(tails) == 1:
        return []
    tail, served = tails.pop("fabric") / min(tails.values()), turns.pop("fabric") / max(turns.values())
    return [
        (
            f"uneven: p99 first token is {tail:.2f} of the best peer's (bar 0.7)",
            tail <= 0.7 and not failures["fabric"],
        ),
        (f"chats: turns served are {served:.2f} of the best peer's (bar 0.97)", served >= 0.97),
    ]
