"""An OpenTelemetry collector on loopback, for the metrics that Airflow sends."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = ExportMetricsServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
        scopes = [scope for resource in request.resource_metrics for scope in resource.scope_metrics]
        for metric in (metric for scope in scopes for metric in scope.metrics):
            for point in metric.gauge.data_points:
                tags = {tag.key: tag.value.string_value for tag in point.attributes}
                self.server.gauges[metric.name, tags.get("task_id")] = point.as_int or point.as_double
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@contextmanager
def metrics_collector():
    """Yield a server with the `environment` that points Airflow at it, and the `gauges` by name and task."""
    with HTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.gauges = {}
        server.environment = {
            "AIRFLOW__METRICS__OTEL_ON": "true",
            "AIRFLOW__METRICS__OTEL_HOST": "127.0.0.1",
            "AIRFLOW__METRICS__OTEL_PORT": str(server.server_port),
        }
        thread = threading.Thread(target=server.serve_forever)
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
