"""Long answers lose their worker. How long do they pause, and how long do the next worker's own streams?"""

import asyncio
from time import perf_counter

import aiohttp

from benchmarks.rig import bench, flags, header, row, verdict
from fabric import service
from fabric.protocol.routes import CHAT
from tests.support import eventually

BYSTANDERS, PACE, AFTER = 4, 0.02, 20
SLOW = 600


class Stream:
    """Counts a gateway's events without parsing them, so that the reader costs next to nothing."""

    def __init__(self, http, url, tokens):
        self.events, self.longest_gap, self.last, self.tail = 0, 0.0, perf_counter(), b""
        self.task = asyncio.create_task(self._read(http, url, tokens))

    async def _read(self, http, url, tokens):
        body = {
            "model": "m",
            "messages": [{"role": "user", "content": "Go"}],
            "stream": True,
            "max_tokens": tokens,
        }
        async with http.post(url + CHAT, json=body) as reply:
            async for data in reply.content.iter_any():
                if events := data.count(b"data: {"):
                    now = perf_counter()
                    self.events += events
                    self.longest_gap, self.last = max(self.longest_gap, now - self.last), now
                self.tail = (self.tail + data[-600:])[-600:]


async def trial(streams, tokens, signal):
    """Seconds from the signal until every stream has gone on, the bystanders' longest gap, and the broken."""
    with bench() as rig:
        first = rig.engine(name="a", slots=streams, pace=0.00001)
        second = rig.engine(name="b", slots=streams + BYSTANDERS, pace=PACE)
        worker, url = rig.serve(first), rig.gateway().url
        first.inject("hold", after=tokens, times=None)
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
            moved = []
            for _ in range(streams):  # one at a time, since two cores cannot relay them all at this pace
                moved.append(stream := Stream(http, url, tokens + 1000))
                await eventually(lambda: stream.events > tokens, SLOW)
            await asyncio.to_thread(rig.serve, second)
            own = [Stream(http, url, 10_000) for _ in range(BYSTANDERS)]
            await eventually(lambda: all(stream.events > AFTER for stream in own))
            for stream in own:
                stream.longest_gap = 0
            for stream in moved:
                stream.longest_gap, stream.last = 0, perf_counter()
            worker.terminate() if signal == "SIGTERM" else worker.signal(9)
            await eventually(lambda: all(s.events > tokens + AFTER or s.task.done() for s in moved), SLOW)
            broken = sum(stream.task.done() or b" b." not in stream.tail for stream in moved + own)
            for stream in moved + own:
                stream.task.cancel()
            return max(s.longest_gap for s in moved), max(s.longest_gap for s in own), broken


async def main(args):
    header("tokens so far", "signal", "longest pause, s", "next worker's own streams, s", "broken")
    bars = []
    for tokens in args.tokens:
        for signal in ("SIGKILL", "SIGTERM"):
            pause, beside, broken = await trial(args.streams, tokens, signal)
            row(f"{tokens:,}", signal, f"{pause:.2f}", f"{beside:.2f}", broken)
            case = f"{args.streams} streams of {tokens:,} tokens, {signal}"
            figure = f"{case}: {pause:.2f} s (bar 2), {beside:.2f} s beside them (bar 0.5)"
            bars.append((figure, pause <= 2 and beside < 0.5 and not broken))
    return bars


if __name__ == "__main__":
    verdict(service.run(main(flags(__doc__, streams=64, tokens=[3000, 30_000]))))
