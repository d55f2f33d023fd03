"""Compares what is in Redis with the schema."""

import collections
import contextlib
import functools
import re

import msgspec

from fabric.bus.schema.layout import SHARD_KEYS

PER_KIND = 50  # keys and fields that are looked at, since some tests store 100,000 jobs


@functools.cache
def _regex(pattern):
    return re.compile(re.sub(r"[A-Z]+$", ".+", pattern), re.DOTALL)


def listed_key(name, keys=SHARD_KEYS):
    return next((key for key in keys.values() if _regex(key.pattern).fullmatch(name)), None)


def _listed_field(key, name):
    return next((field for pattern, field in key.fields.items() if _regex(pattern).fullmatch(name)), None)


async def unlisted(pool, prefix, keys=SHARD_KEYS, *, check_types=False):
    """The keys, hash fields and record fields under this prefix that the schema does not have."""
    found, seen = [], collections.Counter()
    for stored in await pool.call("KEYS", f"{prefix}*"):
        name = stored.decode(errors="replace").removeprefix(prefix)
        if not (key := listed_key(name, keys)):
            found.append(name)
            continue
        seen[key.pattern] += 1
        if seen[key.pattern] > PER_KIND:
            continue
        kind = (await pool.call("TYPE", stored)).decode()
        if check_types and kind != key.kind:
            found.append(f"{name} as a {kind}")
        if kind == "hash":
            fields = await pool.call("HRANDFIELD", stored, PER_KIND, "WITHVALUES")
            for field, value in zip(fields[::2], fields[1::2], strict=True):
                found += _unlisted_in(key, field.decode(errors="replace"), value, check_types)
    return found


def _unlisted_in(key, name, value, check_types):
    if not (field := _listed_field(key, name)):
        return [f"{key.pattern} {name}"]
    if field.record:
        if check_types:
            msgspec.json.decode(value, type=field.record)
        with contextlib.suppress(msgspec.DecodeError):  # a test may have damaged it
            extra = msgspec.json.decode(value, type=dict).keys() - set(field.record.__struct_encode_fields__)
            return [f"{key.pattern} {name} {each}" for each in sorted(extra)]
    return []
