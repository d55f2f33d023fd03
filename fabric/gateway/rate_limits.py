"""The limits on a caller's requests and tokens that hold across gateways, and the headers that show them."""

import math

from aiohttp import web

from fabric.bus.api_keys import ApiKeys
from fabric.config import Limits
from fabric.core.budgets import TokenLimitReached
from fabric.core.session import Session
from fabric.gateway.auth import Grant
from fabric.gateway.errors import RateLimited
from fabric.gateway.responses import RATE_LIMIT_HEADERS
from fabric.jobs import JobOptions


class RateLimits:
    def __init__(self, session: Session) -> None:
        self._session, self._keys = session, ApiKeys(session.bus)

    async def check(self, request: web.Request, grant: Grant, options: JobOptions) -> None:
        """As `count`, for an HTTP request. It leaves `RATE_LIMIT_HEADERS`."""
        headers = request[RATE_LIMIT_HEADERS] = {}
        await self.count(grant, options, headers)

    async def count(self, grant: Grant, options: JobOptions, headers: dict[str, str]) -> None:
        """Raises if a limit is reached, and else counts a request. Either way it adds to `headers`."""
        owners: list[tuple[str, str, Limits]] = [("key", grant.key.name, grant.key)] if grant.key else []
        if limits := (await self._session.config()).tenants.get(options.tenant):
            owners.append(("tenant", options.tenant, limits))
        if not owners:
            return
        try:
            if tokens := await self._session.check_budgets(options, *owners):
                headers |= _headers("tokens", tokens.limit, tokens.remaining, tokens.reset)
        except TokenLimitReached as error:
            headers |= _headers("tokens", error.allowance.limit, 0, error.allowance.reset)
            raise

        rates = [(kind, name, limit) for kind, name, each in owners if (limit := each.requests_per_minute)]
        if rates:
            counted, left = await self._keys.spend(rates)
            (kind, _, limit), (remaining, reset) = min(
                zip(rates, left, strict=True), key=lambda pair: (pair[1][0], -pair[1][1])
            )
            headers |= _headers("requests", limit, remaining, reset)
            if not counted:
                raise RateLimited(f"This {kind}'s limit is {limit} requests per minute", reset)


def _headers(unit: str, limit: int, remaining: int, reset: float) -> dict[str, str]:
    """As OpenAI sends them, with a time such as `1h2m3s`."""
    minutes, seconds = divmod(math.ceil(reset), 60)
    hours, minutes = divmod(minutes, 60)
    time = f"{hours}h{minutes}m{seconds}s" if hours else f"{minutes}m{seconds}s" if minutes else f"{seconds}s"
    return {
        f"x-ratelimit-limit-{unit}": str(limit),
        f"x-ratelimit-remaining-{unit}": str(remaining),
        f"x-ratelimit-reset-{unit}": time,
    }
