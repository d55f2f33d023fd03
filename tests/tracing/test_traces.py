"""Real processes export to a collector, and their spans make one tree."""

import secrets
import sys
from pathlib import Path
from unittest.mock import ANY

import openai
import pytest

from fabric.testing import read
from tests.support import until

SECRET = "my-private-prompt"
ROOT = {"PYTHONPATH": str(Path(__file__).parents[2])}

USER = """
import fabric
from fabric.pipeline import Url
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

fabric.workers()  # the client is older than the provider
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)
with trace.get_tracer("app").start_as_current_span("app"):
"""


class Caller:
    """An OpenAI client that is in a trace of its own."""

    def __init__(self, rig, gateway, *, sampled=True):
        self.trace, self.span = secrets.token_hex(16), secrets.token_hex(8)
        self.traceparent = f"00-{self.trace}-{self.span}-{sampled:02}"
        headers = {"traceparent": self.traceparent}
        self._client = rig.own(
            openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="-", max_retries=0, default_headers=headers)
        )

    def ask(self, model="m", text=SECRET, **fields):
        messages = [{"role": "user", "content": text}]
        return self._client.chat.completions.create(model=model, messages=messages, **fields)

    def expect(self, collector, outline):
        collector.expect(outline, self.span, self.trace)


def as_user(rig, collector, *lines):
    code = USER + "".join(f"    {line}\n" for line in lines)
    user = rig.process(sys.executable, "-c", code, env=collector.env | {"FABRIC_REDIS_URL": rig.url})
    assert user.wait() == 0, user.log


def parent_of(request):
    return tuple(request.headers["traceparent"].split("-")[1:3])


def test_one_trace_survives_a_failed_engine_and_two_killed_workers(rig, collector):
    engine = rig.engine()
    workers = {w.name: w for w in (rig.worker(engine, env=collector.env) for _ in range(3))}
    caller = Caller(rig, rig.gateway(env=collector.env))
    engine.inject("status", status=500)
    engine.inject("hold", after=3, times=2)

    stream = caller.ask(stream=True, max_tokens=12, extra_headers={"X-Fabric-Max-Attempts": "4"})
    until(lambda: collector.spans("attempt"))
    killed = []
    for count in (2, 3):
        until(lambda: (stats := engine.stats()).requests == count and stats.held)  # noqa: B023
        killed += [w.name for w in rig.fleet().workers if w.running]
        workers[killed[-1]].kill()
    assert read("".join(c.choices[0].delta.content or "" for c in stream if c.choices)).tokens == 12

    caller.expect(
        collector,
        """
        POST /v1/chat/completions
          chat m
            queue
            attempt
            queue
            attempt
            queue
            attempt
            queue
            attempt
              first token
        """,
    )
    [job], attempts = collector.spans("chat m"), collector.spans("attempt")
    assert [(span.attributes["fabric.outcome"], span.failed) for span in attempts] == [
        ("failed", True),
        ("lost", True),
        ("lost", True),
        ("done", False),
    ]
    [survivor] = workers.keys() - killed
    assert [span.attributes["fabric.worker"] for span in attempts[1:]] == [*killed, survivor]
    assert [parent_of(request) for request in engine.requests()] == [(caller.trace, job.id)] * 4
    assert (job.service, attempts[0].service, job.failed) == ("fabric-gateway", "fabric-worker", False)
    assert job.attributes == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "vllm",
        "gen_ai.request.model": "m",
        "gen_ai.request.stream": True,
        "gen_ai.usage.input_tokens": ANY,  # it depends on how the last engine tokenized the partial answer
        "gen_ai.usage.output_tokens": 12,
        "fabric.job.id": stream.response.headers["X-Fabric-Job-Id"],
        "fabric.attempts": 4,
        "fabric.outcome": "done",
        "fabric.priority": 0,
        "fabric.tenant": "default",
        "fabric.worker": survivor,
    }
    assert SECRET.encode() not in b"".join(collector.exports)


def test_a_gateway_traces_pipelines_and_errors_without_their_words(rig, collector):
    engine = rig.engine()
    rig.worker(engine, env=collector.env)
    flags = ["--pipeline", "p=tests.tracing.served:guarded", "--processes", 2]
    gateway = rig.gateway(*flags, env=collector.env | ROOT | {"OTEL_SERVICE_NAME": "front"})

    unsampled = Caller(rig, gateway, sampled=False)
    unsampled.ask()
    assert parent_of(engine.requests()[-1])[0] == unsampled.trace

    piped = Caller(rig, gateway)
    list(piped.ask("p", stream=True))
    piped.expect(
        collector,
        """
        POST /v1/chat/completions
          invoke_workflow p
            step guard
            step llm
              chat m
                queue
                attempt
                  first token
        """,
    )
    assert collector.spans("step llm")[0].service == "front"

    crashed = Caller(rig, gateway)
    with pytest.raises(openai.InternalServerError):
        crashed.ask("p", f"crash {SECRET}")
    crashed.expect(collector, "POST /v1/chat/completions\n  invoke_workflow p\n    step guard")
    assert all(span.failed for span in collector.spans(trace=crashed.trace))

    refused = Caller(rig, gateway)
    engine.reply(f'{{"error": {{"message": "{SECRET} is too long"}}}}', status=400)
    with pytest.raises(openai.BadRequestError, match=SECRET):
        refused.ask()
    refused.expect(collector, "POST /v1/chat/completions\n  chat m\n    queue\n    attempt")
    served, job, *_ = sorted(collector.spans(trace=refused.trace), key=lambda span: span.service != "front")
    assert (served.attributes["http.response.status_code"], served.failed) == (400, False)
    assert job.attributes["error.type"] == "engine_error"

    assert not collector.spans(trace=unsampled.trace)
    assert SECRET.encode() not in b"".join(collector.exports)


def test_a_gateway_that_does_not_trace_passes_the_callers_trace_on(rig, collector):
    engine = rig.engine()
    rig.worker(engine, env=collector.env)
    caller = Caller(rig, rig.gateway())
    caller.ask()
    caller.expect(collector, "queue\nattempt")
    assert engine.requests()[0].headers["traceparent"] == caller.traceparent


def test_the_sdk_uses_its_processs_provider(rig, collector):
    engine = rig.engine()
    rig.worker(engine, env=collector.env)
    engine.inject("hold", after=2, when="leave")
    as_user(
        rig,
        collector,
        "fabric.embed(['a'])",
        "list(fabric.stream('hi'))",
        "fabric.submit('hi', max_tokens=5).result()",
        "with fabric.stream('leave') as chunks: next(chunks)",
        f"pipeline = fabric.Pipeline().add('out', Url('{engine.url}/v1/embeddings'))",
        "pipeline.run({'model': 'm', 'input': 'a'})",
    )
    collector.expect(
        """
        app
          embeddings m
            queue
            attempt
          chat m
            queue
            attempt
              first token
          chat
            queue
            attempt
              first token
          chat m
            queue
            attempt
              first token
          invoke_workflow pipeline
            step out
        """
    )
    *_, detached, stopped = collector.spans("attempt")
    assert detached.attributes["gen_ai.usage.output_tokens"] == 5
    assert collector.spans("embeddings m")[0].attributes["gen_ai.usage.input_tokens"] > 0
    left = collector.spans("chat m")[-1]
    assert (left.attributes["fabric.outcome"], left.failed) == ("cancelled", False)
    assert (stopped.attributes["fabric.outcome"], stopped.failed) == ("stopped", False)
    [step] = collector.spans("step out")
    assert parent_of(engine.requests()[-1]) == (step.trace, step.id)


def test_a_pair_has_one_wait_and_a_span_for_each_leg(rig, collector):
    for role in ("prefill", "decode"):
        rig.worker(rig.engine(role=role), "--role", role, env=collector.env)
    assert rig.cli("generate", "hi", env=collector.env).returncode == 0
    collector.expect("chat m\n  queue\n  prefill\n  attempt\n    first token")
