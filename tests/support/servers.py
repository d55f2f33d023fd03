"""One real Redis or Valkey. FABRIC_TEST_SERVER says which."""

import functools
import os
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from fabric.local import programs, valkey
from tests.support.ports import free_port
from tests.support.processes import Process
from tests.support.waiting import PATIENCE

_CHOSEN = os.environ.get("FABRIC_TEST_SERVER")
_FETCHED = {"valkey": programs.VALKEY, "redis": programs.Package("redis-server", "redis-server >=8")}

AOF = ("--appendonly", "yes", "--appendfsync", "always")
"""Flags with which a server comes back from `kill` with everything that it acknowledged."""


@functools.cache
def server_program():
    """`valkey` or `redis` for conda-forge's build, a path, or by default what `fabric up` would use."""
    if _CHOSEN in _FETCHED:
        return programs.fetch(_FETCHED[_CHOSEN])
    return _CHOSEN or valkey.program()


class RedisServer(Process):
    """Each way of running Redis has `url`, `client` (blocking, for the test's own use) and `mend`."""

    def __init__(self, folder: Path, *flags, config=""):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.folder = folder / f"redis-{self.port}"
        self.folder.mkdir()
        # A Sentinel, and a server that one reconfigures, needs a file to rewrite.
        (self.folder / "redis.conf").write_text(f'bind 127.0.0.1\nport {self.port}\nsave ""\n{config}\n')
        # The wait for more replicas before a first sync only slows a test down.
        argv = [server_program(), self.folder / "redis.conf", *flags, "--repl-diskless-sync-delay", 0]
        self.client = redis.Redis(
            "127.0.0.1", self.port, protocol=2, socket_timeout=PATIENCE, retry=Retry(NoBackoff(), 1)
        )
        super().__init__(argv, self.folder / f"redis-{self.port}.log")

    def start(self):
        super().start()
        self.until(self._answers)

    def _answers(self):
        try:
            return self.client.ping()
        except (redis.AuthenticationError, redis.ResponseError):
            return True
        except redis.ConnectionError:
            return False

    def mend(self):
        """Brings it back from a `kill` or a `freeze`."""
        self.thaw() if self.running else self.start()

    def close(self):
        self.client.close()
        super().close()
