"""One tenant asks for more slots, memory and lanes than there are, waits, and then gives up.

`python -m tests.chaos.flood URL SECONDS`. On a thread of the run, it would wait for the GIL on every call.
"""

import asyncio
import contextlib
import sys
import uuid

import fabric
from tests.chaos.callers import persist

TIMEOUT = 30
"""Seconds after which its jobs end by themselves, should cancelling miss some."""
LANES = 11_000  # a job with a requirement of its own takes a lane, and a shard has 10,000
BATCH = 500


async def flood(url, seconds):
    async with fabric.AsyncClient(url) as client:

        async def submit(prompt, **options):
            with contextlib.suppress(fabric.QueueFull, fabric.BusUnavailable):
                return await client.submit(
                    prompt, model="m", tenant="flood", timeout=TIMEOUT, keep=1, **options
                )

        jobs = await asyncio.gather(*(submit("flood", max_tokens=200) for _ in range(300)))
        jobs += [await submit("x" * 2**20, requires=["nobody"]) for _ in range(16)]
        for _ in range(LANES // BATCH):
            batch = await asyncio.gather(*(submit("x", requires=[uuid.uuid4().hex]) for _ in range(BATCH)))
            jobs += batch
            if not any(batch):
                break
        await asyncio.sleep(seconds)
        accepted = [job for job in jobs if job]
        for start in range(0, len(accepted), BATCH):
            await asyncio.gather(*map(cancel, accepted[start : start + BATCH]))


async def cancel(job):
    with contextlib.suppress(fabric.JobNotFound):
        await persist(job.cancel)


if __name__ == "__main__":
    asyncio.run(flood(sys.argv[1], float(sys.argv[2])))
