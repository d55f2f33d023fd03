"""When tracing is on, and what it costs when it is not."""

import sys

import pytest

import fabric
from fabric import tracing
from tests.support import free_port

HIDDEN = "import sys; sys.modules['opentelemetry'] = None; from fabric.cli import main; main()"


def test_off_it_loads_none_of_its_code_and_adds_no_header(rig, collector):
    engine = rig.engine()
    rig.worker(engine)
    # The variables alone turn nothing on in a user's process.
    code = "import fabric, sys; fabric.generate('hi'); assert 'fabric.tracing.spans' not in sys.modules"
    user = rig.process(sys.executable, "-c", code, env=collector.env | {"FABRIC_REDIS_URL": rig.url})
    assert user.wait() == 0, user.log
    assert "traceparent" not in engine.requests()[0].headers


def test_without_the_extra_a_command_says_so_and_works(rig, collector):
    rig.worker(rig.engine())
    command = rig.process(
        sys.executable, "-c", HIDDEN, "generate", "hi", "--redis", rig.url, env=collector.env
    )
    assert command.wait() == 0
    assert command.log.startswith("fabric: Tracing is off: it needs the `otel` extra.\n")


@pytest.mark.parametrize(
    ("name", "value", "warning"),
    [
        ("OTEL_SDK_DISABLED", "True", None),
        ("OTEL_TRACES_EXPORTER", "none", None),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "", None),
        ("OTEL_TRACES_EXPORTER", "zipkin", "http/protobuf"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", "http/protobuf"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "-1", "max_queue_size"),
    ],
)
def test_variables_that_leave_it_off(monkeypatch, caplog, name, value, warning):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv(name, value)
    tracing.start("test")
    assert tracing.tracer() is None
    assert warning in caplog.text if warning else not caplog.text


def test_jobs_go_on_with_the_collector_down_and_a_worker_still_exits(rig):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    env |= {"OTEL_EXPORTER_OTLP_TIMEOUT": "1", "OTEL_BSP_SCHEDULE_DELAY": "20"}
    worker = rig.worker(rig.engine(), env=env)
    assert rig.cli("generate", "hi", env=env).returncode == 0
    worker.until(lambda: "Failed to export" in worker.log)
    with fabric.Client(rig.url) as client:
        assert client.generate("hi").attempts == 1
    worker.terminate()
    assert worker.wait() == 0
    assert "Traceback" not in worker.log
