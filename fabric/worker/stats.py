"""What a worker notes of each attempt: a log line, spans, metrics, and the engine's pace."""

import time
from collections.abc import Callable

from fabric import tracing
from fabric.bus.schema import Assignment
from fabric.metrics import JobMetrics
from fabric.service import log_job
from fabric.worker.attempt import Attempt

# A slow worker gets few jobs, so its pace must expire. Otherwise it would never be measured again.
_PACE_FORGOTTEN = 30.0
_ENOUGH_TOKENS = {True: 4, False: 16}  # by `streamed`: an unstreamed reply's time includes its prefill


class AttemptStats:
    def __init__(self, worker: str, metrics: JobMetrics | None, on_first_pace: Callable[[], None]) -> None:
        self.tokens = 0
        self._worker, self._metrics, self._on_first_pace = worker, metrics, on_first_pace
        self._pace: float | None = None
        self._measured = 0.0
        self._tracer = tracing.tracer()

    @property
    def pace(self) -> float | None:
        """Recent seconds per token."""
        return self._pace if time.monotonic() - self._measured < _PACE_FORGOTTEN else None

    def record(self, attempt: Attempt, assignment: Assignment, began: float) -> None:
        spec, info, result = assignment.spec, assignment.info, attempt.result
        now, outcome = time.monotonic(), result.kind if result else "stopped"
        first_output = attempt.first_output if attempt.streamed else None
        tokens = attempt.tokens if attempt.streamed or not result else result.output_tokens
        self.tokens += tokens
        if outcome == "done" and tokens >= _ENOUGH_TOKENS[attempt.streamed]:
            pace = max(1e-6, (now - (first_output or began)) / (tokens - attempt.streamed))
            if self.pace is None:  # until Redis has it, the worker is ranked as an average one
                self._on_first_pace()
            self._pace, self._measured = 0.8 * (self.pace or pace) + 0.2 * pace, now

        fields = {"job": attempt.job, "worker": self._worker, "model": spec.model, "outcome": outcome}
        fields |= {"reason": result.reason} if result and result.reason else {}
        log_job("attempt ended", fields | {"seconds": round(now - began, 3), "tokens": tokens})
        if self._tracer:
            self._tracer.attempt(attempt, assignment, self._worker, began)
        if self._metrics:
            again = bool(info.failed_attempts)
            self._metrics.record(
                model=spec.model,
                outcome=outcome,
                waited=None if again else info.waited,
                first_token=first_output and first_output - began,
                latency=now - began,
                input_tokens=result.input_tokens if result else 0,
                output_tokens=tokens if info.base or not result else result.output_tokens or tokens,
                retries=again,
            )
