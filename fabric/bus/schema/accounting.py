"""The records of what has happened: ended jobs, usage, spending and the audit log.

They outlive the jobs and workers of records.py, and use the same units.
"""

import struct
from typing import Any

from msgspec import Struct

from fabric.jobs import FailedAttempt, State


class EndedJob(Struct, array_like=True, gc=False):
    """A job in the history, as MessagePack. The fields are those of `JobStatus`, in milliseconds."""

    state: State
    code: str | None
    reason: str | None
    tenant: str
    key: str | None
    name: str | None
    model: str
    fell_back: str | None
    route: str
    requires: tuple[str, ...] | None
    priority: int
    detached: bool | None
    streamed: bool | None
    submitted: int
    started: int | None
    began: int | None
    first_output: int | None
    ended: int
    attempts: int
    worker: str | None
    setbacks: tuple[FailedAttempt, ...] | None
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    estimated: bool


class AuditEntry(Struct, kw_only=True, omit_defaults=True):
    """One change to a key, a tenant, a model name, a price or a worker."""

    id: str
    """Random, so that equal changes stay apart."""
    who: str
    action: str
    kind: str
    name: str
    changes: dict[str, tuple[Any, Any]] = {}
    """By setting: its value before and after."""


USAGE_COUNTS = struct.Struct("<QQQQQ")
"""A row of usage: requests; input, cached and output tokens; and requests whose tokens are estimates."""

SPENDING = struct.Struct("<QQQQQQQQQ")
"""A tenant's or a key's tokens: this month's, and that day's; the number of the slot that it last spent in;
and the tokens of that slot and of each of the five before it."""

SPENDING_SLOT = 10
"""In seconds, so that six slots are a minute."""

USAGE_DAYS = 430
"""For how long a day's usage is kept: over 14 months."""

MAX_USAGE_ROWS, MAX_SPENDERS = 20_000, 100_000
"""For one day and one month of a shard. A program with a Redis login can make up tenants without end."""

OTHERS = "(others)"
"""The tenant, key and model of the row that takes what has no room."""
