"""An OTLP/HTTP trace receiver, which also implements Langfuse's score ingestion endpoint."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def decode_value(value):
    """Convert an OTLP `AnyValue` to a Python value."""
    match value.WhichOneof("value"):
        case None:
            return None
        case "array_value":
            return [decode_value(item) for item in value.array_value.values]
        case "kvlist_value":
            return decode_attributes(value.kvlist_value.values)
        case field_name:
            return getattr(value, field_name)


def decode_attributes(key_values):
    """Convert a list of OTLP `KeyValue` messages to a dict."""
    return {entry.key: decode_value(entry.value) for entry in key_values}


@dataclass
class ReceivedSpan:
    """A decoded span. Ids are hexadecimal, times are Unix timestamps, and indexing returns an attribute."""

    name: str
    trace_id: str
    id: str
    parent_id: str
    start_time: float
    end_time: float
    error_message: str | None
    attributes: dict
    resource: dict

    def __getitem__(self, name):
        return self.attributes[name]

    def parse_json(self, name):
        """Return the value of an attribute that is a JSON string."""
        return json.loads(self[name])


class Receiver(ThreadingHTTPServer):
    """Records requests, spans and scores, and fails requests as a test configures."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.spans = []
        self.scores = []
        self.requests = []  # the path and the headers of each
        self.received_bytes = b""
        self.response_statuses = []  # for the next requests; later requests succeed
        self.score_statuses = []  # for the next scores in a batch; later scores are accepted
        self.is_rate_limited = lambda path: False

    def find_spans(self, name):
        """Return the spans called `name`, in order of start time."""
        return sorted((span for span in self.spans if span.name == name), key=lambda span: span.start_time)

    def format_tree(self):
        """Return the span names, indented by depth. Assert that no span is a duplicate or an orphan."""
        assert len({span.id for span in self.spans}) == len(self.spans), "a span was sent twice"

        def iterate_lines(trace_id, parent_id, depth):
            for span in sorted(self.spans, key=lambda span: span.start_time):
                if span.parent_id == parent_id and trace_id in (None, span.trace_id):
                    yield "  " * depth + span.name
                    yield from iterate_lines(span.trace_id, span.id, depth + 1)

        lines = list(iterate_lines(None, "", 0))
        assert len(lines) == len(self.spans), f"a parent is missing: {[span.name for span in self.spans]}"
        return lines

    def ingest_scores(self, request):
        """Store each score of a Langfuse batch once, and return the response, which lists the rejected events."""
        response = {"successes": [], "errors": []}
        for event in request["batch"]:
            assert event["type"] == "score-create"
            assert datetime.fromisoformat(event["timestamp"]).tzinfo
            status = self.score_statuses.pop(0) if self.score_statuses else 201
            response["successes" if status == 201 else "errors"].append({"id": event["id"], "status": status})
            if status == 201 and event["body"] not in self.scores:
                self.scores.append(event["body"])
        return response

    def ingest_spans(self, body):
        """Store the spans of a protobuf export request."""
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
            resource = decode_attributes(batch.resource.attributes)
            self.spans += [_decode_span(span, resource) for scope in batch.scope_spans for span in scope.spans]

    def choose_status(self, path):
        """Return the HTTP status for the next request to `path`."""
        if self.is_rate_limited(path):
            return 429
        return self.response_statuses.pop(0) if self.response_statuses else 200


def _decode_span(span, resource):
    return ReceivedSpan(
        name=span.name,
        trace_id=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent_id=span.parent_span_id.hex(),
        start_time=span.start_time_unix_nano / 1e9,
        end_time=span.end_time_unix_nano / 1e9,
        error_message=span.status.message if span.status.code == span.status.STATUS_CODE_ERROR else None,
        attributes=decode_attributes(span.attributes),
        resource=resource,
    )


class _RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append((self.path, self.headers))
        self.server.received_bytes += body

        status = self.server.choose_status(self.path)
        response_body = b""
        if status == 200 and self.headers["Content-Type"] == "application/x-protobuf":
            self.server.ingest_spans(body)
        elif status == 200:
            status = 207
            response_body = json.dumps(self.server.ingest_scores(json.loads(body))).encode()

        self.send_response(status)
        self.send_header("Content-Length", str(len(response_body)))
        if status == 429:
            self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(response_body)

    def log_message(self, *_):
        pass


@contextmanager
def run_receiver():
    """Serve a `Receiver` on a loopback port from a background thread."""
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def receiver():
    """A running `Receiver`."""
    with run_receiver() as server:
        yield server


@pytest.fixture
def collector(receiver, monkeypatch):
    """The receiver as the OTLP endpoint of in-process workers, which export spans with content when they stop."""
    monkeypatch.setenv("PERDURE_TRACE_CONTENT", "true")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    return receiver


async def stop_harness(harness):
    """Stop the harness's worker, which flushes its spans."""
    await harness.__aexit__()
