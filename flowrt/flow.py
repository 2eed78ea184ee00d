"""The Python API: load a flow, then index, search or map through it."""

from __future__ import annotations

import contextlib
import os
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby
from pathlib import Path
from queue import SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

from flowrt.batch import Batch
from flowrt.document import DEFAULT_COLLECTION, Document, as_document, weigh
from flowrt.errors import DocumentError, RunError, UsageError
from flowrt.query import Query, names_stored_document
from flowrt.routing.lane import PodStats
from flowrt.routing.plan import Plan
from flowrt.routing.window import Window
from flowrt.runtime.binding import Binding
from flowrt.runtime.gateway import Gateway
from flowrt.runtime.index_run import Report, Runs
from flowrt.runtime.launcher import Launcher, LocalLauncher
from flowrt.runtime.mapping import map_through
from flowrt.runtime.planner import Operation, Planner, call_every_shard, prefetch_of
from flowrt.runtime.searches import Search
from flowrt.runtime.streams import OrderedStream, in_requests
from flowrt.runtime.trace import is_tracing
from flowrt.runtime.writer import Writer
from flowrt.runtime.writes import Write, afresh
from flowrt.sources import fetching, runs
from flowrt.sources.inputs import Input, resolve_inputs
from flowrt.sources.reading import Reading
from flowrt.spec.loader import load_spec
from flowrt.spec.model import FlowSpec
from flowrt.store.ledger import Ledger
from flowrt.store.succession import current
from flowrt.store.timeline import ReadPoints

if TYPE_CHECKING:
    import pyarrow as pa

    from flowrt.analytics.facets import Facets
    from flowrt.analytics.session import Session

StrPath = str | os.PathLike[str]


class Flow:
    """Use it in a `with` block, which starts its workers and stops them again.

    A `lazy` flow starts each worker, and opens the workspace, only once something needs it.
    """

    def __init__(
        self,
        spec: FlowSpec,
        workspace: StrPath = "workspace",
        *,
        lazy: bool = False,
        launcher: Callable[[], Launcher] | None = None,
    ) -> None:
        self.spec = spec
        self.workspace = current(Path(workspace)).resolve()
        self._lazy, self._make_launcher = lazy, launcher or self._launcher
        self._binding = Binding(spec, self.workspace)
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._gateway: Gateway | None = None
        self._writer: Writer | None = None
        self._points: ReadPoints | None = None
        self._analytics: Session | None = None
        self._has_vectors_to_reuse = self._needs_upkeep = False
        self._plan = cache(self._make_plan)
        self._prefetch = cache(lambda: prefetch_of(self.spec, self._binding.pools))

    @classmethod
    def load(
        cls,
        path: StrPath,
        workspace: StrPath = "workspace",
        variables: Mapping[str, object] | None = None,
        *,
        lazy: bool = False,
        ray: str | None = None,
    ) -> Self:
        """Raises FlowError, which lists every mistake in the file. `ray` is a cluster's address."""
        return cls(load_spec(path, variables, ray=ray), workspace, lazy=lazy)

    def _launcher(self) -> Launcher:
        if not self._binding.cluster:
            return LocalLauncher()
        from flowrt.cluster.launcher import RayLauncher

        return RayLauncher(self._binding)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._open()
            if not self._lazy:
                self.start()
            on_failure.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> None:
        self._pid = os.getpid()
        deployments = self._binding.deployments() | fetching.deployments(self.spec, self.workspace)
        budget, launcher = self.spec.options.prefetch_bytes, self._make_launcher()
        self._gateway = Gateway(deployments, launcher, budget, self._binding.note_embedding)

    def start(self, wait: bool = True) -> None:
        """Open the workspace and start every pod."""
        with self._lock:
            if self._binding.writers:
                self._binding.open_for_writing()
            self._binding.open_for_reading()
        self.gateway.start(list(self._binding.pools))
        if wait:
            self.gateway.wait_ready(list(self._binding.pools))

    def close(self) -> None:
        if os.getpid() != self._pid:
            # A forked child shares the parent's files, and must leave them alone.
            return
        with self._lock, contextlib.ExitStack() as closing:
            # In reverse: the gateway finishes every request before the writer goes.
            closing.callback(self._binding.close)
            for part in (self._points, self._writer, self._gateway, self._analytics):
                if part:
                    closing.callback(part.close)
            self._points = self._writer = self._gateway = self._analytics = None

    @property
    def gateway(self) -> Gateway:
        if self._gateway is None:
            raise UsageError("this flow is not running; use it in a `with` block")
        return self._gateway

    @property
    def is_ready(self) -> bool:
        return self.gateway.is_ready(list(self._binding.pools))

    @property
    def stats(self) -> dict[str, PodStats]:
        """Live counters by pod, since the flow started."""
        return {name: self.gateway.core.stats[name] for name in self._binding.pools}

    @property
    def shape(self) -> str:
        """A hash of all that decides what becomes of a document."""
        return self._binding.shape

    def window(self) -> Window:
        return Window(self._prefetch(), self.spec.options.prefetch_bytes)

    def _make_plan(self, operation: Operation, look_up: bool = False, route: str = "") -> Plan:
        pools, away = self._binding.pools, self._binding.away
        return Planner(self.spec, pools, operation, look_up, route, away).plan()

    # Writing

    @property
    def writer(self) -> Writer:
        with self._lock:
            if self._writer is None:
                gateway = self.gateway
                self._binding.open_for_writing()
                ledger = Ledger(self.workspace, write=True)
                self._binding.callback(ledger.close)
                self._has_vectors_to_reuse = not ledger.is_empty()
                self._writer = Writer(ledger, gateway, self._write_plan, self.shape, self.spec)
            return self._writer

    def _write_plan(self, operation: Operation, redo: bool, route: str) -> Plan | None:
        writers = self._binding.writers
        if operation == "index" and writers and not any(pod.takes(route) for pod in writers):
            return None
        return self._plan(operation, self._has_vectors_to_reuse and not redo, route)

    def index(
        self, docs: Iterable[Document], request_size: int | None = None, *, redo: bool = False
    ) -> Report:
        """Pulls from `docs` as replies return. A failed document is counted, and stops nothing."""
        return self.write(map(Write, map(as_document, docs)), request_size, redo=redo)

    def delete(self, ids: Iterable[str], collection: str = DEFAULT_COLLECTION) -> Report:
        ids = [ids] if isinstance(ids, str) else ids
        return self.write(Write(Document(id=id, collection=collection), "delete") for id in ids)

    def write(
        self,
        writes: Iterable[Write],
        request_size: int | None = None,
        *,
        redo: bool = False,
        report: Report | None = None,
    ) -> Report:
        """Apply a mix of writes and deletes. Pass a `report` to watch it fill."""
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
        """Around a run of writes: it ends with the upkeep, and with the report's figures."""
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
        """For a caller of `writer`: later writes look for vectors that are already stored."""
        self._has_vectors_to_reuse = self._needs_upkeep = True

    def finish(self) -> None:
        """Purge and index what has been written, so that the next reader has nothing to build."""
        if not self._needs_upkeep:
            return
        self._needs_upkeep = False
        pools = [self._binding.pools[pod.name] for pod in self._binding.indexers]
        stream = OrderedStream(
            self.gateway, call_every_shard(pools, "finish"), self.window(), False
        )
        for request in stream.run([Batch.of([Document()])]):
            for outcome in request.outcomes.values():
                raise RunError(f"{outcome.pod} cannot compact its data: {outcome.reason}")

    # Inputs

    def inputs(self, given: Sequence[str] = (), **settings: Any) -> list[Input]:
        """Sources as `flowrt index` takes them or, with none, the flow's own `inputs`.

        `settings` are keys of an input, such as `text_fields`, and hold for all of them.
        """
        return resolve_inputs(given, self.spec.inputs, settings)

    def read(
        self, inputs: Sequence[str] = (), *, limit: int | None = None, **settings: Any
    ) -> Reading:
        """A write for every document of some inputs."""
        return Reading(self, self.inputs(inputs, **settings), limit)

    def sync(
        self,
        inputs: Sequence[str] = (),
        *,
        limit: int | None = None,
        redo: bool = False,
        allow_mass_delete: bool = False,
        report: Report | None = None,
        on_start: Callable[[Reading], None] = lambda reading: None,
        **settings: Any,
    ) -> Report:
        """Index what has changed in some inputs, and delete what has left them."""
        order = runs.Order(self.inputs(inputs, **settings), limit, redo, allow_mass_delete)
        return runs.sync(self, order, report or Report(), on_start)

    def retry(self, report: Report | None = None) -> Report:
        """Run the failed documents again, in the waves of their inputs."""
        return runs.retry(self, report or Report())

    def preview(
        self,
        inputs: Sequence[str] = (),
        *,
        limit: int | None = None,
        redo: bool = False,
        allow_mass_delete: bool = False,
        **settings: Any,
    ) -> contextlib.AbstractContextManager[runs.Preview]:
        """A sync that writes nothing, and the changes that it would make."""
        order = runs.Order(self.inputs(inputs, **settings), limit, redo, allow_mass_delete)
        return runs.preview(self, order)

    # Reading

    def search(self, docs: Iterable[Document | str], **options: Any) -> list[Document]:
        """Returns each query with its `matches`. The options are the fields of Query."""
        query = Query.checked(**options)
        docs = [docs] if isinstance(docs, str | Document) else docs
        queries = (Document(text=doc) if isinstance(doc, str) else as_document(doc) for doc in docs)
        answers: list[Document] = []
        done: SimpleQueue[Search] = SimpleQueue()
        size, each = self._request_size(None), query.weight
        for group, _ in in_requests(queries, size, lambda: 1 << 24, lambda d: weigh(d) + each):
            self.submit_search(group, query, done.put)
            answers += done.get().answers()
        return answers

    def submit_search(
        self,
        docs: Sequence[Document],
        query: Query,
        on_done: Callable[[Search], None],
        trace: bool = False,
        commit: int | None = None,
    ) -> Search:
        """Start a search without waiting for it: at a `commit` that is pinned, or the latest."""
        gateway = self.gateway
        if self._points is None and self._binding.indexers:
            with self._lock:
                self._binding.open_for_reading()
                self._points = self._points or ReadPoints(self.workspace)
        look_up = query.retrieval != "dense" or any(map(names_stored_document, docs))
        plan = self._plan("search", look_up)
        return Search(gateway, plan, self._points, docs, query, on_done, trace, commit)

    def _matches(self, doc: Document, query: Query, commit: int) -> list[Document]:
        done: SimpleQueue[Search] = SimpleQueue()
        self.submit_search([doc], query, done.put, commit=commit)
        return done.get().answers()[0].matches

    @property
    def analytics(self) -> Session:
        from flowrt.analytics.indexer import TableIndexer
        from flowrt.analytics.session import Session, Workers

        with self._lock:
            if self._analytics is None:
                self._binding.open_for_reading()
                pods = self._binding.indexers
                names = [
                    p.name for p in pods if p.executor and issubclass(p.executor.cls, TableIndexer)
                ]
                pools = {name: self._binding.pools[name] for name in names}
                workers = Workers(self.gateway, pools, self._matches)
                self._analytics = Session(self.spec.sql, self.workspace, workers)
            return self._analytics

    def sql(self, query: str, tables: Mapping[str, StrPath] | None = None) -> pa.Table:
        """The whole result. `analytics.query(query).reading()` streams it."""
        with self.analytics.query(query, tables).reading() as reader:
            return reader.read_all()

    def facets(
        self, doc: Document | str, tags: Sequence[str], size: int = 10, **options: Any
    ) -> Facets:
        """The commonest values of some tags among a search's matches, with their counts."""
        doc = Document(text=doc) if isinstance(doc, str) else as_document(doc)
        with self.analytics.shards().pinned() as commit:
            return self.analytics.facets(doc, Query.checked(**options), commit, tags, size)

    def map(
        self,
        docs: Iterable[Document],
        request_size: int | None = None,
        *,
        on_failure: Callable[[DocumentError], None] | None = None,
    ) -> Iterator[Document]:
        """Streams documents through the stateless pods, and yields them in order.

        A failed document raises DocumentError in its turn, unless `on_failure` takes it.
        """
        size, routed = self._request_size(request_size), self.spec.routed
        groups = groupby(docs, lambda doc: doc.collection if doc.collection in routed else "")
        for route, run in groups if routed else [("", iter(docs))]:
            plan = self._plan("map", False, route)
            stream = OrderedStream(self.gateway, plan, self.window(), is_tracing())
            yield from map_through(stream, run, size, on_failure)

    def _request_size(self, given: int | None) -> int:
        if given is not None and given < 1:
            raise UsageError("`request_size` must be at least 1")
        return given or self.spec.options.request_size
