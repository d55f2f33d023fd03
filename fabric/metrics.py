"""The Prometheus instruments that gateways and workers both keep, fed once for each job."""

from prometheus_client import CollectorRegistry, Counter, Histogram

_LATENCY_BUCKETS = (
    0.001,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
    60,
    120,
    300,
    1200,
    3600,
)
_INTER_TOKEN_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 5)


class JobMetrics:
    """Per-model counters and histograms. Give it only models that a worker serves, never a caller's text."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"fabric_{name}_total", description, ("model", *labels), registry=registry)

        def seconds(name: str, description: str, buckets: tuple[float, ...] = _LATENCY_BUCKETS) -> Histogram:
            return Histogram(
                f"fabric_{name}_seconds", description, ("model",), registry=registry, buckets=buckets
            )

        self.jobs = counter("jobs", "Jobs that ended, by outcome.", "outcome")
        self.tokens = counter("tokens", "Tokens read and written by engines.", "kind")
        self.retries = counter("retries", "Attempts after a job's first.")
        self.queue_wait = seconds("queue_wait", "From submit to the first assignment.")
        self.first_token = seconds("time_to_first_token", "From the start of a job to its first output.")
        self.inter_token = seconds(
            "inter_token", "A streamed job's mean time between tokens.", _INTER_TOKEN_BUCKETS
        )
        self.latency = seconds("request_latency", "From the start of a job to its end.")
        self._series: dict[tuple[str, str], _Series] = {}

    def record(
        self,
        *,
        model: str,
        outcome: str,
        waited: float | None,
        first_token: float | None,
        latency: float,
        input_tokens: int,
        output_tokens: int,
        retries: int,
    ) -> None:
        """Counts one job. `waited` is None if it never started, `first_token` if it streamed nothing.

        `first_token` and `latency` are seconds from the same moment.
        """
        series = self._series.get((model, outcome))
        if series is None:
            series = self._series[model, outcome] = _Series(self, model, outcome)
        series.jobs.inc()
        series.latency.observe(latency)
        if waited is not None:
            series.queue_wait.observe(waited)
        if first_token is not None:
            series.first_token.observe(first_token)
            if output_tokens > 1:
                series.inter_token.observe((latency - first_token) / (output_tokens - 1))
        if input_tokens > 0:
            series.input_tokens.inc(input_tokens)
        if output_tokens > 0:
            series.output_tokens.inc(output_tokens)
        if retries > 0:
            series.retries.inc(retries)


class _Series:
    """The instruments with their labels bound, since binding costs more than counting."""

    def __init__(self, metrics: JobMetrics, model: str, outcome: str) -> None:
        self.jobs = metrics.jobs.labels(model, outcome)
        self.input_tokens = metrics.tokens.labels(model, "input")
        self.output_tokens = metrics.tokens.labels(model, "output")
        self.retries = metrics.retries.labels(model)
        self.queue_wait = metrics.queue_wait.labels(model)
        self.first_token = metrics.first_token.labels(model)
        self.inter_token = metrics.inter_token.labels(model)
        self.latency = metrics.latency.labels(model)
