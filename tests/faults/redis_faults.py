"""Faults of a replicated Redis, for these tests and for the chaos run."""

import contextlib

from tests.support.topologies import Cluster


def primary_of(redis):
    """The server that holds shard 0."""
    return redis.primary() if isinstance(redis, Cluster) else getattr(redis, "primary", redis)


def drop_connections(redis):
    for kind in ("pubsub", "normal"):
        primary_of(redis).client.client_kill_filter(_type=kind)


@contextlib.contextmanager
def doomed_writes(redis):
    """The primary's replica hears nothing of what happens in the block, at whose end the primary dies."""
    primary = primary_of(redis)
    [(_, port, _)] = primary.client.role()[2]
    replica = next(node for node in redis.nodes if node.port == int(port))
    replica.client.config_set("masterauth", "wrong")  # so that it cannot connect again
    primary.client.client_kill_filter(_type="replica")
    try:
        yield replica
    finally:
        primary.kill()
        replica.client.config_set("masterauth", "")
