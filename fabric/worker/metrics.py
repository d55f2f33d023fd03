"""Serves a process's workers' metrics."""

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
        ready = GaugeMetricFamily("fabric_worker_ready", "Whether it takes jobs.", labels=["worker"])
        running = GaugeMetricFamily("fabric_worker_running_jobs", "Jobs that it has.", labels=["worker"])
        capacity = GaugeMetricFamily("fabric_worker_capacity", "Its slots.", labels=["worker"])
        for worker in self._workers:
            joined = worker.joined.is_set()
            ready.add_metric([worker.name], joined and worker.state == "ready")
            running.add_metric([worker.name], len(worker.runner.active))
            capacity.add_metric([worker.name], worker.offer.capacity if joined else 0)
        yield from (ready, running, capacity)


def serve(registry: CollectorRegistry, workers: Sequence[Worker], host: str, port: int) -> None:
    registry.register(_Gauges(workers))
    ProcessCollector(registry=registry)
    try:
        start_http_server(port, host, registry)
    except OSError as error:
        raise InvalidRequest(f"Cannot serve metrics on {host}:{port}: {error.strerror}.") from None
