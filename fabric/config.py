"""What an operator sets for the whole fleet: model names, tenants' limits and prices."""

import graphlib
import hashlib
import math
import random
from collections.abc import Container, Iterator, Mapping
from typing import Annotated, ClassVar, TypeVar

import msgspec
from msgspec import Meta, Struct

from fabric.errors import InvalidRequest, validation_message
from fabric.fleet import find_model
from fabric.jobs import JobOptions, Name, Seconds

S = TypeVar("S", bound=Struct)

MAX_BEHIND = 32
"""The names and models that one model name may lead to."""
MAX_ENTRIES = 10_000

Count = Annotated[int, Meta(ge=1, le=10**9)]
Tokens = Annotated[int, Meta(ge=1, le=10**15)]
Amount = Annotated[float, Meta(ge=0, le=10**9)]


class Limits(Struct, frozen=True, kw_only=True):
    """What a key may do, or all of a tenant's keys together. An empty or absent limit is no limit."""

    kind: ClassVar[str]

    models: tuple[Name, ...] = ()
    max_priority: Annotated[int, Meta(ge=-(2**53), le=2**53)] | None = None
    requests_per_minute: Count | None = None
    tokens_per_minute: Tokens | None = None
    tokens_per_day: Tokens | None = None
    tokens_per_month: Tokens | None = None
    max_jobs: Count | None = None
    max_bytes: Annotated[int, Meta(ge=1, le=10**13)] | None = None
    max_timeout: Seconds | None = None
    max_keep: Seconds | None = None

    @property
    def has_budget(self) -> bool:
        return bool(self.tokens_per_minute or self.tokens_per_day or self.tokens_per_month)

    def excess(self, options: JobOptions, names: Container[str]) -> str | None:
        """What to say if one of the named options is above its limit."""
        highest = {"priority": self.max_priority, "timeout": self.max_timeout, "keep": self.max_keep}
        for name, most in highest.items():
            if most is not None and name in names and (getattr(options, name) or 0) > most:
                return f"This {self.kind}'s highest {name} is {most}"
        return None


class Tenant(Limits, frozen=True, kw_only=True, omit_defaults=True):
    kind: ClassVar[str] = "tenant"

    weight: Annotated[int, Meta(ge=1, le=1000)] = 1
    """Its share of busy workers' slots, relative to other tenants'."""


class ModelName(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A name that callers use as a model. A target is a served model, or another such name.

    Among its own targets, the name itself means the served model of that name.
    """

    to: dict[Name, Amount]
    """The weight of each target."""
    fallback: tuple[Name, ...] = ()
    overflow_after: Seconds | None = None

    def targets(self, with_idle: bool = True) -> tuple[str, ...]:
        return (*(target for target, weight in self.to.items() if weight or with_idle), *self.fallback)

    def pick(self, session: str | None) -> str:
        """One of `to`. A session is placed by rendezvous hashing, so new weights move as few as they can."""
        if session is None:
            return random.choices(list(self.to), list(self.to.values()))[0]

        def score(target: str) -> float:
            digest = hashlib.blake2b(f"{target} {session}".encode(errors="replace"), digest_size=6).digest()
            return self.to[target] / -math.log((int.from_bytes(digest) + 0.5) / 2**48)

        return max(self.to, key=score)


class Price(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """For a million tokens, in any one currency."""

    input: Amount = 0
    output: Amount = 0
    cached: Amount | None = None
    """For input tokens that came from the prefix cache. By default, that of the others."""

    def cost(self, input_tokens: int, cached_tokens: int, output_tokens: int) -> float:
        cached = self.input if self.cached is None else self.cached
        fresh_tokens = input_tokens - cached_tokens
        return (fresh_tokens * self.input + cached_tokens * cached + output_tokens * self.output) / 1e6


SECTIONS: dict[str, type[Struct]] = {"models": ModelName, "tenants": Tenant, "prices": Price}
"""The fields of `FleetConfig`, and the type of their entries."""


class FleetConfig(Struct, kw_only=True, omit_defaults=True):
    models: dict[str, ModelName] = {}
    tenants: dict[str, Tenant] = {}
    prices: dict[str, Price] = {}

    def price_of(self, model: str) -> Price | None:
        return self.prices.get(model) or self.prices.get(model.removesuffix(":latest"))

    def behind(self, name: str, *, with_idle: bool = False) -> list[str]:
        """The served models that a name leads to. `with_idle` includes those that have a weight of 0."""
        return [
            each
            for each in self._reachable(name, with_idle)
            if each not in self.models or each in self.models[each].targets(with_idle)
        ]

    def choose(self, name: str, session: str | None) -> tuple[list[str], float | None]:
        """The served models for one job, in the order to try them, and after how long it overflows."""
        seen, waits = {name}, list[float]()

        def walk(name: str) -> Iterator[str]:
            entry = self.models[name]
            waits.extend(filter(None, [entry.overflow_after]))
            for target in (entry.pick(session), *entry.fallback):
                if target == name or target not in self.models:
                    yield target
                elif target not in seen:
                    seen.add(target)
                    yield from walk(target)

        return list(dict.fromkeys(walk(name))), next(iter(waits), None)

    def check(self, before: "FleetConfig", served: Container[str]) -> None:
        """Raises InvalidRequest unless this may replace `before`.

        A target must be known when it is added. Later its workers may be away for any time.
        """
        if max(len(self.models), len(self.tenants), len(self.prices)) > MAX_ENTRIES:
            raise InvalidRequest(f"There can be at most {MAX_ENTRIES:,} model names, tenants or prices.")
        for name, entry in self.models.items():
            if not any(entry.to.values()):
                raise InvalidRequest(f"The model name {name!r} needs a target with a weight above 0.")
            if entry.overflow_after and not entry.fallback:
                raise InvalidRequest(f"The model name {name!r} has no fallback to overflow to.")
            old = before.models[name].targets() if name in before.models else ()
            for target in entry.targets():
                if (target in self.models and target != name) or find_model(target, served):
                    continue
                if target != name and target in before.models:
                    raise InvalidRequest(f"The model name {name!r} points at {target!r}. Change it first.")
                if target not in old:
                    raise InvalidRequest(
                        f"The model name {name!r} cannot point at {target!r}, which no worker has served."
                    )
        try:
            graph = {name: set(entry.targets()) - {name} for name, entry in self.models.items()}
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            circle = " -> ".join(reversed(error.args[1]))
            raise InvalidRequest(f"Model names cannot form a circle: {circle}.") from None
        for name in self.models:
            if len(self._reachable(name)) > MAX_BEHIND + 1:
                raise InvalidRequest(f"The model name {name!r} leads to over {MAX_BEHIND} names and models.")

    def _reachable(self, name: str, with_idle: bool = True) -> list[str]:
        """The name and all that it leads to. It stops once that is over the limit."""
        found = [name]
        for each in found:
            if each in self.models and len(found) <= MAX_BEHIND + 1:
                seen = set(found)
                found.extend(t for t in dict.fromkeys(self.models[each].targets(with_idle)) if t not in seen)
        return found


def parse(kind: type[S], values: Mapping[str, object], what: str) -> S:
    """Checks settings that a user gave. `what` names their owner in the error."""
    if unknown := sorted(values.keys() - set(kind.__struct_fields__)):
        known = ", ".join(kind.__struct_fields__)
        raise InvalidRequest(f"Unknown setting {unknown[0]!r:.80} for {what}. There are: {known}.")
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"Bad setting for {what}: {validation_message(error)}.") from None


def check_name(name: str) -> str:
    if not (0 < len(name) <= 256 and name.isprintable()):
        raise InvalidRequest(f"A name must be 1 to 256 printable characters, not {name!r:.80}.")
    return name
