"""Prometheus metrics of runs and steps, in the default registry. Loaded by the first run."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator

from prometheus_client import Counter, Gauge, Histogram

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class _PipelineMetrics:
    def __init__(self, subject: str, *labels: str) -> None:
        prefix = f"fabric_pipeline_{subject}"

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"{prefix}_{name}_seconds", meaning, labels, buckets=_SECONDS)

        self._first = seconds("first_token", f"From a {subject}'s start to its first output.")
        self._between = seconds("inter_token", f"Between two parts of a {subject}'s output.")
        self._latency = seconds("latency", f"From start to end of a {subject} that succeeded.")
        self._pending = Gauge(
            f"{prefix}s_pending", f"Unfinished {subject}s.", labels, multiprocess_mode="livesum"
        )
        self._ended = Counter(f"{prefix}s", f"Ended {subject}s.", (*labels, "state"))

    @contextlib.contextmanager
    def measure(self, *labels: str) -> Iterator[Callable[[], None]]:
        """Times one run or step, and yields the function to call at each part of its output."""
        began = last = time.monotonic()
        wait, between = self._first.labels(*labels), self._between.labels(*labels)

        def on_output() -> None:
            nonlocal last, wait
            now = time.monotonic()
            wait.observe(now - last)
            last, wait = now, between

        state = "failed"
        try:
            with self._pending.labels(*labels).track_inprogress():
                yield on_output
            state = "done"
            self._latency.labels(*labels).observe(time.monotonic() - began)
        except asyncio.CancelledError:
            state = "cancelled"
            raise
        finally:
            self._ended.labels(*labels, state).inc()


RUNS = _PipelineMetrics("run", "pipeline")
STEPS = _PipelineMetrics("step", "pipeline", "step")
