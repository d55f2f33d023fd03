"""One tenant's time to first token, alone and then beside a tenant that is at its limits and keeps asking.

The greedy tenant takes all the lanes, open requests, jobs and bytes that it may, in that order. Its jobs
fill every slot and end at random moments, so the wait for one slot is exponential, and its p99 is known.
"""

import asyncio
import math
import multiprocessing
import random
import uuid

import aiohttp

from benchmarks.load import Wire
from benchmarks.rig import bench, flags, header, row, verdict
from fabric import service
from fabric.bench.load import Load, run
from fabric.protocol.routes import CHAT
from tests.support.servers import RedisServer

ENGINES, SLOTS, PACE, TOKENS = 2, 32, 0.02, 50
RETRY_PAUSE = 0.05
DETACHED = {"Prefer": "respond-async"}
LAST = {"X-Fabric-Priority": "-1"}  # never served, since other jobs always wait
CALLERS = 8
# Each limit, and the flag by which its refusal names it.
BOUNDS = {
    "lanes": "--max-lanes",
    "open requests": "--max-connections",
    "jobs": "--max-jobs",
    "bytes": "--max-bytes",
}


async def be_greedy(url, key, refusals):
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    headers, left_open = {"Authorization": f"Bearer {key}"}, []
    async with (
        aiohttp.ClientSession(url, connector=connector, timeout=timeout, headers=headers) as http,
        asyncio.TaskGroup() as group,
    ):

        async def ask(headers, content="x"):
            """The refusal's message, if it is refused."""
            messages, tokens = [{"role": "user", "content": content}], random.randint(1, 2 * TOKENS)
            body = {"model": "m", "messages": messages, "max_tokens": tokens}
            async with http.post(CHAT, json=body, headers=headers) as reply:
                answer = await reply.json()
                return answer["error"]["message"] if reply.status == 429 else None

        async def leave_open():
            waiting = group.create_task(ask(LAST))
            left_open.append(waiting)
            await asyncio.wait([waiting], timeout=RETRY_PAUSE)
            return waiting.done() and waiting.result()

        async def until_refused(call, flag=""):
            while not ((refusal := await call()) and flag in refusal):
                pass
            return refusal

        async def keep_asking(call):
            while True:
                await until_refused(call)
                await asyncio.sleep(RETRY_PAUSE)

        calls = {
            "lanes": lambda: ask(DETACHED | {"X-Fabric-Requires": uuid.uuid4().hex}),
            "bytes": lambda: ask(DETACHED | LAST, "x" * 2**20),
            "jobs": lambda: ask(DETACHED),
            "open requests": leave_open,
        }
        # Its lanes must exist before it has used up its share of them.
        await asyncio.gather(calls["bytes"](), *(calls["jobs"]() for _ in range(8 * ENGINES * SLOTS)))
        for name, flag in BOUNDS.items():
            refusal, *_ = await asyncio.gather(*(until_refused(calls[name], flag) for _ in range(CALLERS)))
            refusals.put((name, refusal))
            if name == "open requests":  # it needs a few to reach its other limits
                for waiting in [task for task in left_open if not task.done()][: 2 * CALLERS]:
                    waiting.cancel()
        for call in calls.values():
            group.create_task(keep_asking(call))


def greedy_process(*args):
    service.run(be_greedy(*args))


async def main(args):
    load = Load(rate=args.rate, seconds=args.seconds, max_tokens=TOKENS)
    processes = multiprocessing.get_context("spawn")
    with bench() as rig:
        rig.use(RedisServer, "--maxmemory", "256mb")
        for _ in range(ENGINES):
            rig.serve(rig.engine(slots=SLOTS, pace=PACE, prefill=args.prefill))
        rig.cli("configure", "--max-jobs", args.max_jobs, "--max-lanes", args.max_lanes).check_returncode()
        keys = [rig.cli("keys", "create", name).stdout.strip() for name in ("a", "b")]
        gateway, refusals = rig.gateway("--max-connections", args.max_connections), processes.Queue()
        greedy = processes.Process(target=greedy_process, args=(gateway.url, keys[1], refusals), daemon=True)
        with Wire(gateway.port, keys[0]) as wire:
            await run(wire, Load(concurrency=ENGINES, requests=2 * ENGINES, max_tokens=TOKENS))
            alone = await run(wire, load)
            greedy.start()
            header("the greedy tenant's", "refusal")
            for _ in BOUNDS:
                row(*await asyncio.to_thread(refusals.get, timeout=120))
            beside = await run(wire, load)
            assert greedy.is_alive()
            greedy.kill()

    header("tenant", "requests", "failed", "first token p50 ms", "p99 ms")
    for name, report in (("alone", alone), ("beside the greedy one", beside)):
        times = report.first_token_ms
        row(name, report.succeeded + report.failed, report.failed, f"{times.p50:.1f}", f"{times.p99:.1f}")
    one_slot = math.log(100) * TOKENS * PACE / (ENGINES * SLOTS) * 1000
    p99, bar = beside.first_token_ms.p99, 1.5 * alone.first_token_ms.p99 + one_slot
    return [
        (f"{beside.failed} of its requests failed (bar 0)", not beside.failed),
        (
            f"its p99 is {p99:.0f} ms (bar {bar:.0f}: 1.5 times alone, plus {one_slot:.0f} for a slot)",
            p99 <= bar,
        ),
    ]


if __name__ == "__main__":
    sizes = {"max_jobs": 10_000, "max_lanes": 1000, "max_connections": 1000}
    verdict(service.run(main(flags(__doc__, rate=10.0, seconds=30.0, prefill=0.0002, **sizes))))
