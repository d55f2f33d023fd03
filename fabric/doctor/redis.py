"""Checks a Redis: the login, scripts, writes, sharded Pub/Sub, and the settings that lose jobs."""

from collections.abc import AsyncIterator

from fabric.bus import admin, diagnostics
from fabric.bus.shard import Shard
from fabric.core.session import Session
from fabric.core.snapshot import eviction_warning, full_warning
from fabric.doctor import Finding
from fabric.errors import FabricError

_SLOW_ROUND_TRIP = 0.02


async def check(session: Session) -> AsyncIterator[Finding]:
    try:
        first = session.bus.shard(0)
        seconds, server = await diagnostics.round_trip(first), await diagnostics.server_version(first)
        answers = f"{server or 'Redis'} at {session.bus.address.shown} answers in {seconds * 1000:.1f} ms."
        if seconds > _SLOW_ROUND_TRIP:
            yield Finding("warn", f"{answers} That adds to every job's TTFT, so run nearer to it if you can.")
        else:
            yield Finding("ok", answers)

        for number in await session.shards():
            async for finding in _check_shard(session.bus.shard(number)):
                yield finding
        fleet = await session.fleet()
    except FabricError as error:
        yield Finding("fail", str(error))
        return

    failures = {warn(shard) for shard in fleet.shards for warn in (eviction_warning, full_warning)}
    for warning in fleet.warnings:
        yield Finding("fail" if warning in failures else "warn", warning)
    if all(shard.eviction_policy == "noeviction" for shard in fleet.shards):
        yield Finding("ok", "Its eviction policy is noeviction.")
    if any(shard.max_memory == 0 for shard in fleet.shards):
        yield Finding(
            "warn", "It has no memory limit. Set maxmemory, so that it refuses jobs before it is killed."
        )


async def _check_shard(shard: Shard) -> AsyncIterator[Finding]:
    try:
        await admin.configure(shard, {})  # a script that may write, and does not
        yield Finding("ok", f"Shard {shard.number} runs scripts and takes writes.")
    except FabricError as error:
        yield Finding("fail", f"Shard {shard.number}: {error}")
        return
    try:
        await diagnostics.check_pubsub(shard)
        yield Finding("ok", f"Shard {shard.number} delivers over sharded Pub/Sub.")
    except FabricError as error:
        needed = "needs SSUBSCRIBE, SPUBLISH and PUBSUB SHARDNUMSUB"
        yield Finding("fail", f"Shard {shard.number} {needed}; allow them. {error}")
