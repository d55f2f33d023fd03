"""A fault breaks one member of the fleet, leaves it so for some seconds, and mends it."""

import enum
import itertools
import random
import time
from collections.abc import Callable
from dataclasses import dataclass

from tests.chaos.fleet import HEARTBEAT_TTL, Member

AFTERMATH = 2 * HEARTBEAT_TTL
"""Seconds after its mending for which a fault may still be felt."""


class Harm(enum.Flag):
    """What a fault may cost, and so which errors it excuses."""

    NONE = 0
    ATTEMPTS = enum.auto()
    SICK_ENGINE = enum.auto()
    """One engine misbehaves while the others are well. That must not use up a job's attempts."""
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


def draw(kinds, seed, count, only=""):
    """Dealt from shuffled decks of every kind, so that none is left out of a run that has room for all.

    A kind is a name, its harm, the members that it can strike, and the function that does it.
    """
    dice = random.Random(f"{seed} faults")
    if not (deck := [kind for kind in kinds if only.lower() in kind[0].lower()]):
        raise SystemExit(f"No fault's name has {only!r}. They are: {', '.join(kind[0] for kind in kinds)}.")
    decks = itertools.chain.from_iterable(dice.sample(deck, len(deck)) for _ in itertools.count())
    return [
        Fault(name, harm, dice.choice(members), act, dice.uniform(0.1, 1.5 * HEARTBEAT_TTL))
        for name, harm, members, act in itertools.islice(decks, count)
    ]
