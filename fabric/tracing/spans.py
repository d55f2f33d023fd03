"""Every span that the fabric makes.

A killed worker exports nothing, so no other process's span may hang from a worker's. The waits, the
attempts and the engine's own spans are therefore all children of the caller's span, whose
`traceparent` travels with the job.

An error is recorded by its code alone: its message may quote a prompt.
"""

import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Protocol, TypeVar

import msgspec
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import AttributeValue

from fabric.bus.schema import Assignment
from fabric.errors import FabricError, JobCancelled
from fabric.jobs import AttemptResult, JobOptions, JobResult, Request
from fabric.protocol import routes

Attributes = Mapping[str, AttributeValue]

_W3C = TraceContextTextMapPropagator()  # not the process's propagators: baggage would be stored in Redis
_OPERATIONS = {
    routes.CHAT: "chat",
    routes.RESPONSES: "chat",
    routes.MESSAGES: "chat",
    routes.COMPLETIONS: "text_completion",
    routes.EMBEDDINGS: "embeddings",
}


class TracedFeed(Protocol):
    """What a span needs of a client's Feed. Clients import this package, so it cannot import them."""

    job_id: str
    model: str
    route: str
    outcome: JobResult | None

    def when_ended(self, watcher: Callable[[FabricError | None], None], /) -> None: ...


class TracedAttempt(Protocol):
    """What a span needs of a worker's Attempt."""

    job: str
    prefill: bool
    streamed: bool
    first_output: float | None
    result: AttemptResult | None


FeedT = TypeVar("FeedT", bound=TracedFeed)


class Tracer:
    def __init__(self) -> None:
        self._tracer = trace.get_tracer("fabric")

    def headers(self, others: Mapping[str, str]) -> dict[str, str]:
        """The headers, made to name the current span as their parent."""
        headers = dict(others)
        _W3C.inject(headers)
        return headers

    @contextlib.contextmanager
    def server_span(self, route: str, headers: Mapping[str, str]) -> Iterator[Callable[[int], None]]:
        """A gateway's handling of one POST. It yields a function that records the reply's status."""
        attributes = {"http.request.method": "POST", "http.route": route, "url.path": route}
        parent = _W3C.extract(headers, Context())
        with self._span(f"POST {route}", attributes, SpanKind.SERVER, parent) as span:
            yield functools.partial(_set_http_status, span)

    async def call(
        self, send: Callable[[Request], Awaitable[FeedT]], request: Request, options: JobOptions
    ) -> FeedT:
        """An attached job, until its feed ends."""
        span = self._start_job_span(request, options, SpanKind.CLIENT)
        with _within(span):
            feed = await send(msgspec.structs.replace(request, headers=self.headers(request.headers)))
        feed.when_ended(lambda error: _end_job_span(span, feed, error))
        return feed

    async def submit(
        self, send: Callable[[Request], Awaitable[str]], request: Request, options: JobOptions
    ) -> str:
        """A detached job, until Redis has accepted it."""
        span = self._start_job_span(request, options, SpanKind.PRODUCER)
        with _within(span):
            job = await send(msgspec.structs.replace(request, headers=self.headers(request.headers)))
        span.set_attribute("fabric.job.id", job)
        span.end()
        return job

    def pipeline(self, name: str) -> contextlib.AbstractContextManager[Span]:
        attributes = {"gen_ai.operation.name": "invoke_workflow", "gen_ai.workflow.name": name}
        return self._span(f"invoke_workflow {name}", attributes)

    def step(self, name: str) -> contextlib.AbstractContextManager[Span]:
        return self._span(f"step {name}", {"fabric.step": name})

    def attempt(self, attempt: TracedAttempt, assignment: Assignment, worker: str, began: float) -> None:
        """An attempt that has just ended, and before it those that died with their workers.

        `began` is on the monotonic clock.
        """
        spec, result = assignment.spec, attempt.result
        job = _W3C.extract(spec.headers, Context())
        if not trace.get_current_span(job).get_span_context().is_valid:
            return
        common = {"fabric.job.id": attempt.job, "gen_ai.request.model": spec.model}
        if not attempt.prefill:  # in a prefill/decode pair, only the decode leg records the waits
            self._record_history(job, assignment, common)

        now, epoch = time.time(), time.time() - time.monotonic()
        outcome = result.kind if result else "stopped"
        attributes: dict[str, AttributeValue] = {**common, "fabric.worker": worker, "fabric.outcome": outcome}
        if result and outcome == "done" and spec.detached and not attempt.prefill:
            attributes |= _usage(result.input_tokens, result.output_tokens)  # it has no caller's span
        if first := attempt.streamed and attempt.first_output:
            attributes["gen_ai.response.time_to_first_chunk"] = first - began
        failure = (outcome, result.reason) if result and outcome != "done" else None
        name = "prefill" if attempt.prefill else "attempt"
        parent = self._record_span(name, job, epoch + began, now, attributes, failure)
        if first:
            self._record_span("first token", parent, epoch + began, epoch + first, common)

    def _record_history(self, job: Context, assignment: Assignment, common: Attributes) -> None:
        """Spans for the waits and lost attempts that no worker has recorded, from the times in Redis."""
        info = assignment.info
        failed = info.failed_attempts
        reported = max((count for count, earlier in enumerate(failed, 1) if not earlier.lost), default=0)
        queued = failed[reported - 1].ended if reported else info.submitted
        for lost in failed[reported:]:
            attributes = {**common, "fabric.worker": lost.worker, "fabric.outcome": "lost"}
            self._record_span("queue", job, queued, lost.began, common)
            self._record_span("attempt", job, lost.began, lost.ended, attributes, ("lost", lost.reason))
            queued = lost.ended
        self._record_span("queue", job, queued, info.began, common)

    def _start_job_span(self, request: Request, options: JobOptions, kind: SpanKind) -> Span:
        attributes: dict[str, AttributeValue] = {
            "gen_ai.operation.name": _OPERATIONS.get(request.route, request.route),
            "gen_ai.request.stream": request.streamed,
            "fabric.tenant": options.tenant,
            "fabric.priority": options.priority,
        }
        if request.model:
            attributes["gen_ai.request.model"] = request.model
        return self._tracer.start_span(
            _span_name(request.route, request.model), kind=kind, attributes=attributes
        )

    @contextlib.contextmanager
    def _span(
        self,
        name: str,
        attributes: Attributes,
        kind: SpanKind = SpanKind.INTERNAL,
        parent: Context | None = None,
    ) -> Iterator[Span]:
        with _within(span := self._tracer.start_span(name, parent, kind, attributes)):
            yield span
        span.end()

    def _record_span(
        self,
        name: str,
        parent: Context,
        start: float,
        end: float,
        attributes: Attributes,
        failure: tuple[str, str] | None = None,
    ) -> Context:
        """Records a span that is over, and returns it as a parent for others."""
        span = self._tracer.start_span(name, parent, attributes=attributes, start_time=int(start * 1e9))
        if failure:
            _fail(span, *failure)
        span.end(int(max(start, end) * 1e9))
        return trace.set_span_in_context(span)


@contextlib.contextmanager
def _within(span: Span) -> Iterator[None]:
    """Makes the span current, and ends it if the block raises."""
    try:
        with trace.use_span(span, record_exception=False, set_status_on_exception=False):
            yield
    except BaseException as error:
        if isinstance(error, Exception):  # a cancellation only means that the caller has left
            _fail(span, error.code if isinstance(error, FabricError) else type(error).__name__)
        span.end()
        raise


def _end_job_span(span: Span, feed: TracedFeed, error: FabricError | None) -> None:
    span.update_name(_span_name(feed.route, feed.model))
    span.set_attributes({"fabric.job.id": feed.job_id, "gen_ai.request.model": feed.model})
    if outcome := feed.outcome:
        span.set_attribute("fabric.attempts", outcome.attempts)
        if outcome.worker:
            span.set_attributes({"fabric.worker": outcome.worker, "gen_ai.provider.name": outcome.provider})
        if not error:
            span.set_attributes(_usage(outcome.input_tokens, outcome.output_tokens))
    state = "cancelled" if isinstance(error, JobCancelled) else "failed" if error else "done"
    span.set_attribute("fabric.outcome", state)
    if error and state == "failed":
        _fail(span, error.code)
    span.end()


def _span_name(route: str, model: str | None) -> str:
    return f"{_OPERATIONS.get(route, route)} {model or ''}".rstrip()


def _usage(input_tokens: int, output_tokens: int) -> Attributes:
    """A count of 0 is one that the engine did not give."""
    counts = {"gen_ai.usage.input_tokens": input_tokens, "gen_ai.usage.output_tokens": output_tokens}
    return {name: count for name, count in counts.items() if count}


def _set_http_status(span: Span, status: int) -> None:
    span.set_attribute("http.response.status_code", status)
    if status >= 500:
        _fail(span, str(status))


def _fail(span: Span, kind: str, reason: str | None = None) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR, reason)
