"""What a request with a large prompt costs Redis and each process, beside the last release.

One caller sends an agent's conversation of 50 messages, and takes a one-token answer. Redis has AOF on.
"""

import statistics

from benchmarks.compare.overhead import can_short_answers
from benchmarks.load import Wire, is_whole
from benchmarks.rig import AOF, RELEASE, bench, cpu, flags, header, redis_counters, row, verdict
from fabric import service
from fabric.bench.load import sample
from tests.support.servers import RedisServer

MESSAGES = 50
LINE = '    return format("{name}, {size} bytes", name=entry["name"], size=len(entry.data))  # résumé\n'


async def measure(version, kilobytes, requests):
    content = LINE * (kilobytes * 1000 // MESSAGES // len(LINE))
    messages = [{"role": ("assistant", "user")[i % 2], "content": content} for i in range(MESSAGES)]
    with bench() as rig:
        redis, env = rig.use(RedisServer, *AOF), rig.version(version)
        engine = rig.engine()
        worker, gateway = rig.serve(engine, env=env), rig.gateway(env=env)

        def spent():
            return cpu(gateway), redis_counters(redis)[0], cpu(worker)

        with Wire(gateway.port) as wire:
            await sample(wire, "warm up", 2)
            can_short_answers(engine)
            before = spent()
            samples = [await sample(wire, messages, 1) for _ in range(requests)]
            costs = [(now - then) * 1000 / requests for then, now in zip(before, spent(), strict=True)]
    assert all(is_whole(each.text, 1) for each in samples)
    return *costs, statistics.median(each.outputs[0] - each.began for each in samples) * 1000


async def main(args):
    header("prompt, KB", "version", "gateway ms", "Redis ms", "worker ms", "first token ms")
    bars = []
    for kilobytes in args.kilobytes:
        old, new = [await measure(version, kilobytes, args.requests) for version in (RELEASE, "today")]
        row(kilobytes, RELEASE, *(f"{value:.2f}" for value in old))
        row(kilobytes, "today", *(f"{value:.2f}" for value in new))
        ratio = sum(new[:3]) / sum(old[:3])
        bars.append((f"{kilobytes} KB costs {ratio:.2f} of the release's CPU (bar 1)", ratio < 1))
    return bars


if __name__ == "__main__":
    verdict(service.run(main(flags(__doc__, kilobytes=[100, 500, 1000], requests=400))))
