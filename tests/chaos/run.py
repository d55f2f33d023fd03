"""One run: callers and faults side by side, and then a look at what they left."""

import asyncio
import collections
import contextlib
import functools
import itertools
import json
import operator
import time
import traceback
from dataclasses import dataclass, field

import aiohttp

import fabric
from fabric.core.session import Session
from tests.chaos import promises, usage
from tests.chaos.callers import HttpCaller, SdkCaller, Story, is_ping, persist
from tests.chaos.faults import Harm
from tests.chaos.plans import TIMEOUT, Plan
from tests.chaos.replies import Broken, expect
from tests.support import eventually

CALLERS = 64  # more than the fleet has slots, so that jobs queue and preempt
FAULTS_AT_ONCE = 3
SECOND_READING_AFTER = 2.0
LEAST_DONE = 0.6
SICK_ENGINES_TO_FAIL = 3  # a job's default attempts
PATHS = ("answers by several engines", "preemptions")
"""A short run goes on until it has reached these."""


@dataclass
class Report:
    jobs: int = 0
    """Calls that were accepted. `endings` has those that were refused, too."""
    endings: collections.Counter = field(default_factory=collections.Counter)
    faults: collections.Counter = field(default_factory=collections.Counter)
    seen: collections.Counter = field(default_factory=collections.Counter)
    """What shows that the run reached the paths it is there to test."""
    broken: list[str] = field(default_factory=list)


class Run:
    """Stops at the first broken promise."""

    def __init__(self, fleet, seed, jobs, drawn_faults, say, *, partial_failures, paths):
        self.report = Report()
        self._fleet, self._jobs, self._say = fleet, jobs, say
        self._faults, self._paths = drawn_faults, paths
        self._plan = functools.partial(
            Plan.draw, seed, subword=fleet.tokenizer == "subword", partial_failures=partial_failures
        )
        self._numbers = itertools.count()
        self._received = []
        self._striking = True
        self._began = time.monotonic()

    async def run(self):
        http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        async with Session(self._fleet.rig.url) as self._caller, http:
            await self._remember_every_job()
            self._client = fabric.AsyncClient(self._caller)
            self._sdk = SdkCaller(self._client)
            self._http = HttpCaller(http, [gateway.process.url for gateway in self._fleet.gateways])
            try:
                async with asyncio.TaskGroup() as self._tasks:
                    self._tasks.create_task(self._strike_all())
                    for _ in range(CALLERS):
                        self._tasks.create_task(self._call())
                await self._check_afterwards()
            except* Broken as broken:
                self.report.broken += map(str, broken.exceptions)
        return self.report

    async def _strike_all(self):
        """Spreads the faults over the jobs."""
        turns = asyncio.Semaphore(FAULTS_AT_ONCE)
        one_sick_engine = asyncio.Lock()

        async def strike(fault):
            async with one_sick_engine if Harm.SICK_ENGINE in fault.harm else contextlib.nullcontext():
                await strike_now(fault)

        async def strike_now(fault):
            self._say(
                f"{self._clock(time.monotonic())} {fault.name}: {fault.member.name}, {fault.seconds:.1f} s"
            )
            try:
                await asyncio.to_thread(fault.strike)
            except AssertionError as error:
                raise Broken(f"{fault.member.name} did not get over '{fault.name}': {error}") from None
            self.report.faults[fault.name] += 1
            turns.release()
            await self._remember_every_job()  # Redis may have lost the setting

        async with asyncio.TaskGroup() as strikes:
            for number, fault in enumerate(self._faults, 1):
                while self.report.jobs < self._jobs * number / (len(self._faults) + 1):
                    await asyncio.sleep(0.02)
                await turns.acquire()
                strikes.create_task(strike(fault))
        self._striking = False

    async def _call(self):
        """Jobs keep coming until the last fault is mended, so there may be more than were asked for."""
        report = self.report
        while report.jobs < self._jobs or self._striking or self._unreached():
            overdue = report.jobs > self._jobs + 5000 and not self._striking and self._unreached()
            expect(not overdue, f"the run had no {overdue}")
            story = Story(self._plan(next(self._numbers)))
            await self._judge(story, self._live)
            if story.plan.detached and story.ending != "job_not_found":
                self._tasks.create_task(self._judge(story, self._read_again))
            if story.ending in ("bus_unavailable", "disconnected"):
                await asyncio.sleep(0.5)  # refusals take no time, and would crowd out the rest

    async def _judge(self, story, check):
        try:
            async with asyncio.timeout(TIMEOUT + 15):
                await check(story)
        except Exception as error:
            when = f"begun at {self._clock(story.began)}, {len(story.events)} events"
            what = {Broken: str(error), TimeoutError: "it hangs"}.get(type(error), traceback.format_exc())
            events = self._fleet.rig.folder / f"question-{story.plan.number}.jsonl"
            events.write_text("".join(f"{json.dumps(event)}\n" for event in story.events))
            raise Broken(f"{story.job} ({when}): {what}. {story.plan}. Its events are in {events}") from None

    async def _live(self, story):
        await (self._sdk if story.plan.gateway is None else self._http).run(story)
        self.report.endings[story.ending] += 1
        self.report.jobs += bool(story.job or story.events) and story.ending != "bus_unavailable"
        reading = promises.check_answer(story)
        done, writers = story.ending == "done", reading.engines
        calls = 1 + story.reconnections  # a repeated request makes a new job if the first has failed
        self._received.append(usage.Received(story.job, story.plan, done, reading.tokens, story.began, calls))
        promises.check_ending(story, self._harms_since(story.began))
        if len(writers) > 1:
            plan = story.plan
            kinds = [plan.route.rpartition("/v1/")[2], plan.shape, *["reasoning"] * plan.thinks]
            self.report.seen.update(["answers by several engines", *(f"resumed {kind}" for kind in kinds)])
        self.report.seen["reconnections"] += story.reconnections

    async def _read_again(self, story):
        await asyncio.sleep(SECOND_READING_AFTER)
        job = self._client.job(story.job)
        try:
            events = await persist(functools.partial(_events_of, job))
            status = await persist(job.status)
            promises.check_record(story, status, events)
        except (Broken, fabric.JobNotFound) as error:
            expect(Harm.WRITES in self._harms_since(story.began), str(error))
            self.report.seen["records changed by a failover"] += 1
        else:
            reasons = [setback.reason for setback in status.setbacks]
            self.report.seen["preemptions"] += sum("yielded" in reason for reason in reasons)
            self.report.seen["hand-overs"] += sum("draining" in reason for reason in reasons)
            self.report.seen["retries"] += max(status.attempts - 1, 0)
        await persist(functools.partial(self._caller.forget, story.job))

    async def _check_afterwards(self):
        async def unfinished():
            return sum(model.queued + model.running for model in (await persist(self._caller.fleet)).models)

        async def idle():
            busy = (site.engine.stats() for site in self._fleet.sites)
            return not await unfinished() and not any(stats.running or stats.waiting for stats in busy)

        try:  # the jobs of killed gateways are given some time to be claimed
            await eventually(idle)
        except AssertionError:
            raise Broken(f"the fleet never fell idle: {await unfinished()} jobs are left") from None
        for site in self._fleet.sites:
            site.collect()
            expect(site.peak <= site.capacity, f"engine {site.name} had {site.peak} calls, over its capacity")
            if site.engine.settings.role == "decode":
                self.report.seen["prefill/decode transfers"] += site.transfers
        for member in (*self._fleet.sites, *self._fleet.gateways):
            expect(member.process.running, f"{member.name} died of its own accord")
            expect("Traceback" not in member.process.log, f"{member.name} logged a traceback")
        expect(self.report.seen["prefill/decode transfers"], "the run had no prefill/decode transfers")
        self.report.seen["jobs whose usage agrees"] = await persist(
            functools.partial(usage.check, self._caller, self._received, self._lost_writes)
        )
        endings = self.report.endings
        expect(endings["done"] >= LEAST_DONE * endings.total(), "too few jobs were done to prove anything")

    def _unreached(self):
        return next((path for path in self._paths if not self.report.seen[path]), None)

    def _lost_writes(self, began):
        return Harm.WRITES in self._harms_since(began)

    async def _remember_every_job(self):
        await persist(functools.partial(self._caller.configure, history=10**7))

    def _harms_since(self, began):
        met = [fault for fault in self._faults if fault.met(began, time.monotonic())]
        harms = functools.reduce(operator.or_, (fault.harm for fault in met), Harm.NONE)
        sick = {fault.member for fault in met if Harm.SICK_ENGINE in fault.harm}
        return harms | Harm.ATTEMPTS if len(sick) >= SICK_ENGINES_TO_FAIL else harms

    def _clock(self, moment):
        return f"{moment - self._began:.1f} s"


async def _events_of(job):
    """All that the job has, however it ended."""
    events = []
    try:
        async for chunk in job.stream():
            events.append(chunk.raw)
    except (fabric.JobCancelled, fabric.StreamInterrupted, fabric.EngineError):
        pass
    return [event for event in events if not is_ping(event)]
