"""A primary and its replica behind one address, as a managed Redis or a Kubernetes Service has them."""

from tests.support import until
from tests.support.proxy import Proxy
from tests.support.servers import RedisServer


class _MovableProxy(Proxy):
    def point_at(self, port):
        """Only new connections go there."""
        self._target = port


class Endpoint:
    def __init__(self, folder):
        self.primary = RedisServer(folder)
        self.replica = RedisServer(folder, "--replicaof", "127.0.0.1", self.primary.port)
        self._proxy = _MovableProxy(self.primary.port)
        self.url, self.port = self._proxy.url, self._proxy.port
        self._await_replica()

    @property
    def client(self):
        return self.primary.client

    def switch_over(self):
        """Loses no write. Open connections stay with the old primary, which is now a replica."""
        self.primary.client.execute_command("FAILOVER")
        self.primary, self.replica = self.replica, self.primary
        self._await_replica()
        self._proxy.point_at(self.primary.port)

    def _await_replica(self):
        until(lambda: self.replica.client.info("replication").get("master_link_status") == "up")
        until(lambda: self.primary.client.info("replication").get("slave0", {}).get("state") == "online")

    def mend(self):
        self.primary.mend()
        self.replica.mend()

    def close(self):
        for part in (self._proxy, self.primary, self.replica):
            part.close()
