"""The fleet's configuration and the audit log of its changes, which are both in shard 0."""

import secrets
from collections.abc import Mapping, Sequence

import msgspec
from msgspec import Struct

from fabric.bus import hashes
from fabric.bus.bus import Bus
from fabric.bus.schema.accounting import AuditEntry
from fabric.bus.scripts import Script
from fabric.bus.shard import encode
from fabric.config import SECTIONS, FleetConfig

AUDIT_ENTRIES = 10_000

_LOG_CHANGES = Script("log_changes")


async def load(bus: Bus) -> tuple[bytes, FleetConfig]:
    """The version and the configuration."""
    shard, config = bus.shard(0), FleetConfig()
    stored = await shard.pool.call("HGETALL", shard.key("config"))
    fields = dict(zip(stored[::2], stored[1::2], strict=True))
    for field, value in sorted(fields.items()):
        section, _, name = field.decode(errors="replace").partition(":")
        if section in SECTIONS and (entry := shard.decode(_config_entry, section, value)) is not None:
            getattr(config, section)[name] = entry
    return fields.get(b"version", b""), config


def _config_entry(section: str, value: bytes) -> Struct:
    return msgspec.json.decode(value, type=SECTIONS[section])


async def save(bus: Bus, version: bytes, entries: Mapping[tuple[str, str], Struct | None]) -> bool:
    """Sets or, with None, removes entries by section and name. False if `version` is no longer current."""
    shard = bus.shard(0)
    changes = {f"{section}:{name}": b"" if e is None else encode(e) for (section, name), e in entries.items()}
    changes["version"] = secrets.token_hex(8).encode()
    return await hashes.compare_and_set(shard.pool, shard.key("config"), {"version": version}, changes)


async def log_changes(bus: Bus, entries: Sequence[AuditEntry]) -> None:
    await bus.shard(0).run(_LOG_CHANGES, {"keep": AUDIT_ENTRIES}, *map(encode, entries))


async def audit_log(bus: Bus, limit: int) -> list[tuple[float, AuditEntry]]:
    """The latest changes with their times, the newest first."""
    shard = bus.shard(0)
    stored = await shard.pool.call("ZRANGE", shard.key("audit_log"), 0, limit - 1, "REV", "WITHSCORES")
    return [
        (float(stamp) / 1e6, entry)
        for value, stamp in zip(stored[::2], stored[1::2], strict=True)
        if (entry := shard.decode(_audit_entry, value))
    ]


def _audit_entry(value: bytes) -> AuditEntry:
    return msgspec.json.decode(value, type=AuditEntry)
