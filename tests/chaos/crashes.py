"""Faults that stop a member outright: kills, freezes, restarts and lost connections."""

import asyncio
import functools
import os
import random
import signal
import time

from fabric.core.session import Session
from tests.chaos.callers import persist
from tests.chaos.faults import Harm
from tests.chaos.fleet import HEARTBEAT_TTL
from tests.faults import redis_faults
from tests.support import until


def kinds(fleet):
    sites, gateways, redis = fleet.sites, fleet.gateways, [fleet.redis]
    away = Harm.OUTAGE | Harm.ATTEMPTS  # a worker that is late in coming back loses its jobs
    everywhere = [
        ("worker killed", Harm.ATTEMPTS, sites, kill),
        ("worker frozen", Harm.ATTEMPTS, sites, freeze),
        ("worker restarted", Harm.NONE, sites, restart),
        ("worker drained", Harm.NONE, sites, functools.partial(drain, fleet.rig.url)),
        ("engine killed", Harm.ATTEMPTS, sites, kill_engine),
        ("engine frozen", Harm.ATTEMPTS, sites, freeze_engine),
        ("engine erring", Harm.ATTEMPTS, sites, spoil_replies),
        ("gateway killed", Harm.CONNECTIONS, gateways, kill),
        ("gateway frozen", Harm.OUTAGE | Harm.CONNECTIONS, gateways, freeze),
        ("Redis connections dropped", away, redis, drop_connections),
    ]
    failovers = [
        ("primary killed", away | Harm.WRITES, redis, kill_primary),
        ("primary frozen", away | Harm.WRITES, redis, freeze_primary),
    ]
    if fleet.topology == "endpoint":
        return everywhere
    if fleet.topology == "sentinel":
        return [*everywhere, *failovers]
    if fleet.topology == "cluster":
        return [*everywhere, *failovers, ("slot moved", away, redis, move_slot)]
    return [
        *everywhere,
        ("Redis killed", away, redis, kill),
        ("Redis frozen", away, redis, freeze),
        ("worker cut off", Harm.ATTEMPTS, [site for site in sites if site.proxy], cut_off),
        ("worker's packets held", Harm.ATTEMPTS, [site for site in sites if site.proxy], hold_packets),
        ("gateway's packets held", Harm.OUTAGE, [each for each in gateways if each.proxy], hold_packets),
    ]


def kill(member, seconds):
    member.process.kill()
    time.sleep(seconds / 3)
    member.revive()


def freeze(member, seconds):
    member.process.freeze()
    time.sleep(seconds)
    member.process.thaw()


def cut_off(member, seconds):
    member.proxy.cut(refuse=True)
    time.sleep(seconds)
    member.proxy.mend()


def hold_packets(member, seconds):
    """Calls that were given up for lost arrive after all, behind their repeats."""
    member.proxy.blackhole()
    time.sleep(seconds)
    member.proxy.mend()


def restart(site, _seconds):
    site.process.terminate()
    assert (status := site.process.wait()) == 0, f"worker {site.name} exited with {status} on SIGTERM"
    site.revive()


def drain(url, site, seconds):
    async def drain_and_undo():
        async with Session(url) as caller:
            await persist(lambda: caller.drain(site.name))
            await asyncio.sleep(seconds / 2)
            await persist(lambda: caller.drain(site.name, undo=True))

    asyncio.run(drain_and_undo())


def kill_engine(site, seconds):
    site.collect()
    site.engine.kill()
    time.sleep(seconds / 3)
    site.engine.start()
    site.peak_unreliable = False


def freeze_engine(site, seconds):
    site.note_peak()
    site.peak_unreliable = True
    os.kill(site.engine.pid, signal.SIGSTOP)
    time.sleep(seconds)
    os.kill(site.engine.pid, signal.SIGCONT)


def spoil_replies(site, seconds):
    """Breaks answers in their reasoning, their text and their tool calls."""
    dice = random.Random(seconds)
    tokens = 100 if site.engine.settings.tokenizer == "subword" else 14
    for kind in ("status", "error", "cut", "end") * 6:
        site.engine.inject(kind, after=dice.randint(1, tokens), status=503)
    time.sleep(max(seconds, 1))
    site.engine.clear()


def drop_connections(redis, _seconds):
    redis_faults.drop_connections(redis.process)


def kill_primary(redis, seconds):
    with redis_faults.doomed_writes(redis.process) as heir:
        time.sleep(seconds / 10)
    until(lambda: redis_faults.primary_of(redis.process) is heir)
    redis.process.mend()
    redis.process.settle()


def freeze_primary(redis, seconds):
    """It may wake to find itself replaced, and take writes until it is told."""
    primary = redis_faults.primary_of(redis.process)
    primary.freeze()
    time.sleep(seconds)
    primary.thaw()
    time.sleep(HEARTBEAT_TTL)  # for a failover that has only just been agreed on
    redis.process.settle()


def move_slot(redis, _seconds):
    redis.process.move_slot(batch=100)
