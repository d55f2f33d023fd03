"""Serves a process's workers' metrics."""

from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from fabric.errors import InvalidRequest
from fabric.worker.worker import Worker


class _Gauges(Collector):
    def __init__(self, workers: Sequence[Worker]) -> None:
        self._workers = workers

    def collect(self) -> Iterator[GaugeMetricFamily]:
        ready, running, capacity = Counter[str](), Counter[str](), Counter[str]()  # names can repeat
        for worker in self._workers:
            joined = worker.joined.is_set()
            ready[worker.name] += joined and worker.state == "ready"
            running[worker.name] += len(worker.runner.active)
            capacity[worker.name] += worker.registration.capacity if joined else 0
        for name, meaning, totals in (
            ("fabric_worker_ready", "Whether it takes jobs.", ready),
            ("fabric_worker_running_jobs", "Jobs that it has.", running),
            ("fabric_worker_capacity", "Its slots.", capacity),
        ):
            gauge = GaugeMetricFamily(name, meaning, labels=["worker"])
            for label, total in totals.items():
                gauge.add_metric([label], total)
            yield gauge


def serve(registry: CollectorRegistry, workers: Sequence[Worker], host: str, port: int) -> None:
    registry.register(_Gauges(workers))
    ProcessCollector(registry=registry)
    try:
        start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        raise InvalidRequest(f"Cannot serve metrics on {host}:{port}: {error}.") from None
