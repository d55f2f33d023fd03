"""What a token costs Redis and each process, beside the last release. Jobs' starts and ends are included.

Two workers each have 64 streams at 50 tokens/s, in answers of 500 tokens, read through two gateways.
Redis has AOF on. Memory is what Redis holds for each token of the answers that are open.
"""

import asyncio
import contextlib
from typing import NamedTuple

from benchmarks.load import Crowd, Wire
from benchmarks.rig import AOF, RELEASE, bench, flags, header, redis_counters, row, verdict
from fabric import service
from tests.support.servers import RedisServer

WORKERS, STREAMS, TOKENS, PACE = 2, 64, 500, 0.02
CASES = {
    "text": {"kind": "openai"},
    "reasoning, with token ids": {"kind": "vllm", "reasoning": TOKENS * 4 // 5},
}
BARS = {"text": {"redis": 0.2, "memory": 0.3, "aof": 0.3, "network": 0.3}}


class Cost(NamedTuple):
    redis: float
    memory: float
    aof: float
    network: float
    workers: float
    gateways: float


class Counter:
    """Stands for a target, and counts the tokens of its open answers."""

    def __init__(self, target):
        self._target, self.open = target, 0

    async def ask(self, question, max_tokens, on_output):
        seen = 0

        def count(text):
            nonlocal seen
            seen, self.open = seen + 1, self.open + 1
            on_output(text)

        try:
            await self._target.ask(question, max_tokens, count)
        finally:
            self.open -= seen


async def measure(version, settings, seconds):
    with bench() as rig, contextlib.ExitStack() as wires:
        redis, env = rig.use(RedisServer, *AOF), rig.version(version)
        engines = [rig.engine(slots=STREAMS, pace=PACE, **settings) for _ in range(WORKERS)]
        workers = {f"worker {i}": rig.serve(engine, env=env) for i, engine in enumerate(engines)}
        gateways = {f"gateway {i}": rig.gateway(env=env) for i in range(WORKERS)}
        targets = [Counter(wires.enter_context(Wire(gateway.port))) for gateway in gateways.values()]
        idle = redis.client.info("memory")["used_memory"]
        async with contextlib.AsyncExitStack() as running:
            crowds = [Crowd(t, STREAMS, TOKENS, TOKENS * PACE, settings.get("reasoning", 0)) for t in targets]
            await asyncio.gather(*map(running.enter_async_context, crowds))
            before = redis_counters(redis)
            windows = await asyncio.gather(*(crowd.watch(seconds, **workers, **gateways) for crowd in crowds))
            cpu, aof, network = (now - then for then, now in zip(before, redis_counters(redis), strict=True))
            memory = (redis.client.info("memory")["used_memory"] - idle) / sum(t.open for t in targets)
        assert all(crowd.lost_nothing for crowd in crowds)
        if settings.get("reasoning") and version == "today":
            assert engines[0].requests()[-1].json["return_token_ids"]
    tokens = sum(window.tokens for window in windows)
    spent = [sum(windows[0].cpu[name] for name in names) * 1e6 / tokens for names in (workers, gateways)]
    return Cost(cpu * 1e6 / tokens, memory, aof / tokens, network / tokens, *spent)


async def main(args):
    header("per token", "version", "Redis µs", "memory B", "AOF B", "network B", "worker µs", "gateway µs")
    bars = []
    for case, settings in CASES.items():
        costs = [await measure(version, settings, args.seconds) for version in (RELEASE, "today")]
        for version, cost in zip((RELEASE, "today"), costs, strict=True):
            row(case, version, *(f"{value:.1f}" for value in cost))
        ratio = Cost(*(new / old for old, new in zip(*costs, strict=True)))
        for name, bar in BARS.get(case, {}).items():
            value = getattr(ratio, name)
            bars.append((f"{case}: {name} is {value:.2f} of the release's (bar {bar})", value <= bar))
    return bars


if __name__ == "__main__":
    verdict(service.run(main(flags(__doc__, seconds=10.0))))
