"""/health, /ready, /metrics, /api/graph, and the log of requests."""

import logging
from collections.abc import Iterator
from dataclasses import asdict
from functools import cache
from time import monotonic
from typing import Any

import prometheus_client as prometheus
from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import Scope

from flowrt.server.access import caller
from flowrt.server.service import Served, Service
from flowrt.server.wire import RETRY_SOON, Json, Refusal

log = logging.getLogger("flowrt.http")

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_POD_GAUGES = {
    "workers": "Workers that the pod should have.",
    "ready": "Workers that take tasks.",
    "queued": "Documents that wait for a worker.",
    "running": "Documents that a worker holds.",
}
_POD_COUNTERS = {
    "done": "Documents that the pod passed on.",
    "failed": "Documents that failed in the pod.",
    "dropped": "Documents that the pod dropped.",
    "retried": "Documents that were tried again.",
    "restarts": "Workers that were replaced.",
    "busy_seconds": "Time spent in the executor, over all workers.",
}


class Metrics(Collector):
    """Pods keep their own counts, which are read only when somebody asks."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self.registry = prometheus.CollectorRegistry()
        self.registry.register(self)
        prometheus.ProcessCollector(registry=self.registry)
        seconds = prometheus.Histogram(
            "flowrt_http_request_seconds",
            "Time from a request's arrival to its answer.",
            ["route", "status"],
            buckets=_BUCKETS,
            registry=self.registry,
        )
        self._seconds = cache(seconds.labels)

    def observe(self, scope: Scope, status: int, seconds: float) -> None:
        # The route and not the path, so that no client can add labels.
        self._seconds(getattr(scope.get("route"), "path", "other"), status).observe(seconds)
        if log.isEnabledFor(logging.INFO):
            fields = {
                "method": scope["method"],
                "path": scope["path"][:200],
                "status": status,
                "ms": round(seconds * 1e3, 2),
                "client": scope["client"] and scope["client"][0],
                "token": getattr(scope.get("auth"), "name", ""),
            }
            log.info("%(method)s %(path)r %(status)d in %(ms).1f ms", fields)

    def collect(self) -> Iterator[Metric]:
        flows = self._service.flows
        for name, meaning in (_POD_GAUGES | _POD_COUNTERS).items():
            kind = GaugeMetricFamily if name in _POD_GAUGES else CounterMetricFamily
            family = kind(f"flowrt_pod_{name}", meaning, labels=["flow", "pod"])
            for flow, served in flows.items():
                for pod, stats in served.flow.stats.items():
                    family.add_metric([flow, pod], getattr(stats, name))
            yield family
        held = GaugeMetricFamily("flowrt_requests", "Requests held.", labels=["flow", "state"])
        for flow, served in flows.items():
            held.add_metric([flow, "running"], served.window.requests)
            held.add_metric([flow, "waiting"], served.waiting)
        yield held


def add_routes(router: APIRouter, service: Service, metrics: Metrics) -> None:
    @router.get("/health")
    async def health() -> dict[str, bool]:
        """Whether the server answers at all."""
        return {"ok": True}

    @router.get("/ready")
    async def ready() -> dict[str, bool]:
        """Whether every worker has started. Until then the status is 503."""
        if not service.is_ready:
            raise Refusal(503, "some workers are still starting", headers=RETRY_SOON)
        return {"ready": True}

    @router.get("/metrics", response_class=PlainTextResponse)
    async def scrape(request: Request) -> Response:
        """Prometheus metrics, per pod and per route."""
        caller(request).require_everything()
        text = prometheus.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_PLAIN_0_0_4)

    @router.get("/api/graph")
    async def graph(request: Request) -> Response:
        """Each flow's pods and edges, with their counts so far."""
        caller(request).require_everything()
        flows = [_graph(name, served) for name, served in service.flows.items()]
        return Json({"clock": monotonic(), "flows": flows})


def _graph(name: str, served: Served) -> dict[str, Any]:
    spec, stats = served.flow.spec, served.flow.stats
    pods = [
        {
            "name": pod.name,
            "needs": pod.needs,
            "uses": pod.executor.recipe.name if pod.executor else "join",
            "stats": asdict(stats[pod.name]) if pod.name in stats else None,
        }
        for pod in spec.pods
    ]
    return {
        "name": name,
        "file": spec.path.name,
        "running": served.window.requests,
        "waiting": served.waiting,
        "prefetch": served.window.max_requests,
        "pods": pods,
    }
