"""Whether this process traces. OpenTelemetry is imported only if it does."""

import logging
import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fabric.tracing.spans import Tracer

log = logging.getLogger(__name__)

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_PROTOCOLS = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")


def tracer() -> "Tracer | None":
    """None until the process has a tracer provider, whether its own or from `start`. Call it once."""
    # OpenTelemetry's API may be loaded with tracing off, since redis-py imports it wherever it is installed.
    api = sys.modules.get("opentelemetry.trace")
    if not api or isinstance(api.get_tracer_provider(), api.ProxyTracerProvider):
        return None
    from fabric.tracing.spans import Tracer

    return Tracer()


def start(service: str) -> None:
    """Exports spans if the OTEL_* variables ask for that. Only for the fabric's own processes.

    A mistake in them is a warning, since they are often set for a whole cluster.
    """
    exporters = _setting("OTEL_TRACES_EXPORTER") or ("otlp" if _setting(*_ENDPOINTS) else "none")
    if exporters == "none" or _setting("OTEL_SDK_DISABLED") == "true" or tracer():
        return
    try:
        if "otlp" not in exporters or _setting(*_PROTOCOLS) not in ("", "http/protobuf"):
            raise ValueError("the only exporter is otlp, over http/protobuf")
        _export(service)
    except ImportError:
        log.warning("fabric: Tracing is off: it needs the `otel` extra.")
    except ValueError as error:
        log.warning("fabric: Tracing is off: %s. Check the OTEL_* variables.", str(error).rstrip("."))


def _setting(*names: str) -> str:
    """The first of these variables that is set."""
    return next(filter(None, (os.environ.get(name, "").strip().lower() for name in names)), "")


def _export(service: str) -> None:
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create({"service.name": service}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource)  # which sends what is left when the process exits
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
