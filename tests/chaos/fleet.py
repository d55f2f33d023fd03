"""The processes that the faults are done to."""

import threading
from concurrent.futures import ThreadPoolExecutor

from fabric.local.server import listening
from tests.chaos.endpoint import Endpoint
from tests.chaos.plans import MODEL
from tests.support import free_port, until
from tests.support.servers import AOF, RedisServer
from tests.support.topologies import Cluster, Sentinels

TOPOLOGIES = {
    "single": (RedisServer, *AOF),
    "sentinel": (Sentinels,),
    "cluster": (Cluster,),
    "endpoint": (Endpoint,),
}
HEARTBEAT_TTL = STALL_TIMEOUT = 3


class Member:
    """Something to break, by one fault at a time. Behind a `proxy`, it can be cut off from Redis."""

    def __init__(self, name, process, proxy=None):
        self.name, self.process, self.proxy = name, process, proxy
        self.busy = threading.Lock()

    def revive(self):
        self.process.start()


class Gateway(Member):
    def revive(self):
        super().revive()
        self.await_port()

    def await_port(self):
        self.process.until(lambda: listening("127.0.0.1", self.process.port))


class Site(Member):
    """An engine, and as `process` its worker."""

    def __init__(self, name, process, proxy, engine, capacity):
        super().__init__(name, process, proxy)
        self.engine, self.capacity = engine, capacity
        self.peak = self.transfers = 0
        self.peak_unreliable = False
        """An engine that wakes from a freeze meets hang-ups and new calls in any order, and miscounts."""

    def revive(self):
        joins = self.process.log.count(" joined ")
        super().revive()
        self.process.until(lambda: self.process.log.count(" joined ") > joins)

    def note_peak(self):
        if not self.peak_unreliable:
            self.peak = max(self.peak, self.engine.stats().peak)

    def collect(self):
        """Keeps the engine's counts, which its death would lose."""
        self.note_peak()
        self.transfers += self.engine.stats().transfers


class Fleet:
    def __init__(self, rig, topology, pair_kind, tokenizer):
        self.rig, self.topology, self.tokenizer = rig, topology, tokenizer
        self.redis = Member("redis", rig.use(*TOPOLOGIES[topology]))
        # The names sign tokens. They differ in length, so that two writers' bytes never line up.
        layout = [
            ("a", "vllm", "mixed", 16),
            ("bb", "sglang", "mixed", 12),
            ("ccc", "llama.cpp", "mixed", 8),
            ("pppp", pair_kind, "prefill", 4),
            ("ddddd", pair_kind, "decode", 12),
        ]
        with ThreadPoolExecutor() as threads:
            engines = list(threads.map(lambda row: self._engine(*row), layout))
        self.sites = [self._site(engine, row[-1]) for engine, row in zip(engines, layout, strict=True)]
        self.gateways = [self._gateway(number) for number in range(2)]
        names = sorted(site.name for site in self.sites)
        until(lambda: sorted(w.name for w in self.rig.fleet().workers if w.state == "ready") == names)
        for gateway in self.gateways:
            gateway.await_port()

    def _engine(self, name, kind, role, _capacity):
        link = {} if role == "mixed" else {"link_port": free_port()}
        model = MODEL | {"tokenizer": self.tokenizer}
        return self.rig.engine(process=True, name=name, kind=kind, role=role, pace=0.005, **model, **link)

    def _site(self, engine, capacity):
        name, role = engine.settings.name, engine.settings.role
        proxy = self._proxy() if name in ("bb", "ddddd") else None
        flags = [
            *("--name", name, "--role", role, "--capacity", capacity, "--capability", name),
            *("--weights", "simulated"),  # each kind of engine describes the same weights in its own way
            *("--heartbeat", 0.5, "--heartbeat-ttl", HEARTBEAT_TTL, "--token-timeout", STALL_TIMEOUT),
            *(("--redis", proxy.url) if proxy else ()),
        ]
        return Site(name, self.rig.worker(engine, *flags, wait=False), proxy, engine, capacity)

    def _gateway(self, number):
        proxy, port = self._proxy() if number else None, free_port()
        process = self.rig.spawn("gateway", "--port", port, *(("--redis", proxy.url) if proxy else ()))
        process.port, process.url = port, f"http://127.0.0.1:{port}"
        return Gateway(f"gateway-{number}", process, proxy)

    def _proxy(self):
        """Sentinels and Cluster nodes name their primaries' own ports, which would lead round it."""
        return self.rig.proxy() if self.topology == "single" else None
