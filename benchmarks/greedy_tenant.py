"""One tenant's time to first token, alone and then beside a tenant that is at its limits and keeps asking.

The greedy tenant takes all the lanes, open requests, jobs and bytes that it may, in that order. Its jobs
fill every slot and end at random moments, so the wait for one slot is exponential, and its p99 is known.
"""

import asyncio
import random
import uuid

import aiohttp

from fabric.protocol.routes import CHAT

ENGINES, SLOTS, PACE, TOKENS = 2, 32, 0.02, 50
RETRY_PAUSE = 0.05
DETACHED = {"Prefer": "respond-async"}


async def be_greedy(url, key, refusals):
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    headers = {"Authorization": f"Bearer {key}"}
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout, headers=headers) as http:

        async def ask(headers, content="x"):
            """The refusal's message, if it is refused."""
            messages, tokens = [{"role": "user", "content": content}], random.randint(1, 2 * TOKENS)
            body = {"model": "m", "messages": messages, "max_tokens": tokens}
            async with http.post(CHAT, json=body, headers=headers) as reply:
                answer = await reply.json()
                return answer["error"]["message"] if reply.status == 429 else None

        async def until_refused(call):
            while not (refusal := await call()):
                pass
            return refusal

        async def keep_asking(call):
            while True:
                await until_refused(call)
                await asyncio.sleep(RETRY_PAUSE)

        calls = {
            "lanes": lambda: ask(DETACHED | {"X-Fabric-Requires": uuid.uuid4().hex}),
            "jobs": lambda: ask(DETACHED),
            "bytes": lambda: ask(DETACHED, "x" * 2**20),
        }
        async with asyncio.TaskGroup() as group:
            for name in ("lanes", "bytes", "jobs"):
                refusal, *_ = await asyncio.gather(*(until_refused(calls[name]) for _ in range(8)))
                refusals.put((name, refusal))
            for call in calls.values():
                group.create_task(keep_asking(call))
