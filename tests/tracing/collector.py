"""Receives OTLP over HTTP, as an OpenTelemetry Collector does."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from tests.support import free_port, until


class Span(NamedTuple):
    service: str
    name: str
    trace: str
    id: str
    parent: str
    start: int
    end: int
    failed: bool
    attributes: dict


class Collector:
    def __init__(self):
        self.exports = exports = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                exports.append(self.rfile.read(int(self.headers["Content-Length"])))
                self.send_response(200 if self.path == "/v1/traces" else 404)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", free_port()), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        self.env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self._server.server_port}",
            "OTEL_BSP_SCHEDULE_DELAY": "20",
        }

    def spans(self, name=None, trace=None):
        """Those received so far, in the order in which they began."""
        found = [
            Span(
                _plain(process.resource.attributes)["service.name"],
                span.name,
                span.trace_id.hex(),
                span.span_id.hex(),
                span.parent_span_id.hex(),
                span.start_time_unix_nano,
                span.end_time_unix_nano,
                span.status.code == Status.STATUS_CODE_ERROR,
                _plain(span.attributes),
            )
            for export in list(self.exports)
            for process in ExportTraceServiceRequest.FromString(export).resource_spans
            for scope in process.scope_spans
            for span in scope.spans
        ]
        wanted = (span for span in found if name in (None, span.name) and trace in (None, span.trace))
        return sorted(wanted, key=lambda span: span.start)

    def expect(self, outline, parent="", trace=None):
        """Waits until the spans are exactly this tree: names, indented under their parents."""
        lines = [line for line in outline.splitlines() if line.strip()]
        margin = len(lines[0]) - len(lines[0].lstrip())
        until(lambda: len(self.spans(trace=trace)) >= len(lines))
        spans = self.spans(trace=trace)
        assert len({span.trace for span in spans}) == 1
        assert len(spans) == len(lines)
        assert list(_outline(spans, parent, "")) == [line[margin:] for line in lines]

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def _outline(spans, parent, indent):
    for span in spans:
        if span.parent == parent:
            yield indent + span.name
            yield from _outline(spans, span.id, indent + "  ")


def _plain(attributes):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in attributes}
