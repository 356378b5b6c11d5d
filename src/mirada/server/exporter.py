"""The engine's metrics and the server's own, in Prometheus's text format."""

from collections.abc import Iterator

import prometheus_client
from prometheus_client import core

from mirada.engine import metrics
from mirada.server.guards.queue import Queue
from mirada.server.service import Service

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Exporter:
    def __init__(self, service: Service, queue: Queue) -> None:
        self._service = service
        self._queue = queue
        registry = prometheus_client.CollectorRegistry()
        self._registry = registry
        self._requests = prometheus_client.Counter(
            "http_requests", "HTTP requests that ended.", ("method", "handler", "status"), registry=registry
        )
        self._seconds = prometheus_client.Histogram(
            "http_request_duration_seconds",
            "From a request's headers to the end of its reply.",
            ("method", "handler"),
            registry=registry,
            buckets=metrics.SECONDS[::5],
        )
        prometheus_client.ProcessCollector(registry=registry)
        registry.register(self)

    def count(self, method: str, route: str, status: int, seconds: float) -> None:
        self._requests.labels(method, route, status).inc()
        self._seconds.labels(method, route).observe(seconds)

    def text(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterator[core.Metric]:
        prefix = f"{self._service.server.metrics_prefix}:"
        shared = {"model_name": self._service.names[0], "engine": "0"}
        families: dict[str, core.Metric] = {}
        for metric in self._service.engine.get_metrics():
            name = metric.name.removeprefix(metrics.PREFIX)
            labels = shared | metric.labels
            if name not in families:
                families[name] = core.Metric(prefix + name, metrics.DESCRIPTIONS[name], type(metric).__name__.lower())
            for suffix, more, value in _samples(metric):
                families[name].add_sample(prefix + name + suffix, labels | more, value)
        yield from families.values()
        for unit, quota in (("sequences", self._queue.sequences), ("bytes", self._queue.bytes)):
            family = core.Metric(f"{prefix}queued_{unit}", f"The {unit} of unanswered requests.", "gauge")
            family.add_sample(family.name, shared, quota.used)
            yield family


def _samples(metric: metrics.Metric) -> Iterator[tuple[str, dict[str, str], float]]:
    match metric:
        case metrics.Counter():
            yield "_total", {}, metric.value
        case metrics.Gauge():
            yield "", {}, metric.value
        case metrics.Histogram():
            yield from (("_bucket", {"le": bound}, count) for bound, count in metric.buckets.items())
            yield "_count", {}, metric.count
            yield "_sum", {}, metric.sum
