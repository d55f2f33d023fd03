"""The gateway's API keys. Redis holds only their digests, under a hash tag that an ACL can fence off.

`GATEWAY_KEYS` in schema/layout.py says what is stored.
"""

import hashlib
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, ClassVar, NamedTuple

import msgspec
from msgspec import Meta

from fabric.bus import Bus, hashes
from fabric.bus.schema.layout import GATEWAY_KEYS
from fabric.bus.schema.records import PreviousSecret
from fabric.bus.scripts import Script
from fabric.bus.shard import encode
from fabric.config import Limits, parse
from fabric.errors import InvalidRequest
from fabric.jobs import JobOptions, Name, Quota

_YEAR_9999 = 253_402_300_800
_TAG = "{keys}"
_SPEND = Script("spend_request")
_RECENT = {"key": "recent", "tenant": "tenant_recent"}


class ApiKey(Limits, frozen=True, kw_only=True):
    """What a key's holder is and may do."""

    kind: ClassVar[str] = "key"

    name: Name
    tenant: Name
    defaults: dict[str, str] = msgspec.field(default_factory=dict)
    """Job options, as text, for requests that have no header for them."""
    requires: Annotated[tuple[Name, ...], Meta(max_length=32)] = ()
    """Capabilities that every job of it requires."""
    admin: bool = False
    expires: Annotated[float, Meta(ge=0, le=_YEAR_9999)] | None = None
    created: float = msgspec.field(default_factory=time.time)

    @property
    def quota(self) -> Quota:
        return Quota(self.name, self.max_jobs, self.max_bytes, self.requires)

    def check(self) -> None:
        """Raises InvalidRequest if no request could work with these settings."""
        texts = (
            self.name,
            self.tenant,
            *self.models,
            *self.requires,
            *self.defaults,
            *self.defaults.values(),
        )
        if not all(text.isprintable() for text in texts):
            raise InvalidRequest("A key's name and settings must be printable text")
        parse(ApiKey, msgspec.to_builtins(self), f"the key {self.name!r:.80}")
        if self.defaults.keys() & {"tenant", "idempotency_key"}:
            raise InvalidRequest("A key can have no default for tenant or idempotency_key")
        if too_high := self.excess(JobOptions.from_text(self.defaults), self.defaults):
            raise InvalidRequest(f"A default is too high. {too_high}")


class Lookup(NamedTuple):
    salt: bytes | None
    """None if no key was ever created."""
    key: ApiKey | None
    """For a secret that a rotation replaced, its `expires` is no later than the overlap's end."""


class KeyTable(NamedTuple):
    salt: str | None
    keys: dict[str, ApiKey]
    """By digest."""
    last_used: dict[str, float]
    """By name."""


class ApiKeys:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._table = self._key("table")

    async def create(self, key: ApiKey) -> str:
        """Stores the key and returns its secret, which cannot be had again."""
        key.check()
        if not await self.add(key, digest(secret := _new_secret())):
            raise InvalidRequest(f"There is a key named {key.name!r}. Revoke it, or choose another name")
        return secret

    async def add(self, key: ApiKey, its_digest: str, salt: str | None = None) -> bool:
        """Stores a key unless its name or digest is taken. `salt` is used if there has never been a key."""
        name, record = f"name:{key.name}", f"key:{its_digest}"
        while True:
            stored_salt, *taken = await self._get("salt", name, record)
            if any(taken):
                return False
            changes: dict[str, str | bytes] = {
                "salt": stored_salt or salt or secrets.token_hex(32),
                name: its_digest,
                record: encode(key),
            }
            if await self._change({"salt": stored_salt, name: b""}, changes | {f"used:{key.name}": b""}):
                return True

    async def update(self, name: str, change: Callable[[ApiKey], ApiKey]) -> tuple[ApiKey, ApiKey]:
        """Returns the key as it was, and as it is now."""
        while True:
            current, record, _ = await self._named(name)
            after = change(before := _decode(record))
            after.check()
            if await self._change({f"key:{current}": record}, {f"key:{current}": encode(after)}):
                return before, after

    async def rotate(self, name: str, overlap: float) -> str:
        """Returns the key's new secret. The last one works for `overlap` more seconds, and no earlier one."""
        new = digest(secret := _new_secret())
        while True:
            current, record, previous = await self._named(name)
            changes: dict[str, str | bytes] = {
                f"name:{name}": new,
                f"key:{new}": record,
                f"key:{current}": b"",
                f"previous:{previous}": b"",
                f"previous:{current}": encode(PreviousSecret(new, time.time() + overlap)) if overlap else b"",
                f"rotated:{name}": current,
            }
            if await self._change({f"key:{current}": record}, changes):
                return secret

    async def revoke(self, name: str) -> None:
        """The salt stays, so revoking the last key does not open the gateway."""
        while True:
            current, _, previous = await self._named(name)
            fields = (
                f"key:{current}",
                f"previous:{previous}",
                *(f"{f}:{name}" for f in ("name", "rotated", "used")),
            )
            if await self._change({f"name:{name}": current}, dict.fromkeys(fields, b"")):
                return

    async def table(self) -> KeyTable:
        stored = await hashes.scan(self._bus.pool(_TAG), self._table)
        table = KeyTable(stored.get(b"salt", b"").decode() or None, {}, {})
        for field, value in stored.items():
            kind, _, name = field.decode().partition(":")
            if kind == "key":
                table.keys[name] = _decode(value)
            elif kind == "used":
                table.last_used[name] = float(value)
        return table

    async def all(self) -> list[ApiKey]:
        return sorted((await self.table()).keys.values(), key=lambda key: key.name)

    async def named(self, name: str) -> ApiKey | None:
        try:
            return _decode((await self._named(name))[1])
        except InvalidRequest:
            return None

    async def find(self, secret: str) -> Lookup:
        its_digest = digest(secret)
        salt, record, replaced = await self._get("salt", f"key:{its_digest}", f"previous:{its_digest}")
        key = _decode(record) if record else None
        if replaced and not key:
            previous = msgspec.json.decode(replaced, type=PreviousSecret)
            if record := (await self._get(f"key:{previous.successor}"))[0]:
                key = _decode(record)
                key = msgspec.structs.replace(key, expires=min(previous.until, key.expires or previous.until))
        return Lookup(salt or None, key)

    async def note_use(self, name: str) -> None:
        await self._change({}, {f"used:{name}": f"{time.time():.0f}"})

    async def spend(
        self, limits: Sequence[tuple[str, str, int]], window: float = 60
    ) -> tuple[bool, list[tuple[int, float]]]:
        """Counts one request against all limits or none. Each is `key` or `tenant`, a name and a rate.

        Returns whether it did, and for each limit the requests left and the seconds until one more is.
        """
        receipt = self._key("receipt", secrets.token_hex(8))  # so that a repeated call counts once
        keys = [receipt, *(self._key(_RECENT[kind], name) for kind, name, _ in limits)]
        args = [round(window * 1000), *(rate for _, _, rate in limits)]
        counted, *left = await self._bus.pool(_TAG).run(_SPEND, keys, args)
        return bool(counted), [(requests, wait / 1000) for requests, wait in left]

    async def _named(self, name: str) -> tuple[str, bytes, str]:
        """A key's digest, its record, and the digest from before its last rotation."""
        current, previous = (
            await self._get(f"name:{name}", f"rotated:{name}") if name.isprintable() else (b"", b"")
        )
        if not current:
            raise InvalidRequest(f"There is no key named {name!r}. `fabric keys list` shows them")
        name_now, record = await self._get(f"name:{name}", f"key:{current.decode()}")
        return (
            (current.decode(), record, previous.decode()) if name_now == current else await self._named(name)
        )

    async def _get(self, *fields: str) -> list[bytes]:
        return [value or b"" for value in await self._bus.pool(_TAG).call("HMGET", self._table, *fields)]

    async def _change(self, expected: Mapping[str, str | bytes], changes: Mapping[str, str | bytes]) -> bool:
        return await hashes.compare_and_set(self._bus.pool(_TAG), self._table, expected, changes)

    def _key(self, name: str, suffix: str = "") -> str:
        return f"{self._bus.prefix}{_TAG}:{GATEWAY_KEYS[name].stem}{suffix}"


_decode = msgspec.json.Decoder(ApiKey).decode


def _new_secret() -> str:
    return f"fk-{secrets.token_urlsafe(32)}"


def digest(secret: str) -> str:
    """Secrets here are 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="surrogateescape")).hexdigest()
