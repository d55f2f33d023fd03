"""After a run: the history and the usage agree with each other, and with what the readers received."""

import collections
from typing import NamedTuple

from fabric.bus import history
from fabric.core import reports
from tests.chaos.plans import Plan
from tests.chaos.replies import expect

_EVENTS_AROUND_A_CALL = 2  # an estimate counts events, and a call's name and its last bracket are no words


class Received(NamedTuple):
    job: str | None
    plan: Plan
    done: bool
    words: int
    began: float
    calls: int


async def check(session, received, lost_writes):
    """`lost_writes(began)` says whether Redis may have lost any since. Returns how many jobs agree."""
    records = [
        entry.status()
        for shard in await session.shards(retired=True)
        async for entry in history.latest(session.bus.shard(shard))
    ]
    by_id = {job.id: job for job in records}
    expect(len(by_id) == len(records), f"{len(records) - len(by_id)} jobs are in the history twice")
    tenants = {each.plan.tenant for each in received}  # a fault's flood has its own
    counted = sum(job.tenant in tenants for job in records)
    calls = sum(each.calls for each in received)
    expect(counted <= calls, f"{counted} jobs were counted for {calls} calls")

    sums = collections.defaultdict(collections.Counter)
    for job in records:
        counts = {name: getattr(job, name) for name in ("input_tokens", "cached_tokens", "output_tokens")}
        sums[job.tenant].update(counts, requests=1, estimated_requests=job.estimated)
    usage = {row.pop("tenant"): row for row in await reports.usage_report(session, ["tenant"])}
    expect(usage == sums, f"the usage is {usage}, but its jobs add up to {dict(sums)}")

    checked = [each for each in received if each.job and not lost_writes(each.began)]
    for job, plan, done, words, *_ in checked:
        # A submit that met an outage has an id, but Redis may never have seen it.
        expect(job in by_id or not (done or words), f"{job} was not counted")
        if job in by_id:
            _check_job(by_id[job], plan, done, words)
    return len(checked)


def _check_job(record, plan, done, words):
    counted = record.output_tokens
    said = f"{record.id} counts {counted} tokens, and its reader had {words} words. {plan}"
    expect(record.tenant == plan.tenant and (record.input_tokens > 0 or not counted), f"{record}. {plan}")
    expect(counted >= words, said)
    if not plan.subword:
        expect(counted <= plan.words + _EVENTS_AROUND_A_CALL * max(plan.calls, plan.shape == "json"), said)
        expect(counted == words or not done or (record.estimated and plan.shape != "text"), said)
