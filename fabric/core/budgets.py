"""Token budgets. Each shard counts what ended in it, so a check adds up all of them."""

import asyncio
import datetime
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from fabric.bus import Bus, usage
from fabric.bus.batcher import Batcher
from fabric.bus.schema.accounting import SPENDING_SLOT
from fabric.bus.usage import DAY, Spending
from fabric.config import Limits
from fabric.errors import BusUnavailable, QueueFull

_LEFT_OUT_FOR = 30.0


class Allowance(NamedTuple):
    """Where one limit stands."""

    owner: str
    """`key` or `tenant`."""
    period: str
    limit: int
    remaining: int
    reset: float
    """Seconds until more is allowed."""


class TokenLimitReached(QueueFull):
    """A key or a tenant has used its tokens for the minute. More are allowed in `retry_after` seconds."""

    code = "rate_limit_exceeded"

    def __init__(self, message: str, allowance: Allowance) -> None:
        super().__init__(message)
        self.allowance = allowance
        self.retry_after = allowance.reset

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.allowance)


class BudgetSpent(TokenLimitReached):
    """It has used those for the day or the month."""

    code = "insufficient_quota"


class Budgets:
    def __init__(self, bus: Bus, shards: Callable[[], Iterable[int]]) -> None:
        self._bus, self._shards = bus, shards
        self._left_out_until: dict[int, float] = {}
        self._reads = Batcher[str, list[Spending]](self._read)

    async def check(self, *owners: tuple[str, str, Limits]) -> Allowance | None:
        """Each owner is `key` or `tenant`, a name, and its limits.

        Returns the budget that has least left, if there is any. Raises if one is spent.
        """
        owners = tuple(owner for owner in owners if owner[2].has_budget)
        if not owners:
            return None
        spent = await asyncio.gather(*(self._reads.put(f"{kind}:{name}") for kind, name, _ in owners))
        allowances = [
            allowance
            for (kind, _, limits), by_shard in zip(owners, spent, strict=True)
            for allowance in _allowances(kind, limits, by_shard)
        ]
        least = min(allowances, key=lambda allowance: (allowance.remaining, -allowance.reset))
        if least.remaining:
            return least
        used = f"This {least.owner} has used its {least.limit:,} tokens per {least.period}"
        if least.period == "minute":
            raise TokenLimitReached(f"{used} (--tokens-per-minute). Try again shortly.", least)
        raise BudgetSpent(f"{used} (--tokens-per-{least.period}). The next begins at 00:00 UTC.", least)

    def close(self) -> None:
        self._reads.close()

    async def _read(self, spenders: list[str]) -> list[list[Spending]]:
        """A shard that is down is left out for a while, since it must not stop the jobs of the others."""
        distinct, now = list(set(spenders)), time.monotonic()
        shards = [n for n in self._shards() if self._left_out_until.get(n, 0) <= now] or [0]
        replies = await asyncio.gather(
            *(usage.spending(self._bus.shard(n), distinct) for n in shards), return_exceptions=True
        )
        answered = [dict(zip(distinct, reply, strict=True)) for reply in replies if isinstance(reply, list)]
        for number, reply in zip(shards, replies, strict=True):
            if answered and isinstance(reply, BusUnavailable):
                self._left_out_until[number] = time.monotonic() + _LEFT_OUT_FOR
            elif isinstance(reply, BaseException):
                raise reply
        return [[shard[spender] for shard in answered] for spender in spenders]


def _allowances(owner: str, limits: Limits, by_shard: Sequence[Spending]) -> Iterator[Allowance]:
    now = by_shard[0].now
    if limit := limits.tokens_per_minute:
        slots = [sum(slot) for slot in itertools.zip_longest(*(s.minute for s in by_shard), fillvalue=0)]
        # Slots leave the minute from the oldest on. It has room again once all that stay are below the limit.
        totals = list(itertools.accumulate(slots))
        staying = sum(total < min(limit, sum(slots)) for total in totals)
        reset = (len(slots) - staying) * SPENDING_SLOT - now % SPENDING_SLOT if any(slots) else 0
        yield Allowance(owner, "minute", limit, max(0, limit - sum(slots)), reset)
    if limit := limits.tokens_per_day:
        yield Allowance(owner, "day", limit, max(0, limit - sum(s.day for s in by_shard)), DAY - now % DAY)
    if limit := limits.tokens_per_month:
        in_next_month = usage.date_of(int(now // DAY)).replace(day=1) + datetime.timedelta(31)
        reset = usage.day_of(in_next_month.replace(day=1)) * DAY - now
        yield Allowance(owner, "month", limit, max(0, limit - sum(s.month for s in by_shard)), reset)
