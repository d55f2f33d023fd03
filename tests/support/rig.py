"""One test's own fabric: a Redis, and the engines and processes that the test starts."""

import asyncio
import contextlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fabric.core.session import Session
from fabric.local.server import listening
from fabric.testing import SimulatedEngine
from tests.support import forkserver
from tests.support.leaks import assert_no_leaks
from tests.support.ports import free_port
from tests.support.processes import FABRIC, FabricProcess, Process
from tests.support.proxy import Proxy
from tests.support.servers import RedisServer
from tests.support.topologies import Cluster
from tests.support.waiting import PATIENCE

ON_CLUSTER = bool(os.environ.get("FABRIC_TEST_CLUSTER"))


class Rig:
    """Its methods block until what they start is ready. Nothing runs on the test's own event loop."""

    def __init__(self, folder: Path):
        self.folder = folder
        self._redis = None
        self._started = contextlib.ExitStack()
        self._count = 0

    def use(self, kind, *flags, **options):
        """Chooses the Redis, before anything needs one: `use(Sentinels)`, `use(RedisServer, *AOF)`."""
        assert self._redis is None, "this rig has its Redis already"
        self._redis = kind(self.folder, *flags, **options)
        return self._redis

    @property
    def redis(self):
        if self._redis is None:
            self.use(Cluster, replicas=False) if ON_CLUSTER else self.use(RedisServer)
        return self._redis

    @property
    def url(self):
        return self.redis.url

    def own(self, thing):
        """Closes the thing when the test ends."""
        self._started.callback(thing.close)
        return thing

    def proxy(self, port=None):
        """A breakable way to the Redis, or to another loopback port."""
        return self.own(Proxy(port or self.redis.port))

    def engine(self, **options):
        return self._started.enter_context(SimulatedEngine(**{"port": free_port()} | options))

    def process(self, *argv, name="process", env=None):
        """Any command. `env` is added to this process's environment."""
        return self.own(Process(argv, self._log_path(name), env))

    def spawn(self, *args, env=None):
        """A `fabric` command on this Redis, left running."""
        return self.own(FabricProcess(args, self._log_path(args[0]), self._env(env)))

    def worker(self, engine, *flags, wait=True, env=None):
        """A `fabric worker` for an engine or its URL. Once ready it has `.name` and `.id`."""
        known = {worker.id for worker in self.fleet().workers} if wait else set()
        flags = [str(flag) for flag in flags]
        name = flags[flags.index("--name") + 1] if "--name" in flags else None
        if name is None and "--config" not in flags:
            name = f"worker-{self._count + 1}"
            flags += ["--name", name]
        process = self.spawn("worker", "--engine", getattr(engine, "url", engine), *flags, env=env)
        process.name = name

        def joined():
            new = (w for w in self.fleet().workers if w.id not in known and w.state == "ready")
            return next((w for w in new if name in (None, w.name)), None)

        if wait:
            status = process.until(joined)
            process.name, process.id = status.name, status.id
        return process

    def gateway(self, *flags, port=None, env=None):
        """A `fabric gateway`, with `.url` and `.port`."""
        port = port or free_port()
        process = self.spawn("gateway", "--port", port, *flags, env=env)
        process.port, process.url = port, f"http://127.0.0.1:{port}"
        process.until(lambda: listening("127.0.0.1", port))
        return process

    def cli(self, *args, input=None, env=None):
        """Runs a `fabric` command on this Redis to its end. Its output is text."""
        args, env = [str(word) for word in args], os.environ | self._env(env)
        options = {"input": input or "", "env": env, "cwd": self.folder, "timeout": PATIENCE}
        if forkserver.can_fork(env):
            return forkserver.run(args, **options)
        return subprocess.run([*FABRIC, *args], capture_output=True, text=True, **options)

    def fleet(self):
        """What `fabric status` would show."""

        async def ask(url):
            async with Session(url) as session:
                return await session.fleet()

        with ThreadPoolExecutor() as thread:
            return thread.submit(asyncio.run, ask(self.url)).result()

    def close(self, *, check_leaks):
        with contextlib.ExitStack() as finally_:
            if self._redis:
                finally_.callback(self._redis.close)
            self._started.close()
            if self._redis and check_leaks:
                self._redis.mend()
                assert_no_leaks(self.url)

    def _log_path(self, name):
        self._count += 1
        return self.folder / f"{self._count}-{name}.log"

    def _env(self, more):
        return {"FABRIC_REDIS_URL": self.url} | (more or {})
