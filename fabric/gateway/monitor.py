"""What a gateway tells its operator: metrics, and a log line for each job."""

import asyncio
import collections
import contextlib
import logging
import os
import time
import typing
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from msgspec import Struct
from prometheus_client import REGISTRY, CollectorRegistry, Counter, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from fabric.bus.schema.accounting import OTHERS
from fabric.core import reports
from fabric.core.session import Session
from fabric.errors import FabricError
from fabric.fleet import Fleet, WorkerState
from fabric.gateway.errors import public_message
from fabric.gateway.source import Source
from fabric.jobs import JobOptions
from fabric.metrics import JobMetrics
from fabric.service import log_job

SHARED_METRICS = "PROMETHEUS_MULTIPROC_DIR"
"""Names the folder in which several processes keep their counts. Read once, when Prometheus is imported."""

_SCRAPE_TIMEOUT = 3  # seconds; a scrape must not hang with Redis
_WARNING_INTERVAL = 10  # seconds
_UNKNOWN = "(unknown)"

log = logging.getLogger("fabric.gateway")


class JobLabels(Struct, gc=False):
    """What a job's metrics and log line say about its request."""

    model: str
    tenant: str
    began: float
    """When the gateway had the whole body, on the monotonic clock."""


class Monitor:
    def __init__(self, session: Session, *, tenant_metrics: bool) -> None:
        self._session, self._tenant_metrics = session, tenant_metrics
        self._next_warning = 0.0
        self._registry = CollectorRegistry()
        self._jobs = JobMetrics(self._registry)
        self._errors = Counter(
            "fabric_http_errors_total", "Replies with an error status.", ("status",), registry=self._registry
        )

    def count_error(self, status: int) -> None:
        self._errors.labels(status).inc()

    def log_hidden(self, error: FabricError) -> None:
        """Logs, at a limited rate, an error whose full message is kept from clients."""
        if public_message(error) != str(error) and time.monotonic() > self._next_warning:
            self._next_warning = time.monotonic() + _WARNING_INTERVAL
            log.warning("%s", error)

    def job_detached(self, job_id: str, labels: JobLabels) -> None:
        """The job goes on without this gateway. Its worker will count it."""
        log_job("job detached", {"job": job_id, "model": labels.model, "tenant": labels.tenant})

    def job_ended(self, source: Source, state: str, labels: JobLabels, first_output: float | None) -> None:
        """`state` is how the client saw it end, for a job whose own outcome never arrived."""
        model, tenant, began = labels.model, labels.tenant, labels.began
        latency = time.monotonic() - began
        outcome = source.outcome
        state, model = (outcome.state, outcome.model) if outcome else (state, model)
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
            async with asyncio.timeout(_SCRAPE_TIMEOUT):
                metrics += _gauges(await self._session.fleet(), set(await self._session.served_models()))
        except (FabricError, TimeoutError):
            reachable.add_metric([], 0)
        else:
            reachable.add_metric([], 1)
            # Usage needs every shard, and one may be down.
            with contextlib.suppress(FabricError, TimeoutError):
                async with asyncio.timeout(_SCRAPE_TIMEOUT):
                    metrics += await self._usage_today() if self._tenant_metrics else ()
        return generate_latest(_Collected(metrics))

    async def _usage_today(self) -> list[Metric]:
        """From Redis, so that the SDK's jobs and every gateway's count. It starts again each UTC day."""
        requests, tokens = collections.Counter[str](), collections.Counter[tuple[str, str]]()
        configured = (await self._session.config()).tenants
        for row in await reports.usage_report(self._session, ("tenant", "key"), datetime.now(UTC).date()):
            # With no key, a tenant's name is the caller's own text.
            known = row["key"] or row["tenant"] in configured or row["tenant"] == JobOptions().tenant
            tenant = row["tenant"] if known else OTHERS
            requests[tenant] += row["requests"]
            tokens[tenant, "input"] += row["input_tokens"]
            tokens[tenant, "cached"] += row["cached_tokens"]
            tokens[tenant, "output"] += row["output_tokens"]
        by_tenant = CounterMetricFamily("fabric_tenant_requests", "Jobs that ended today.", labels=["tenant"])
        by_kind = CounterMetricFamily("fabric_tenant_tokens", "Their tokens.", labels=["tenant", "kind"])
        for tenant, count in requests.items():
            by_tenant.add_metric([tenant], count)
        for labels, count in tokens.items():
            by_kind.add_metric(labels, count)
        return [by_tenant, by_kind]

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
    for name, field, description in (
        ("fabric_queued_jobs", "queued", "Jobs waiting for a slot."),
        ("fabric_running_jobs", "running", "Jobs that a worker has."),
        ("fabric_capacity", "capacity", "Slots of the ready workers that serve the model."),
    ):
        totals: collections.Counter[str] = collections.Counter()
        for model in fleet.models:
            # The SDK can queue jobs under any name, so those that no worker has served share a label.
            totals[model.name if model.name in known else _UNKNOWN] += getattr(model, field)
        gauge = GaugeMetricFamily(name, description, labels=["model"])
        for label, total in totals.items():
            gauge.add_metric([label], total)
        yield gauge

    workers = GaugeMetricFamily("fabric_workers", "Workers with a live heartbeat.", labels=["state"])
    for state in typing.get_args(WorkerState):
        workers.add_metric([state], sum(worker.state == state for worker in fleet.workers))
    yield workers
    yield GaugeMetricFamily("fabric_warnings", "What `fabric status` warns of.", len(fleet.warnings))
