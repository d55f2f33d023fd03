"""The bus's own errors, and which of them each error from Redis becomes."""

import re

from fabric.bus.address import Address
from fabric.bus.connection import ErrorReply
from fabric.errors import BusUnavailable, FabricError, QueueFull

_NO_PRIMARY = "has no primary for this shard just now. Check the Cluster's nodes."
_SLOT_MOVING = "is moving this shard's slot to another node. Try again when it has."
_TRANSIENT = {
    "READONLY": "is a read-only replica. Point the URL at the primary.",
    "MASTERDOWN": "is a replica that has lost its primary. Point the URL at the primary.",
    "MISCONF": "refuses writes because it cannot save to disk. Check its disk and its log.",
    "NOREPLICAS": "refuses writes while it has fewer replicas than min-replicas-to-write. Check them.",
    "BUSY": "is held up by a slow script or module command. Wait, or stop that with SCRIPT KILL.",
    "LOADING": "is still loading its data. Try again shortly.",
    "CLUSTERDOWN": _NO_PRIMARY,
    "MOVED": _NO_PRIMARY,
    "ASK": _SLOT_MOVING,  # waited out and not followed, since a script needs all of a shard's keys
    "TRYAGAIN": _SLOT_MOVING,
}
"""The error codes that pass, so that a call is tried again; and what to say if one outlasts `patience`."""

_IN_SCRIPT = re.compile(r"user_script:\d+")
_NOT_ALLOWED = re.compile(r"ACL failure|The user executing|no permissions|Unknown \w* ?command", re.I)


class ScriptError(FabricError):
    """A Lua script failed inside Redis: a bug, or a damaged record.

    It is no outage, so the call is not retried. Scripts do not roll back: what the script wrote
    before it failed stays written.
    """

    code = "script_error"


class BusRefused(BusUnavailable):
    """Redis answered, and trying again will not change its answer."""


class TooFewReplicas(BusUnavailable):
    """The write was made, but not enough replicas have confirmed it."""


def permanent_error(reply: ErrorReply, address: Address, script: str = "") -> FabricError | None:
    """What a caller should get for an error from Redis, or None if the call is worth trying again."""
    where, text = f"Redis at {address.shown}", str(reply)
    if reply.code == "MOVED" and address.kind != "cluster":
        return BusRefused(f"{where} is part of a Cluster. Use a redis+cluster:// URL.")
    if reply.code in _TRANSIENT or "max number of clients" in text:
        return None
    if reply.code == "OOM":
        return QueueFull(f"{where} is out of memory. Try again when jobs have finished.")
    if reply.code in ("NOAUTH", "WRONGPASS"):
        return BusRefused(f"{where} refused the login. Check the user and password in the URL.")
    if script and "unexpected symbol near '#'" in text:
        return BusRefused(
            f"{where} cannot run scripts that start with #!lua. Use Redis 7.0 or later, or Valkey."
        )
    if script and _IN_SCRIPT.search(text) and not _NOT_ALLOWED.search(text):
        return ScriptError(f"The script {script} failed in Redis: {text[:300]!r}")
    return BusRefused(f"{where} refused a call: {text}")


def unavailable(error: ErrorReply | OSError, address: Address) -> BusUnavailable:
    """What a caller should get for a failure that might pass, but has not."""
    where = f"Redis at {address.shown}"
    if isinstance(error, ErrorReply) and error.code in _TRANSIENT:
        return BusUnavailable(f"{where} {_TRANSIENT[error.code]} ({error.code})")
    why = str(error).rstrip(".") or ("no reply in time" if isinstance(error, TimeoutError) else "it hung up")
    return BusUnavailable(f"{where} cannot be reached ({why}). Start it, or set --redis or FABRIC_REDIS_URL.")
