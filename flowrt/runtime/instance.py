"""A flow while it runs: its gateway, and the writer and the readers that it opens on demand."""

import contextlib
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby
from queue import SimpleQueue
from time import monotonic

from flowrt.batch import Batch
from flowrt.document import Document, weigh
from flowrt.errors import DocumentError, RunError, UsageError
from flowrt.query import Query, names_stored_document
from flowrt.routing.lane import PodStats
from flowrt.routing.plan import Plan
from flowrt.routing.window import Window
from flowrt.runtime.binding import Binding
from flowrt.runtime.gateway import Deployment, Gateway
from flowrt.runtime.index_run import Report, Runs
from flowrt.runtime.launcher import Launcher, LocalLauncher, MakeLauncher, named_launcher
from flowrt.runtime.mapping import map_through
from flowrt.runtime.planner import Operation, Planner, call_every_shard, prefetch_of
from flowrt.runtime.searches import Search
from flowrt.runtime.streams import OrderedStream, in_requests
from flowrt.runtime.trace import is_tracing
from flowrt.runtime.writer import Writer
from flowrt.runtime.writes import Write, afresh
from flowrt.store.ledger import Ledger
from flowrt.store.timeline import ReadPoints

_QUERY_BYTES = 1 << 24


def _launcher(binding: Binding, given: MakeLauncher | None) -> Launcher:
    if binding.cluster and not given:
        from flowrt.cluster.launcher import RayLauncher

        return RayLauncher(binding)
    return (given or named_launcher() or LocalLauncher)()


class Instance:
    """`readers` are workers beside those of the flow's pods."""

    def __init__(
        self, binding: Binding, readers: Mapping[str, Deployment], launcher: MakeLauncher | None
    ) -> None:
        self.spec, self._binding = binding.spec, binding
        self._lock = threading.RLock()
        self._writer: Writer | None = None
        self._points: ReadPoints | None = None
        self._has_vectors_to_reuse = self._needs_upkeep = False
        self._plan = cache(self._make_plan)
        self._prefetch = prefetch_of(self.spec, binding.pools)
        deployments, budget = {**binding.deployments(), **readers}, self.spec.options.prefetch_bytes
        self._gateway: Gateway | None = Gateway(
            deployments, _launcher(binding, launcher), budget, binding.note_embedding
        )

    def start(self, wait: bool) -> None:
        with self._lock:
            gateway = self.gateway
            if self._binding.writers:
                self._binding.open_for_writing()
            self._binding.open_for_reading()
        gateway.start(list(self._binding.pools))
        if wait:
            gateway.wait_ready(list(self._binding.pools))

    def close(self) -> None:
        with self._lock, contextlib.ExitStack() as closing:
            # In reverse: the gateway finishes every request before the writer goes.
            for part in (self._binding, self._points, self._writer, self._gateway):
                if part:
                    closing.callback(part.close)
            self._points = self._writer = self._gateway = None

    @property
    def gateway(self) -> Gateway:
        if self._gateway is None:
            raise UsageError("this flow has stopped; use it inside its `with` block")
        return self._gateway

    @property
    def stats(self) -> dict[str, PodStats]:
        return {name: self.gateway.core.stats[name] for name in self._binding.pools}

    def window(self) -> Window:
        return Window(self._prefetch, self.spec.options.prefetch_bytes)

    def _make_plan(self, operation: Operation, look_up: bool = False, route: str = "") -> Plan:
        pools, away = self._binding.pools, self._binding.away
        return Planner(self.spec, pools, operation, look_up, route, away).plan()

    def _request_size(self, given: int | None) -> int:
        if given is not None and given < 1:
            raise UsageError("`request_size` must be at least 1")
        return given or self.spec.options.request_size

    # Writing

    @property
    def writer(self) -> Writer:
        with self._lock:
            if self._writer is None:
                gateway, binding = self.gateway, self._binding
                binding.open_for_writing()
                ledger = Ledger(binding.workspace, write=True)
                binding.callback(ledger.close)
                self._has_vectors_to_reuse = not ledger.is_empty()
                self._writer = Writer(ledger, gateway, self._write_plan, binding.shape, self.spec)
            return self._writer

    def _write_plan(self, operation: Operation, redo: bool, route: str) -> Plan | None:
        writers = self._binding.writers
        if operation == "index" and writers and not any(pod.takes(route) for pod in writers):
            return None
        return self._plan(operation, self._has_vectors_to_reuse and not redo, route)

    def write(
        self, writes: Iterable[Write], request_size: int | None, redo: bool, report: Report | None
    ) -> Report:
        report = report or Report()
        with self.reporting(report):
            if redo:
                run = uuid.uuid4().bytes
                writes = (afresh(write, run) for write in writes)
            driver = Runs(self.writer, report, redo)
            steps = driver.new(self.window()).steps(writes, self._request_size(request_size))
            driver.drive(iter([steps]))
        return report

    @contextlib.contextmanager
    def reporting(self, report: Report) -> Iterator[None]:
        started, report.pods = monotonic(), self.stats
        try:
            yield
            if report.indexed or report.deleted or report.dropped or report.failed:
                self.note_written()
                self.finish()
        finally:
            report.seconds = monotonic() - started
            report.pods = {name: replace(stats) for name, stats in report.pods.items()}

    def note_written(self) -> None:
        self._has_vectors_to_reuse = self._needs_upkeep = True

    def finish(self) -> None:
        if not self._needs_upkeep:
            return
        self._needs_upkeep = False
        pools = [self._binding.pools[pod.name] for pod in self._binding.indexers]
        plan = call_every_shard(pools, "finish")
        stream = OrderedStream(self.gateway, plan, self.window(), False)
        for request in stream.run([Batch.of([Document()])]):
            for outcome in request.outcomes.values():
                raise RunError(f"{outcome.pod} cannot compact its data: {outcome.reason}")

    # Reading

    def open_for_reading(self) -> ReadPoints | None:
        """None if the flow has no indexer."""
        if self._points is None and self._binding.indexers:
            with self._lock:
                # Nothing would release a lock that a stopped flow took.
                _ = self.gateway
                self._binding.open_for_reading()
                self._points = self._points or ReadPoints(self._binding.workspace)
        return self._points

    def submit_search(
        self,
        docs: Sequence[Document],
        query: Query,
        on_done: Callable[[Search], None],
        trace: bool = False,
        commit: int | None = None,
    ) -> Search:
        gateway, points = self.gateway, self.open_for_reading()
        look_up = query.retrieval != "dense" or any(map(names_stored_document, docs))
        plan = self._plan("search", look_up)
        return Search(gateway, plan, points, docs, query, on_done, trace, commit)

    def search(
        self, docs: Iterable[Document], query: Query, commit: int | None = None
    ) -> list[Document]:
        answers: list[Document] = []
        done: SimpleQueue[Search] = SimpleQueue()
        size, each = self._request_size(None), query.weight
        for group, _ in in_requests(docs, size, lambda: _QUERY_BYTES, lambda d: weigh(d) + each):
            self.submit_search(group, query, done.put, commit=commit)
            answers += done.get().answers()
        return answers

    def matches(self, doc: Document, query: Query, commit: int) -> list[Document]:
        return self.search([doc], query, commit)[0].matches

    def map(
        self,
        docs: Iterable[Document],
        request_size: int | None,
        on_failure: Callable[[DocumentError], None] | None,
    ) -> Iterator[Document]:
        size, routed = self._request_size(request_size), self.spec.routed
        groups = groupby(docs, lambda doc: doc.collection if doc.collection in routed else "")
        for route, run in groups if routed else [("", iter(docs))]:
            plan = self._plan("map", False, route)
            stream = OrderedStream(self.gateway, plan, self.window(), is_tracing())
            yield from map_through(stream, run, size, on_failure)
