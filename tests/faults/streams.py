"""Many streams that a test stops in mid-answer, does something to, and then reads to their ends."""

import asyncio
import itertools
import time

from fabric.testing import read
from tests.support import eventually

QUICK = ("--heartbeat", 0.25, "--heartbeat-ttl", 2)
"""Flags with which a silent worker is given up sooner."""


class Streams:
    """Each is read as it comes. `arrivals` has the time of each of its tokens."""

    def __init__(self, client, count, length=30, **options):
        self.length = length
        self.jobs = [None] * count
        self.arrivals = [[] for _ in range(count)]
        self._tasks = [asyncio.create_task(self._read(client, i, options)) for i in range(count)]

    @classmethod
    async def held(cls, client, engines, count, *, after=5, **options):
        """Returns once every reader has `after` tokens, where the engines stand until they are released."""
        for engine in engines:
            engine.inject("hold", after=after, times=None)
        streams = cls(client, count, **options)
        await streams.reach(after)
        for engine in engines:
            engine.clear()
        return streams

    async def reach(self, tokens):
        def reached():
            for task in self._tasks:
                assert not task.done() or task.result()
            return all(len(times) >= tokens for times in self.arrivals)

        await eventually(reached)

    async def endings(self):
        """For each, its result or its error."""
        return await asyncio.gather(*self._tasks, return_exceptions=True)

    async def whole(self):
        """Their results, each checked to be one answer to its prompt with nothing missing or repeated."""
        results = await asyncio.gather(*self._tasks)
        for number, result in enumerate(results):
            reading = read(result.text)
            assert reading.tokens == self.length
            assert reading.answers(f"question {number}")
        return results

    def longest_pause(self):
        return max(later - earlier for times in self.arrivals for earlier, later in itertools.pairwise(times))

    async def _read(self, client, number, options):
        asked = {"model": "m", "max_tokens": self.length, "temperature": 1} | options
        async with client.stream(f"question {number}", **asked) as chunks:
            self.jobs[number] = chunks.job_id
            async for chunk in chunks:
                self.arrivals[number] += [time.monotonic()] * chunk.text.count(" ")
            return await chunks.result()


def writers(results):
    """The orders in which engines wrote these answers."""
    return {read(result.text).engines for result in results}
