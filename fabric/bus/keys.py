"""How shards and jobs are named. The keys inside a shard are in schema/layout.py."""

import binascii
import functools
import itertools
import re
import secrets

from fabric.errors import JobNotFound

FORMAT = 1
MAX_SHARDS = 1024
_SLOTS = 16_384
_JOB_ID = re.compile(r"job-(0|[1-9][0-9]{0,3})-[0-9a-f]{32}")


def slot_of(tag: str) -> int:
    """The Cluster slot of a hash tag such as `{0}`."""
    return binascii.crc_hqx(tag[1:-1].encode(), 0) % _SLOTS


@functools.cache
def shard_tag(number: int) -> str:
    """A tag that puts shards 0 to n about evenly over the slots, for every n.

    Plain numbers hash in clumps: `{1}` and `{2}` share a node of three. So each shard aims a golden
    section of the ring past the one before, and takes the first tag that lands close.
    """
    if number == 0:
        return "{0}"
    target = (slot_of("{0}") + number * 10_126) % _SLOTS
    tags = (f"{{{number}.{salt}}}" for salt in itertools.count())
    return next(tag for tag in tags if abs(slot_of(tag) - target) < 32)


def new_job_id(shard: int) -> str:
    return f"job-{shard}-{secrets.token_hex(16)}"


def shard_of(job_id: str) -> int:
    match = _JOB_ID.fullmatch(job_id) if isinstance(job_id, str) else None
    if not match or int(match[1]) >= MAX_SHARDS:
        raise JobNotFound(f"{job_id!r:.80} is not a job id. They look like job-0-<32 hex digits>.")
    return int(match[1])
