"""What a gateway tells its operator: metrics, and a log line for each job."""

import asyncio
import collections
import logging
import os
import time
import typing
from collections.abc import Iterable, Iterator

from prometheus_client import REGISTRY, CollectorRegistry, Counter, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from fabric.core.session import Session
from fabric.errors import BusUnavailable
from fabric.fleet import Fleet, WorkerState
from fabric.gateway.source import Source
from fabric.metrics import JobMetrics
from fabric.service import log_job

SHARED_METRICS = "PROMETHEUS_MULTIPROC_DIR"
"""Names the folder in which several processes keep their counts. Read once, when Prometheus is imported."""

_PATIENCE = 3  # seconds; a scrape must not hang with Redis
_COMPLAINT_INTERVAL = 10
_UNKNOWN = "(unknown)"

log = logging.getLogger("fabric.gateway")


class Monitor:
    def __init__(self, caller: Session) -> None:
        self._caller = caller
        self._next_complaint = 0.0
        self._registry = CollectorRegistry()
        self._jobs = JobMetrics(self._registry)
        self._errors = Counter(
            "fabric_http_errors_total", "Replies with an error status.", ("status",), registry=self._registry
        )

    def refused(self, status: int) -> None:
        self._errors.labels(status).inc()

    def outage(self, error: BusUnavailable) -> None:
        """Clients are told only that Redis is unavailable, so the reason is said here, now and then."""
        if time.monotonic() > self._next_complaint:
            self._next_complaint = time.monotonic() + _COMPLAINT_INTERVAL
            log.warning("%s", error)

    def detached(self, job_id: str, model: str, tenant: str) -> None:
        """The job goes on without this gateway. Its worker will count it."""
        log_job("job detached", {"job": job_id, "model": model, "tenant": tenant})

    def ended(
        self, source: Source, state: str, model: str, tenant: str, began: float, first_output: float | None
    ) -> None:
        """`state` is how the client saw it end, for a job whose own outcome never arrived."""
        latency = time.monotonic() - began
        outcome = source.outcome
        state = outcome.state if outcome else state
        self._jobs.record(
            model=model,
            outcome=state,
            waited=outcome.waited if outcome and outcome.attempts else None,
            first_token=None if first_output is None else first_output - began,
            latency=latency,
            input_tokens=outcome.input_tokens if outcome else 0,
            output_tokens=outcome.output_tokens if outcome else 0,
            retries=outcome.attempts - 1 if outcome else 0,
        )
        fields = {"job": source.job_id, "model": model, "tenant": tenant, "seconds": round(latency, 3)}
        if outcome:
            fields |= {
                "worker": outcome.worker,
                "attempts": outcome.attempts,
                "tokens": outcome.output_tokens,
            }
            if outcome.code:
                fields["code"] = outcome.code
        log_job(f"job {state}", fields)

    async def scrape(self) -> bytes:
        reachable = GaugeMetricFamily("fabric_redis_up", "Whether Redis answered this scrape.")
        metrics = [reachable, *self._counts()]
        try:
            async with asyncio.timeout(_PATIENCE):
                metrics += _gauges(await self._caller.fleet(), set(await self._caller.models()))
            reachable.add_metric([], 1)
        except (BusUnavailable, TimeoutError):
            reachable.add_metric([], 0)
        return generate_latest(_Collected(metrics))

    def _counts(self) -> Iterable[Metric]:
        if SHARED_METRICS in os.environ:
            return typing.cast(Collector, MultiProcessCollector(None)).collect()  # type: ignore[no-untyped-call]
        of_pipelines = (metric for metric in REGISTRY.collect() if metric.name.startswith("fabric_"))
        return [*self._registry.collect(), *of_pipelines]


class _Collected(Collector):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


def _gauges(fleet: Fleet, known: set[str]) -> Iterator[Metric]:
    for name, field, meaning in (
        ("fabric_queued_jobs", "queued", "Jobs waiting for a slot."),
        ("fabric_running_jobs", "running", "Jobs that a worker has."),
        ("fabric_capacity", "capacity", "Slots of the ready workers that serve the model."),
    ):
        totals: collections.Counter[str] = collections.Counter()
        for model in fleet.models:
            # The SDK can queue jobs under any name, so those that no worker has served share a label.
            totals[model.name if model.name in known else _UNKNOWN] += getattr(model, field)
        gauge = GaugeMetricFamily(name, meaning, labels=["model"])
        for label, total in totals.items():
            gauge.add_metric([label], total)
        yield gauge

    workers = GaugeMetricFamily("fabric_workers", "Workers with a live heartbeat.", labels=["state"])
    for state in typing.get_args(WorkerState):
        workers.add_metric([state], sum(worker.state == state for worker in fleet.workers))
    yield workers
    yield GaugeMetricFamily("fabric_warnings", "What `fabric status` warns of.", len(fleet.warnings))
