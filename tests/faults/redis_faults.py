"""Faults of a replicated Redis, for these tests and for the chaos run."""

import contextlib

from tests.support import until
from tests.support.topologies import Cluster


def primary_of(redis):
    """The server that holds shard 0."""
    return redis.primary() if isinstance(redis, Cluster) else getattr(redis, "primary", redis)


def replica_of(redis):
    """Waits for one: a primary that has just thawed, or just been promoted, has none for a moment."""

    def replicas():
        role = primary_of(redis).client.role()
        return role[0] == b"master" and role[2]

    [(_, port, _)] = until(replicas)
    return next(node for node in redis.nodes if node.port == int(port))


def await_replica(redis):
    """Waits until it has all that was written by now."""
    written, replica = primary_of(redis).client.role()[1], replica_of(redis)
    until(lambda: replica.client.role()[4] >= written)


def drop_connections(redis):
    for kind in ("pubsub", "normal"):
        primary_of(redis).client.client_kill_filter(_type=kind)


@contextlib.contextmanager
def doomed_writes(redis):
    """The primary's replica hears nothing of what happens in the block, at whose end the primary dies."""
    replica, primary = replica_of(redis), primary_of(redis)
    await_replica(redis)
    replica.client.config_set("masterauth", "wrong")  # so that it cannot connect again
    primary.client.client_kill_filter(_type="replica")
    try:
        yield replica
    finally:
        primary.kill()
        replica.client.config_set("masterauth", "")
