"""The baseline for `streams`: the same job done the plain way, with one XADD per token and one blocking
XREAD per job. It has no fencing, heartbeat or retry to pay for. Run as a module, it is the worker."""

import asyncio
import json
import sys
import uuid

import aiohttp
from redis.asyncio import Redis

from fabric import service
from fabric.protocol.routes import CHAT


def connect(url):
    return Redis.from_url(url, protocol=2, max_connections=100_000, socket_timeout=None)


class PlainTarget:
    def __init__(self, redis):
        self._redis = redis

    async def ask(self, prompt, max_tokens, on_output):
        job, cursor = uuid.uuid4().hex, "0"
        body = {"model": "m", "messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens}
        await self._redis.xadd("jobs", {"job": job, "body": json.dumps(body | {"stream": True})})
        while True:
            ((_, entries),) = await self._redis.xread({job: cursor}, block=0)
            cursor = entries[-1][0]
            for _, fields in entries:
                if fields[b"data"] == b"[DONE]":
                    await self._redis.delete(job)
                    return
                if text := json.loads(fields[b"data"])["choices"][0]["delta"].get("content"):
                    on_output(text)


async def work(redis_url, engine_url):
    async def relay(entry, job, body):
        async with session.post(engine_url + CHAT, data=body) as response:
            async for line in response.content:
                if line.startswith(b"data: "):
                    await redis.xadd(job, {"data": line[6:].strip()})
        await redis.xack("jobs", "workers", entry)

    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
    async with session, connect(redis_url) as redis, asyncio.TaskGroup() as relays:
        await redis.xgroup_create("jobs", "workers", mkstream=True)
        while True:
            ((_, entries),) = await redis.xreadgroup("workers", "one", {"jobs": ">"}, block=0)
            for entry, fields in entries:
                relays.create_task(relay(entry, fields[b"job"], fields[b"body"]))


if __name__ == "__main__":
    service.run(work(*sys.argv[1:]))
