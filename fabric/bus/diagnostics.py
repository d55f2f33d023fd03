"""Questions about the server itself, for `fabric doctor`. None of them stores anything."""

import asyncio
import secrets
import time

from fabric.bus.connection import ErrorReply, pack
from fabric.bus.errors import BusRefused, permanent_error, unavailable
from fabric.bus.pool import REPLY_TIMEOUT
from fabric.bus.shard import Shard


def parse_info(text: bytes) -> dict[str, str]:
    return dict(line.split(":", 1) for line in text.decode(errors="replace").splitlines() if ":" in line)


async def server_version(shard: Shard) -> str | None:
    """Such as `Valkey 9.0.1`, or None if INFO is not allowed."""
    try:
        text: bytes = await shard.pool.call("INFO", "server")
    except BusRefused:
        return None
    info = parse_info(text)
    # Valkey also gives a redis_version, which is always 7.2.4.
    return next(
        (f"{name} {info[key]}" for name in ("Valkey", "Redis") if (key := f"{name.lower()}_version") in info),
        None,
    )


async def round_trip(shard: Shard) -> float:
    """The seconds that a call takes, at best."""
    times = []
    for _ in range(3):
        began = time.perf_counter()
        await shard.pool.call("EXISTS", shard.key("shard"))
        times.append(time.perf_counter() - began)
    return min(times)


async def check_pubsub(shard: Shard) -> None:
    """Raises unless sharded Pub/Sub counts a subscriber and delivers to it."""
    pool, channel = shard.pool, shard.key("inbox_channel", f"doctor-{secrets.token_hex(8)}")
    replies = asyncio.Queue[object]()

    def receive(reply: object) -> bool:
        replies.put_nowait(reply)
        return True

    try:
        connection = await pool.connect()
        listening = connection.listen(pack(("SSUBSCRIBE", channel)), receive)
        try:
            if isinstance(reply := await asyncio.wait_for(replies.get(), REPLY_TIMEOUT), ErrorReply):
                raise reply
            if await pool.call("PUBSUB", "SHARDNUMSUB", channel) != [channel.encode(), 1]:
                raise BusRefused("PUBSUB SHARDNUMSUB does not count subscribers, so workers would look dead.")
            await pool.call("SPUBLISH", channel, "hello")
            await asyncio.wait_for(replies.get(), REPLY_TIMEOUT)
        finally:
            listening.cancel()
            await connection.close()
    except ErrorReply as error:
        raise permanent_error(error, pool.address) or unavailable(error, pool.address) from None
    except OSError as error:
        raise unavailable(error, pool.address) from None
