"""Redis as production runs it: behind Sentinels, and as a Cluster."""

import functools

import redis

from tests.support.ports import free_port
from tests.support.servers import RedisServer
from tests.support.waiting import until


class _Nodes:
    nodes: list[RedisServer]

    def mend(self):
        for node in self.nodes:
            node.mend()

    def close(self):
        for node in self.nodes:
            node.close()

    def _running(self):
        return [node for node in self.nodes if node.running]


def _synced(replica):
    return replica.client.info("replication").get("master_link_status") == "up"


class Sentinels(_Nodes):
    """A primary, its replica and three Sentinels, which give a silent primary up after a second."""

    NAME = "fabric"

    def __init__(self, folder, *flags):
        first = RedisServer(folder, *flags)
        second = RedisServer(folder, *flags, config=f"replicaof 127.0.0.1 {first.port}")
        until(lambda: _synced(second))
        config = (
            f"sentinel monitor {self.NAME} 127.0.0.1 {first.port} 2\n"
            f"sentinel down-after-milliseconds {self.NAME} 1000\n"
            f"sentinel failover-timeout {self.NAME} 2000"
        )
        self.servers = [first, second]
        self.sentinels = [RedisServer(folder, "--sentinel", config=config) for _ in range(3)]
        self.nodes = self.servers + self.sentinels
        hosts = ",".join(f"127.0.0.1:{sentinel.port}" for sentinel in self.sentinels)
        self.url = f"redis+sentinel://{hosts}/{self.NAME}"
        self.settle()

    @property
    def primary(self):
        """The server that the Sentinels name."""
        port = int(self._views()[0]["port"])
        return next(server for server in self.servers if server.port == port)

    @property
    def replica(self):
        primary = self.primary
        return next(server for server in self.servers if server is not primary)

    @property
    def client(self):
        return self.primary.client

    def kill_primary(self, *, wait=True):
        """Returns the dead server, once all Sentinels name the other. `mend` makes it the replica."""
        dead, heir = self.primary, self.replica
        dead.kill()
        if wait:
            self.await_primary(heir)
        return dead

    def await_primary(self, server):
        until(lambda: all(view["port"] == server.port for view in self._views()))

    def settle(self):
        """Waits until a failover could succeed."""
        until(lambda: _synced(self.replica) and all(view["flags"] == "master" for view in self._views()))
        until(lambda: all(v["num-slaves"] == 1 and v["num-other-sentinels"] == 2 for v in self._views()))

    def _views(self):
        return [node.client.sentinel_master(self.NAME) for node in self.sentinels if node.running]


class Cluster(_Nodes):
    """Three primaries, each with a replica unless told otherwise. Keys name slots: `{0}` is shard 0."""

    SLOTS = 16384

    def __init__(self, folder, *flags, replicas=True):
        # With no replica to take over, suspecting a node that is merely slow could only do harm.
        timeout = 1500 if replicas else 60_000
        bus_ports = [free_port() for _ in range(6 if replicas else 3)]
        config = f"cluster-enabled yes\ncluster-node-timeout {timeout}\ncluster-replica-validity-factor 0"
        self.nodes = [RedisServer(folder, *flags, "--cluster-port", p, config=config) for p in bus_ports]
        self.url = "redis+cluster://" + ",".join(f"127.0.0.1:{node.port}" for node in self.nodes[:3])
        self._ids = {node: _cluster(node, "MYID").decode() for node in self.nodes}

        for i, node in enumerate(self.nodes):
            _cluster(node, "SET-CONFIG-EPOCH", i + 1)
        for i, node in enumerate(self.nodes[:3]):
            _cluster(node, "ADDSLOTSRANGE", i * self.SLOTS // 3, (i + 1) * self.SLOTS // 3 - 1)
        for i, node in enumerate(self.nodes):  # introductions are quicker than gossip
            for other, bus_port in zip(self.nodes[:i], bus_ports, strict=False):
                _cluster(node, "MEET", "127.0.0.1", other.port, bus_port)
        for primary, replica in zip(self.nodes[:3], self.nodes[3:], strict=False):
            until(lambda: self._ids[primary].encode() in _cluster(replica, "NODES"))  # noqa: B023
            _cluster(replica, "REPLICATE", self._ids[primary])
        self.settle()

    @functools.cached_property
    def client(self):
        seeds = [redis.cluster.ClusterNode("127.0.0.1", node.port) for node in self.nodes]
        return redis.RedisCluster(startup_nodes=seeds, protocol=2)

    @property
    def primaries(self):
        return [node for node in self._running() if node.client.role()[0] == b"master"]

    def primary(self, key="{0}"):
        """The node that holds the key."""
        return self._owner(key, asking=self._running()[0])

    def kill_primary(self, key="{0}", *, wait=True):
        """Returns the dead node, once its replica has taken over. `mend` makes it a replica."""
        dead = self.primary(key)
        dead.kill()
        if wait:
            until(lambda: all(self._owner(key, asking=n) is not dead and _ok(n) for n in self._running()))
        return dead

    def move_slot(self, key="{0}", *, batch=10, midway=lambda: None):
        """Moves the key's slot to another primary, as resharding does, and returns that node.

        `midway` is called after each `batch` of keys, while the slot is split between the two.
        """
        slot, source = _slot(key), self.primary(key)
        target, *others = [node for node in self.primaries if node is not source]
        _cluster(target, "SETSLOT", slot, "IMPORTING", self._ids[source])
        _cluster(source, "SETSLOT", slot, "MIGRATING", self._ids[target])
        while keys := _cluster(source, "GETKEYSINSLOT", slot, batch):
            source.client.migrate("127.0.0.1", target.port, keys, 0, 30_000)
            midway()
        for node in (target, source, *others):
            _cluster(node, "SETSLOT", slot, "NODE", self._ids[target])
        return target

    def settle(self):
        """Waits until every node serves, and any primary could be replaced."""
        spare = len(self.nodes) - 3
        until(lambda: sum(_synced(node) for node in self.nodes) == spare)
        until(lambda: all(_ok(n) and _cluster(n, "NODES").count(b"slave ") == spare for n in self.nodes))

    def close(self):
        if "client" in vars(self):
            self.client.close()
        super().close()

    def _owner(self, key, asking):
        slot = _slot(key)
        port = next(at[1] for first, last, at, *_ in _cluster(asking, "SLOTS") if first <= slot <= last)
        return next(node for node in self.nodes if node.port == port)


def _cluster(node, *words):
    return node.client.execute_command("CLUSTER", *words)


def _ok(node):
    return b"cluster_state:ok" in _cluster(node, "INFO")


def _slot(key):
    return redis.crc.key_slot(key.encode())
