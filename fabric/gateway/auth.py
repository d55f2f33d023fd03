"""API keys: who is calling, and what their key lets them do."""

import asyncio
import base64
import contextlib
import hmac
import math
import secrets
import time
from collections.abc import Mapping

from aiohttp import web
from msgspec.structs import replace

from fabric.bus.api_keys import ApiKey, ApiKeys, digest
from fabric.config import Limits, Tenant
from fabric.core.session import Session
from fabric.core.spec import lifetimes
from fabric.errors import FabricError
from fabric.gateway.errors import Forbidden, Unauthorized
from fabric.jobs import JobOptions

_CACHE_TTL = 2.0  # seconds for which a key is not looked up in Redis again
_NOTE_USE_EVERY = 60.0


class Grant:
    """What one key and its tenant allow. With no key, on a fabric that has none, it allows everything."""

    def __init__(self, key: ApiKey | None = None, tenant_limits: Tenant | None = None) -> None:
        self.key, self.tenant_limits = key, tenant_limits
        self.tenant = key.tenant if key else None
        self.quota = key.quota if key else None
        self._limits: list[Limits] = [limits for limits in (key, tenant_limits) if limits]
        self._models = [frozenset(map(_untagged, limits.models)) for limits in self._limits if limits.models]
        self.limits_models = bool(self._models)
        self._defaults = [self._options({}, detached) for detached in (False, True)]

    def allows(self, model: str) -> bool:
        return all(_untagged(model) in allowed for allowed in self._models)

    def options(self, asked: Mapping[str, str], detached: bool) -> JobOptions:
        """The options of a job whose headers asked for these."""
        return self._options(asked, detached) if asked else self._defaults[detached]

    def _options(self, asked: Mapping[str, str], detached: bool) -> JobOptions:
        if (key := self.key) is None:
            return JobOptions.from_text(asked)
        options = JobOptions.from_text({**key.defaults, **asked, "tenant": key.tenant})
        # Waiting for replicas that are not there holds a Redis connection that every tenant needs.
        if "replicas" in asked and options.replicas > (most := self._defaults[detached].replicas):
            raise Forbidden(f"This key may wait for at most {most} replicas")
        for limits in self._limits:
            if too_high := limits.excess(options, asked):
                raise Forbidden(too_high)
            # A default, the key's or the fabric's, is cut to the limit.
            if limits.max_priority is not None:
                options = replace(options, priority=min(options.priority, limits.max_priority))
            if limits.max_timeout or limits.max_keep:
                timeout, keep = lifetimes(options, detached)
                timeout, keep = (
                    min(timeout, limits.max_timeout or timeout),
                    min(keep, limits.max_keep or keep),
                )
                options = replace(options, timeout=timeout, keep=keep)
        return options


GRANT = web.RequestKey("grant", Grant)


class Authenticator:
    """Checks keys against Redis, and caches them for a moment.

    Once keys are required they stay required, so a Redis that lost its data does not open the gateway.
    """

    def __init__(self, session: Session, *, required: bool) -> None:
        self._session, self._keys = session, ApiKeys(session.bus)
        self.required = required
        self._salt = b""
        self._anonymous, self._anonymous_until = Grant(), 0.0
        # These hold only real keys, so callers cannot grow them.
        self._grants: dict[str, tuple[Grant, float]] = {}  # by secret, each with the end of its caching
        self._use_noted: dict[str, float] = {}  # by name

    async def authenticate(self, headers: Mapping[str, str]) -> Grant:
        if not self.required and self._anonymous_until <= time.monotonic():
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

    def expire_cache(self) -> None:
        self._anonymous_until = 0
        self._grants.clear()

    def ticket(self, options: JobOptions, caller: str | None = None) -> str:
        """The secret in a job's `stream_url`. The job keeps only its digest.

        A request that is repeated, with an idempotency key or a caller's token, finds the first one's job.
        So it must arrive at the same secret.
        """
        if (name := options.idempotency_key or caller) is None:
            return secrets.token_urlsafe(32)
        secret = hmac.digest(self._salt, repr((options.tenant, name)).encode(), "sha256")
        return base64.urlsafe_b64encode(secret).decode().rstrip("=")

    async def _check_for_keys(self) -> None:
        await self._find("")
        self._anonymous_until = time.monotonic() + _CACHE_TTL

    async def _grant(self, secret: str) -> Grant | None:
        grant, cached_until = self._grants.get(secret) or (self._anonymous, 0)
        if cached_until <= time.monotonic():
            grant, cached_until = Grant(await self._find(secret)), time.monotonic() + _CACHE_TTL
        if not (key := grant.key):
            self._grants.pop(secret, None)
            return None
        if (tenant := (await self._session.config()).tenants.get(key.tenant)) is not grant.tenant_limits:
            grant = Grant(key, tenant)
        self._grants[secret] = grant, cached_until
        if key.expires and key.expires <= time.time():
            raise Unauthorized("This key has expired")
        if time.monotonic() >= self._use_noted.get(key.name, -math.inf) + _NOTE_USE_EVERY:
            self._use_noted[key.name] = time.monotonic()
            with contextlib.suppress(FabricError):  # the request need not fail for it
                await self._keys.note_use(key.name)
        return grant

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
