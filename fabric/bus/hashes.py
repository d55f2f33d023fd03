"""Operations on Redis hashes that keys, configuration, usage and history share."""

import itertools
from collections.abc import Mapping

from fabric.bus.pool import RedisPool
from fabric.bus.scripts import Script

_COMPARE_AND_SET = Script("compare_and_set")
_PAGE = 1000


async def compare_and_set(
    pool: RedisPool, key: str, expected: Mapping[str, str | bytes], changes: Mapping[str, str | bytes]
) -> bool:
    """Makes the changes, unless a field no longer has its expected value. An empty value is no field."""
    pairs = itertools.chain(*expected.items(), *changes.items())
    return bool(await pool.run(_COMPARE_AND_SET, [key], [len(expected), *pairs]))


async def scan(pool: RedisPool, key: str) -> dict[bytes, bytes]:
    """All of a hash, in pages, so that Redis is never held up for long."""
    fields: dict[bytes, bytes] = {}
    cursor = b"0"
    while True:
        cursor, page = await pool.call("HSCAN", key, cursor, "COUNT", _PAGE)
        fields.update(zip(page[::2], page[1::2], strict=True))
        if cursor == b"0":
            return fields
