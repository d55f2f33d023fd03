"""API keys: who is calling, and what their key lets them do."""

import asyncio
import base64
import contextlib
import hmac
import secrets
import time
from collections.abc import Mapping

import msgspec
from aiohttp import web

from fabric.bus.api_keys import ApiKey, ApiKeys, digest, options_from_text
from fabric.core.spec import lifetimes
from fabric.errors import FabricError
from fabric.gateway.errors import Forbidden, RateLimited, Unauthorized
from fabric.jobs import JobOptions

_CACHE_TTL = 2.0  # seconds for which a key is not looked up in Redis again


class Grant:
    """What one key allows. With no key, on a fabric that has none, it allows everything."""

    def __init__(self, key: ApiKey | None = None) -> None:
        self.key = key
        self.tenant = key.tenant if key else None
        self.expires = time.monotonic() + _CACHE_TTL
        self.quota = key.quota if key else None
        self.models = frozenset(map(_untagged, key.models)) if key else frozenset()
        """The only models allowed, if there are any."""
        self._defaults = [self._options({}, detached) for detached in (False, True)]

    def allows(self, model: str) -> bool:
        return not self.models or _untagged(model) in self.models

    def options(self, asked: Mapping[str, str], detached: bool) -> JobOptions:
        """The options of a job whose headers asked for these."""
        return self._options(asked, detached) if asked else self._defaults[detached]

    def _options(self, asked: Mapping[str, str], detached: bool) -> JobOptions:
        if (key := self.key) is None:
            return options_from_text(asked)
        defaults = {"priority": str(min(0, key.max_priority or 0)), **key.defaults}
        options = options_from_text({**defaults, **asked, "tenant": key.tenant})
        if excess := key.excess(options, asked):
            raise Forbidden(excess)
        # Waiting for replicas that are not there holds a Redis connection that every tenant needs.
        if "replicas" in asked and options.replicas > (most := self._defaults[detached].replicas):
            raise Forbidden(f"This key may wait for at most {most} replicas")
        if key.max_timeout or key.max_keep:  # the fabric's own defaults may be above them
            timeout, keep = lifetimes(options, detached)
            timeout, keep = min(timeout, key.max_timeout or timeout), min(keep, key.max_keep or keep)
            return msgspec.structs.replace(options, timeout=timeout, keep=keep)
        return options


GRANT = web.RequestKey("grant", Grant)


class Authenticator:
    """Checks keys against Redis, and caches them for a moment.

    Once keys are required they stay required, so a Redis that lost its data does not open the gateway.
    """

    def __init__(self, keys: ApiKeys, *, required: bool) -> None:
        self._keys = keys
        self.required = required
        self._salt = b""
        self._anonymous = Grant()
        self._anonymous.expires = 0
        self._grants: dict[str, Grant] = {}  # only of real keys, so callers cannot grow it

    async def authenticate(self, headers: Mapping[str, str]) -> Grant:
        if not self.required and self._anonymous.expires <= time.monotonic():
            await self._check_for_keys()
        if not self.required:
            return self._anonymous
        scheme, _, bearer = headers.get("Authorization", "").partition(" ")
        offered = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("X-Api-Key", ""))
        for secret in filter(None, offered):
            if grant := await self._grant(secret):
                return grant
        if any(offered):
            raise Unauthorized("This key is unknown or has been revoked")
        raise Unauthorized("Send a key as `Authorization: Bearer KEY` or `X-Api-Key: KEY`")

    async def watch_for_keys(self) -> None:
        """Makes even an idle gateway notice the first key, so that it stays closed if Redis is wiped."""
        while not self.required:
            with contextlib.suppress(FabricError):
                await self._check_for_keys()
            await asyncio.sleep(1)

    async def check_rate(self, grant: Grant) -> None:
        """Counts a request against the key's rate limit."""
        key = grant.key
        if key and (limit := key.requests_per_minute) and (wait := await self._keys.spend(key.name, limit)):
            raise RateLimited(f"This key's limit is {limit} requests per minute", wait)

    def ticket(self, options: JobOptions) -> str:
        """The secret in a job's `stream_url`. The job keeps only its digest.

        A repeated request finds the first one's job, so it must arrive at the same secret.
        """
        if options.idempotency_key is None:
            return secrets.token_urlsafe(32)
        secret = hmac.digest(self._salt, repr((options.tenant, options.idempotency_key)).encode(), "sha256")
        return base64.urlsafe_b64encode(secret).decode().rstrip("=")

    async def _check_for_keys(self) -> None:
        await self._find("")
        self._anonymous.expires = time.monotonic() + _CACHE_TTL

    async def _grant(self, secret: str) -> Grant | None:
        grant = self._grants.get(secret)
        if grant and grant.expires > time.monotonic():
            return grant
        if key := await self._find(secret):
            grant = self._grants[secret] = Grant(key)
            return grant
        self._grants.pop(secret, None)
        return None

    async def _find(self, secret: str) -> ApiKey | None:
        salt, key = await self._keys.find(secret)
        if salt:
            self._salt, self.required = salt, True
        return key


def ticket_matches(ticket: str, label: str) -> bool:
    """Whether this is the ticket of the job with this label."""
    return hmac.compare_digest(digest(ticket).encode(), label.encode())


def _untagged(model: str) -> str:
    return model.removesuffix(":latest")
