"""Workers played by hand against the real scripts, so that a test decides when each thing happens."""

import asyncio
import json
import secrets

import msgspec

from fabric.bus import consumer, producer
from fabric.bus.connection import pack
from fabric.bus.keys import new_job_id
from fabric.bus.schema import FlushMetadata, FlushParams, Submission, Update
from fabric.core.session import Session
from fabric.core.spec import make_spec
from fabric.fleet import Profile
from fabric.jobs import JobOptions, Request
from fabric.protocol import routes

LIFETIME = 3_600_000


def submission(messages="hi", *, model="m", streamed=True, route=routes.CHAT, quota=None, **options):
    messages = [messages] if isinstance(messages, str) else messages
    body = json.dumps({"messages": [{"role": "user", "content": text} for text in messages]}).encode()
    request = Request(route, body, model, streamed)
    return Submission(new_job_id(0), make_spec(request, model, JobOptions(**options), True, "", quota), body)


class Stage:
    def __init__(self, url):
        self.session = Session(url)
        self.shard = self.session.bus.shard(0)
        self.workers = []

    async def __aenter__(self):
        await self.session.ping()
        self._subscriber = await self.shard.pool.connect()
        self._subscribed = asyncio.Queue()
        self._subscriber.listen(b"", self._receive).add_done_callback(lambda ended: ended.exception())
        return self

    async def __aexit__(self, *_):
        await self._subscriber.close()
        await self.session.aclose()

    def _receive(self, message):
        if message[0] == b"ssubscribe":
            self._subscribed.put_nowait(None)
        return True

    async def worker(self, name="w", *, capacity=1, models=("m",), continues="yes", pace=None, **profile):
        continuation = {model: {routes.CHAT: continues} for model in models}
        profile |= {
            "name": name,
            "provider": "vllm",
            "models": models,
            "routes": (routes.CHAT, routes.TOKENIZE),
        }
        worker = ScriptedWorker(
            self.shard, Profile(capacity=capacity, continuation=continuation, **profile), pace
        )
        self._subscriber.tell(pack(("SSUBSCRIBE", f"{self.shard.prefix}worker:{worker.id}")))
        await self._subscribed.get()
        await consumer.heartbeat(self.shard, worker.heartbeat, worker.profile)
        self.workers.append(worker)
        return worker

    async def submit(self, *messages, **options):
        [(word, job)] = await producer.submit(self.shard, "", [submission(*messages, **options)])
        assert word == "accepted"
        return job

    async def rewrite(self, job, **state):
        key, call = f"{self.shard.prefix}job:{job}", self.shard.pool.call
        await call("HSET", key, "state", json.dumps(json.loads(await call("HGET", key, "state")) | state))

    async def end_backoff(self, job):
        seconds, micros = await self.shard.pool.call("TIME")
        await self.rewrite(job, retry_at=int(seconds) * 1000 + int(micros) // 1000)

    async def age(self, worker, seconds):
        """Moves the times of the worker's ejections and of its model's turn into the past."""
        key, call = self.shard.key("workers"), self.shard.pool.call
        record = json.loads(await call("HGET", key, worker.id))
        for part in (*record.get("failure_runs", {}).values(), record.get("model_turn", {})):
            for name in part.keys() & {"ejected_at", "trial_at", "paused_until", "began", "ends"}:
                part[name] -= seconds * 1000
        await call("HSET", key, worker.id, json.dumps(record))
        await worker.jobs()

    async def where(self, job):
        """The name of the worker that is running it, or else its state."""
        status = await self.session.status(job)
        return status.worker if status.state == "running" else status.state


class ScriptedWorker:
    def __init__(self, shard, profile, pace):
        self.id, self.profile, self._shard = secrets.token_hex(8), profile, shard
        self.heartbeat = consumer.Heartbeat(self.id, LIFETIME, "ready", 0, pace, max_failures=10)
        self._sizes = {}

    async def jobs(self):
        """Its attempts, by job. Asking is a heartbeat."""
        return {
            job: attempt
            for attempt, job in (await consumer.heartbeat(self._shard, self.heartbeat, None)).items()
        }

    async def start(self, job):
        attempt = (await self.jobs())[job]
        [assignment] = await consumer.start(self._shard, self.id, [(job, attempt)])
        if assignment:
            self._sizes.setdefault(attempt, assignment.info.base)
        return attempt, assignment

    async def write(self, job, data=b"text", resume="continue", kind=None, **more):
        if (attempt := (await self.jobs())[job]) not in self._sizes:
            await self.start(job)
        prefill = self.profile.role == "prefill"
        offset = 0 if prefill else self._sizes[attempt]
        self._sizes[attempt] += len(data)
        metadata = FlushMetadata(
            resume=resume if data else None, kind=kind, reason=kind, prefill=prefill, **more
        )
        assert await self.flush(job, attempt, offset, data, metadata) is None

    async def flush(self, job, attempt, offset, data, metadata=None):
        update = Update(
            job, attempt, offset, data, metadata=msgspec.json.encode(metadata) if metadata else b""
        )
        return (await self.flush_all([update])).get(attempt)

    async def flush_all(self, updates):
        return (await consumer.flush(self._shard, FlushParams(self.id), updates)).unapplied

    async def end(self, job, kind="done", **more):
        await self.write(job, b"", kind=kind, **more)

    async def work_through(self):
        """Finishes each job that it is given, and returns them in that order."""
        done = []
        while jobs := await self.jobs():
            done.append(min(jobs, key=jobs.get))
            await self.end(done[-1])
        return done
