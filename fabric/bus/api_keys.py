"""The gateway's API keys. Redis holds only their digests, under a hash tag that an ACL can fence off.

`GATEWAY_KEYS` in schema/layout.py says what is stored.
"""

import hashlib
import secrets
import time
from collections.abc import Container, Mapping
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from fabric.bus import Bus
from fabric.bus.schema.layout import GATEWAY_KEYS
from fabric.bus.scripts import Script
from fabric.errors import InvalidRequest
from fabric.jobs import JobOptions, Name, Quota, Seconds

_TAG = "{keys}"
_REVOKE_RECEIPT_MS = 600_000  # far longer than a call is retried for
_CREATE, _REVOKE, _SPEND = Script("create_key"), Script("revoke_key"), Script("spend_request")

Limit = Annotated[int, Meta(ge=1, le=10**9)]


class ApiKey(Struct, frozen=True, kw_only=True):
    """What a key's holder is and may do. An empty or absent limit is no limit."""

    name: Name
    tenant: Name
    defaults: dict[str, str] = {}
    """Job options, as text, for requests that have no header for them."""
    models: tuple[Name, ...] = ()
    max_priority: Annotated[int, Meta(ge=-(2**53), le=2**53)] | None = None
    requests_per_minute: Limit | None = None
    max_jobs: Limit | None = None
    max_bytes: Annotated[int, Meta(ge=1, le=10**13)] | None = None
    max_timeout: Seconds | None = None
    max_keep: Seconds | None = None
    created: float = msgspec.field(default_factory=time.time)

    @property
    def quota(self) -> Quota | None:
        return Quota(self.name, self.max_jobs, self.max_bytes) if self.max_jobs or self.max_bytes else None

    def check(self) -> None:
        """Raises InvalidRequest if no request could work with these settings."""
        texts = (self.name, self.tenant, *self.models, *self.defaults, *self.defaults.values())
        if not all(text.isprintable() for text in texts):
            raise InvalidRequest("A key's name and settings must be printable text")
        try:
            msgspec.convert(msgspec.to_builtins(self), ApiKey)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"Bad key setting: {str(error).replace('`$.', '`')}") from None
        if self.defaults.keys() & {"tenant", "idempotency_key"}:
            raise InvalidRequest("A key can have no default for tenant or idempotency_key")
        if excess := self.excess(options_from_text(self.defaults), self.defaults):
            raise InvalidRequest(f"A default is too high. {excess}")

    def excess(self, options: JobOptions, names: Container[str]) -> str | None:
        """What to say if one of the named options is above this key's limit for it."""
        for name, most in (
            ("priority", self.max_priority),
            ("timeout", self.max_timeout),
            ("keep", self.max_keep),
        ):
            if most is not None and name in names and (getattr(options, name) or 0) > most:
                return f"This key's highest {name} is {most}"
        return None


class Lookup(NamedTuple):
    salt: bytes | None
    """None if no key was ever created."""
    key: ApiKey | None


class ApiKeys:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._table = self._key("table")

    async def create(self, key: ApiKey) -> str:
        """Stores the key and returns its secret, which cannot be had again."""
        key.check()
        secret = f"fk-{secrets.token_urlsafe(32)}"
        args = (key.name, digest(secret), msgspec.json.encode(key), secrets.token_hex(32))
        if await self._bus.pool(_TAG).run(_CREATE, [self._table], args) == b"name_taken":
            raise InvalidRequest(f"There is a key named {key.name!r}. Revoke it, or choose another name")
        return secret

    async def revoke(self, name: str) -> None:
        keys, args = [self._table, self._receipt()], (name, _REVOKE_RECEIPT_MS)
        if not name.isprintable() or await self._bus.pool(_TAG).run(_REVOKE, keys, args) == b"unknown":
            raise InvalidRequest(f"There is no key named {name!r}. `fabric keys list` shows them")

    async def all(self) -> list[ApiKey]:
        table = await self._bus.pool(_TAG).call("HGETALL", self._table)
        rows = zip(table[::2], table[1::2], strict=True)
        keys = (msgspec.json.decode(row, type=ApiKey) for field, row in rows if field.startswith(b"key:"))
        return sorted(keys, key=lambda key: key.name)

    async def find(self, secret: str) -> Lookup:
        salt, row = await self._bus.pool(_TAG).call("HMGET", self._table, "salt", f"key:{digest(secret)}")
        return Lookup(salt, msgspec.json.decode(row, type=ApiKey) if row else None)

    async def spend(self, name: str, limit: int, window: float = 60) -> float:
        """Counts one request and returns 0, or else the seconds until the key may make another."""
        keys = [self._key("recent", name), self._receipt()]
        wait: int = await self._bus.pool(_TAG).run(_SPEND, keys, [limit, round(window * 1000)])
        return wait / 1000

    def _receipt(self) -> str:
        """A key for one call to leave behind, so that it counts once if it is sent again."""
        return self._key("receipt", secrets.token_hex(8))

    def _key(self, name: str, suffix: str = "") -> str:
        return f"{self._bus.prefix}{_TAG}:{GATEWAY_KEYS[name].stem}{suffix}"


def options_from_text(texts: Mapping[str, str]) -> JobOptions:
    """Job options as headers and a key's defaults spell them, with commas between capabilities."""
    requires = [name.strip() for name in texts.get("requires", "").split(",") if name.strip()]
    return JobOptions.parse({**texts, "requires": requires}, strict=False)


def digest(secret: str) -> str:
    """Secrets here are 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="surrogateescape")).hexdigest()
