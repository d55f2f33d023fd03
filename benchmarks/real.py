"""The default local model, asked directly and through gateway, Redis and worker, on the same cores.

Both get the same greedy prompts. They take turns in the order A B B A, so that drift favours neither.
"""

import asyncio
import statistics
from time import perf_counter

from benchmarks.rig import bench, flags, header, row, verdict
from fabric import service
from fabric.bench.load import sample
from fabric.bench.targets import url_target
from fabric.local.ollama import SLOTS
from tests.support.engines import Ollama
from tests.support.model import model

GREEDY = {"temperature": 0}


async def turn(target, tokens):
    """Fills every slot once. Returns the samples, and how long they took."""
    prompts = [f"Write a long story about {count} sailors." for count in range(2, 2 + SLOTS)]
    began = perf_counter()
    samples = await asyncio.gather(*(sample(target, prompt, tokens) for prompt in prompts))
    for timing in samples:
        if timing.error:
            raise timing.error
    return samples, perf_counter() - began


async def main(args):
    turns = {"direct": [], "fabric": []}
    with bench() as rig:
        engine = rig.own(Ollama(rig.folder))
        rig.worker(engine, "--capacity", SLOTS)
        async with (
            url_target(engine.url, engine.model, extra_body=GREEDY) as direct,
            url_target(rig.gateway().url, engine.model, extra_body=GREEDY) as fabric,
        ):
            targets = {"direct": direct, "fabric": fabric}
            for target in targets.values():
                await turn(target, 4)  # loads the model and warms its cache
            for name in ["direct", "fabric", "fabric", "direct"] * args.rounds:
                turns[name].append(await turn(targets[name], args.tokens))

    header(model(), "tokens/s", "slowest and fastest turn", "median TTFT ms")
    rates = {}
    for name, results in turns.items():
        timings = [timing for samples, _ in results for timing in samples]
        rates[name] = sum(timing.tokens for timing in timings) / sum(seconds for _, seconds in results)
        each = [sum(timing.tokens for timing in samples) / seconds for samples, seconds in results]
        first = statistics.median(timing.outputs[0] - timing.began for timing in timings)
        row(name, f"{rates[name]:.1f}", f"{min(each):.1f} to {max(each):.1f}", f"{first * 1000:.0f}")
    share = rates["fabric"] / rates["direct"]
    return [
        (f"through the fabric, Ollama gives {share:.3f} of its direct throughput (bar 0.98)", share >= 0.98)
    ]


if __name__ == "__main__":
    verdict(service.run(main(flags(__doc__, rounds=4, tokens=128))))
