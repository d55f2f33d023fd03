"""Runs one plan as a user would, through the SDK or a gateway, and notes all that arrives."""

import asyncio
import contextlib
import json
import time
from dataclasses import dataclass, field

import aiohttp

import fabric
from fabric.protocol.routes import CHAT
from tests.chaos.plans import Plan
from tests.chaos.replies import LAST_EVENTS

STALL = 3.0
_AGAIN = 0.2


@dataclass
class Story:
    """What one caller saw of its job."""

    plan: Plan
    began: float = field(default_factory=time.monotonic)
    job: str | None = None
    events: list[dict] = field(default_factory=list)
    """The chunks, or the one body of a reply that is not streamed."""
    ending: str = ""
    """`done`, an error's code, `left` if the caller hung up, or `disconnected` if its gateway did."""
    message: str = ""
    cancelled: bool = False
    reconnections: int = 0

    async def take(self, event):
        if is_ping(event):
            return
        self.events.append(event)
        if len(self.events) == self.plan.stall_after:
            await asyncio.sleep(STALL)

    def at(self, count):
        return len(self.events) == count


def is_ping(event):
    return event.get("type") == "ping"


async def persist(call):
    """Repeats a call that is safe to repeat, for as long as Redis is away."""
    while True:
        with contextlib.suppress(fabric.BusUnavailable):
            return await call()
        await asyncio.sleep(_AGAIN)


class SdkCaller:
    def __init__(self, client):
        self._client = client

    async def run(self, story):
        try:
            story.ending = await (self._detached if story.plan.detached else self._attached)(story)
        except fabric.FabricError as error:
            story.ending, story.message, story.job = error.code, str(error), story.job or error.job_id

    async def _attached(self, story):
        plan = story.plan
        if plan.route != CHAT:
            return await self._other_api(story)
        if not plan.streamed:
            result = await self._client.generate(**plan.body, **plan.options)
            story.job, story.events = result.job_id, [result.raw]
            return "done"
        async with self._client.stream(**plan.body, **plan.options) as chunks:
            story.job = chunks.job_id
            while not story.at(plan.cancel_after):
                if (chunk := await anext(chunks, None)) is None:
                    return "done"
                await story.take(chunk.raw)
        return "left"

    async def _other_api(self, story):
        plan, pending = story.plan, b""
        if not plan.streamed:
            story.events = [await self._client.request(plan.route, plan.body, **plan.options)]
            return "done"
        async with self._client.request_stream(plan.route, plan.body, stream=True, **plan.options) as reply:
            async for data in reply:
                story.job = reply.job_id
                *lines, pending = (pending + data).split(b"\n")
                for line in filter(lambda line: line.startswith(b"data:"), lines):
                    if story.at(plan.cancel_after):
                        return "left"
                    await story.take(json.loads(line[5:]))
        return "done"

    async def _detached(self, story):
        plan, cursor = story.plan, None
        job = await persist(lambda: self._client.submit(**plan.body, **plan.options))
        story.job = job.id

        async def read():
            nonlocal cursor
            async with job.stream(after=cursor) as chunks:
                while True:
                    if story.at(plan.cancel_after) and not story.cancelled:
                        story.cancelled = True
                        await persist(job.cancel)
                    if (chunk := await anext(chunks, None)) is None:
                        return True
                    cursor = chunk.cursor
                    await story.take(chunk.raw)
                    if story.at(plan.reconnect_after):
                        return False

        while not await persist(read):
            story.reconnections += 1
        return "done"


class HttpCaller:
    """A detached job's reader comes back through the next gateway, as an EventSource behind a proxy would."""

    def __init__(self, session, gateways):
        self._session, self._gateways = session, gateways

    async def run(self, story):
        plan, last_event = story.plan, {}
        while True:
            gateway = self._gateways[(plan.gateway + story.reconnections) % len(self._gateways)]
            try:
                async with self._open(gateway, story, last_event) as reply:
                    story.job = story.job or reply.headers.get("X-Fabric-Job-Id")
                    story.ending = await self._read(reply, story, last_event)
            except aiohttp.ClientError as error:
                story.ending, story.message = "disconnected", repr(error)
            if not plan.detached or story.ending not in ("left", "disconnected", "bus_unavailable"):
                return
            story.reconnections += 1
            if story.ending != "left":
                await asyncio.sleep(_AGAIN)

    def _open(self, gateway, story, last_event):
        if story.job:
            return self._session.get(f"{gateway}/v1/jobs/{story.job}/stream", headers=last_event)
        plan = story.plan
        options = plan.options | {"detach": plan.detached}
        key = {"Idempotency-Key": options.pop("idempotency_key")} if plan.detached else {}
        headers = {
            f"X-Fabric-{name.replace('_', '-')}": str(value).lower() for name, value in options.items()
        }
        body = plan.body | {"stream": plan.streamed}
        return self._session.post(gateway + plan.route, json=body, headers=headers | key)

    async def _read(self, reply, story, last_event):
        plan, event_id = story.plan, None
        if reply.content_type != "text/event-stream":
            return await self._take(await reply.read(), story) or "done"
        async for line in reply.content:
            if line.startswith(b"id:"):
                event_id = line[3:].strip().decode()
            elif line.startswith(b"data:"):
                if story.at(plan.cancel_after) and not story.cancelled:
                    if not plan.detached:
                        return "left"
                    story.cancelled = True
                    await self._session.delete(reply.url.with_path(f"/v1/jobs/{story.job}"))
                if ending := await self._take(line[5:].strip(), story):
                    return ending
                last_event |= {"Last-Event-ID": event_id} if event_id else {}
                if story.at(plan.reconnect_after):
                    return "left"
        return "cut_short"

    async def _take(self, data, story):
        """Returns the ending, if the data is one."""
        if data == b"[DONE]":
            return "done"
        event = json.loads(data)
        if error := event.get("error"):
            story.message = error["message"]
            return str(error.get("code") or error["type"])
        await story.take(event)
        return "done" if event.get("type") in LAST_EVENTS else None
