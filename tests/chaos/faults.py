"""The faults. Each breaks one member of the fleet, leaves it so for some seconds, and mends it."""

import asyncio
import enum
import functools
import itertools
import os
import random
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

from fabric.core.session import Session
from tests.chaos.callers import persist
from tests.chaos.fleet import HEARTBEAT_TTL, Member
from tests.faults import redis_faults
from tests.support import until

AFTERMATH = 2 * HEARTBEAT_TTL
"""Seconds after its mending for which a fault may still be felt."""


class Harm(enum.Flag):
    """What a fault may cost, and so which errors it excuses."""

    NONE = 0
    ATTEMPTS = enum.auto()
    CONNECTIONS = enum.auto()
    """Those of a gateway's clients."""
    OUTAGE = enum.auto()
    WRITES = enum.auto()


@dataclass
class Fault:
    name: str
    harm: Harm
    member: Member
    act: Callable[[Member, float], None]
    seconds: float
    began: float = float("inf")
    ended: float = float("inf")

    def strike(self):
        with self.member.busy:
            self.began = time.monotonic()
            self.act(self.member, self.seconds)
            self.ended = time.monotonic()

    def met(self, began, ended):
        return self.began <= ended and began <= self.ended + AFTERMATH


def draw(fleet, seed, count, only=""):
    """Dealt from shuffled decks of every kind, so that none is left out of a run that has room for all."""
    dice, kinds = random.Random(f"{seed} faults"), _kinds(fleet)
    if not (deck := [kind for kind in kinds if only.lower() in kind[0].lower()]):
        raise SystemExit(f"No fault's name has {only!r}. They are: {', '.join(kind[0] for kind in kinds)}.")
    decks = itertools.chain.from_iterable(dice.sample(deck, len(deck)) for _ in itertools.count())
    return [
        Fault(name, harm, dice.choice(members), act, dice.uniform(0.1, 1.5 * HEARTBEAT_TTL))
        for name, harm, members, act in itertools.islice(decks, count)
    ]


def _kinds(fleet):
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
    site.muddled = False


def freeze_engine(site, seconds):
    site.note_peak()
    site.muddled = True
    os.kill(site.engine.pid, signal.SIGSTOP)
    time.sleep(seconds)
    os.kill(site.engine.pid, signal.SIGCONT)


def spoil_replies(site, _seconds):
    for kind in ("status", "error", "cut", "end"):
        site.engine.inject(kind, after=4, status=503, times=2)
    time.sleep(1)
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
