"""The Python API: load a flow, then index, search or map through it.

The rest of flowrt is imported on first use, so that the fork server can import beside it.
"""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from flowrt.document import DEFAULT_COLLECTION, Document, Key, as_document
from flowrt.errors import DocumentError, UsageError
from flowrt.query import Query
from flowrt.runtime import fork_client

if TYPE_CHECKING:
    import pyarrow as pa

    from flowrt.analytics.facets import Facets
    from flowrt.analytics.session import Session
    from flowrt.routing.lane import PodStats
    from flowrt.routing.window import Window
    from flowrt.runtime.gateway import Gateway
    from flowrt.runtime.index_run import Report
    from flowrt.runtime.instance import Instance
    from flowrt.runtime.launcher import MakeLauncher
    from flowrt.runtime.searches import Search
    from flowrt.runtime.writer import Writer
    from flowrt.runtime.writes import Write
    from flowrt.sources.inputs import Input
    from flowrt.sources.reading import Reading
    from flowrt.sources.runs import Preview
    from flowrt.spec.model import FlowSpec

log = logging.getLogger("flowrt")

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
        launcher: MakeLauncher | None = None,
    ) -> None:
        from flowrt.runtime.binding import Binding
        from flowrt.store.hints import TagHints
        from flowrt.store.succession import current

        self.spec, self._lazy, self._launcher = spec, lazy, launcher
        self.workspace = current(Path(workspace)).resolve()
        self.hints = TagHints(self.workspace)
        self._binding = Binding(spec, self.workspace)
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._instance: Instance | None = None
        self._analytics: Session | None = None
        self._discard_early_server: Callable[[], object] = lambda: None
        # A program that repeats a search gets its hint once.
        self._note = lru_cache(partial(log.warning, "note: %s"))

    @classmethod
    def load(
        cls,
        path: StrPath,
        workspace: StrPath = "workspace",
        variables: Mapping[str, object] | None = None,
        *,
        lazy: bool = False,
        ray: str | None = None,
        launcher: MakeLauncher | None = None,
    ) -> Self:
        """Raises FlowError, which lists every mistake in the file. `ray` is a cluster's address."""
        discard = fork_client.start_early()
        try:
            from flowrt.spec.loader import load_spec

            flow = cls(load_spec(path, variables, ray=ray), workspace, lazy=lazy, launcher=launcher)
        except BaseException:
            discard()
            raise
        # A finalizer, in case it is neither entered nor closed.
        flow._discard_early_server = weakref.finalize(flow, discard)
        return flow

    def __enter__(self) -> Self:
        from flowrt.runtime.instance import Instance
        from flowrt.sources import fetching

        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._pid, readers = os.getpid(), fetching.deployments(self.spec, self.workspace)
            self._instance = Instance(self._binding, readers, self._launcher)
            # A launcher of another kind has not taken it.
            self._discard_early_server()
            if not self._lazy:
                self.start()
            on_failure.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self, wait: bool = True) -> None:
        """Open the workspace and start every pod."""
        self._running.start(wait)

    def close(self) -> None:
        if os.getpid() != self._pid:
            # A forked child shares the parent's files, and must leave them alone.
            return
        self._discard_early_server()
        with self._lock, contextlib.ExitStack() as closing:
            for part in (self._instance, self._analytics):
                if part:
                    closing.callback(part.close)
            self._analytics = None

    @property
    def _running(self) -> Instance:
        if self._instance is None:
            raise UsageError("this flow is not running; use it in a `with` block")
        return self._instance

    @property
    def gateway(self) -> Gateway:
        return self._running.gateway

    @property
    def is_ready(self) -> bool:
        return self.gateway.is_ready(list(self._binding.pools))

    @property
    def stats(self) -> dict[str, PodStats]:
        """Live counters by pod, since the flow started."""
        return self._running.stats

    @property
    def shape(self) -> str:
        """A hash of all that decides what becomes of a document."""
        return self._binding.shape

    def window(self) -> Window:
        return self._running.window()

    # Writing

    def index(
        self, docs: Iterable[Document], request_size: int | None = None, *, redo: bool = False
    ) -> Report:
        """Pulls from `docs` as replies return. A failed document is counted, and stops nothing."""
        from flowrt.runtime.writes import Write

        return self.write(map(Write, map(as_document, docs)), request_size, redo=redo)

    def delete(
        self,
        ids: Iterable[str] | None = None,
        collection: str | None = None,
        *,
        filter: Mapping[str, Any] | None = None,
    ) -> Report:
        """With no `collection`, `ids` are in the default one, and a `filter` covers all."""
        from flowrt.runtime.writes import Write
        from flowrt.store.catalog import keys_to_delete

        keys: Iterable[Key]
        if ids is not None and filter is None:
            ids = [ids] if isinstance(ids, str) else ids
            keys = ((collection or DEFAULT_COLLECTION, id) for id in ids)
        elif filter is not None and ids is None:
            # This locks the workspace, so no other process writes between choosing and deleting.
            _ = self.writer
            keys = keys_to_delete(self.workspace, filter, collection)
            for hint in self.hints.about_filter(dict(filter)):
                self._note(hint.message)
        else:
            raise UsageError("name the documents to delete either by `ids` or by `filter`")
        return self.write(Write(Document(collection=name, id=id), "delete") for name, id in keys)

    def write(
        self,
        writes: Iterable[Write],
        request_size: int | None = None,
        *,
        redo: bool = False,
        report: Report | None = None,
    ) -> Report:
        """Apply a mix of writes and deletes. Pass a `report` to watch it fill."""
        return self._running.write(writes, request_size, redo, report)

    @property
    def writer(self) -> Writer:
        """Creates and locks the workspace on first use."""
        return self._running.writer

    def reporting(self, report: Report) -> contextlib.AbstractContextManager[None]:
        """Around a run of writes: it ends with the upkeep, and with the report's figures."""
        return self._running.reporting(report)

    def note_written(self) -> None:
        """For a caller of `writer`: later writes look for vectors that are already stored."""
        self._running.note_written()

    def finish(self) -> None:
        """Purge and index what has been written, so that the next reader has nothing to build."""
        self._running.finish()

    # Inputs

    def inputs(self, given: Sequence[str] = (), **settings: Any) -> list[Input]:
        """Sources as `flowrt index` takes them or, with none, the flow's own `inputs`.

        `settings` are keys of an input, such as `text_fields`, and hold for all of them.
        """
        from flowrt.sources.inputs import resolve_inputs

        return resolve_inputs(given, self.spec.inputs, settings)

    def read(
        self, inputs: Sequence[str] = (), *, limit: int | None = None, **settings: Any
    ) -> Reading:
        """A write for every document of some inputs."""
        from flowrt.sources.reading import Reading
        from flowrt.sources.survey import Order

        return Reading(self, Order(self.inputs(inputs, **settings), limit))

    def sync(
        self,
        inputs: Sequence[str] = (),
        *,
        limit: int | None = None,
        redo: bool = False,
        allow_mass_delete: bool = False,
        changed: frozenset[str] = frozenset(),
        report: Report | None = None,
        on_start: Callable[[Reading], None] = lambda reading: None,
        **settings: Any,
    ) -> Report:
        """Index what has changed in some inputs, and delete what has left them."""
        from flowrt.runtime.index_run import Report
        from flowrt.sources import runs

        order = runs.Order(self.inputs(inputs, **settings), limit, redo, allow_mass_delete, changed)
        return runs.sync(self, order, report or Report(), on_start)

    def retry(self, report: Report | None = None) -> Report:
        """Run the failed documents again, in the waves of their inputs."""
        from flowrt.runtime.index_run import Report
        from flowrt.sources import runs

        return runs.retry(self, report or Report())

    def preview(
        self,
        inputs: Sequence[str] = (),
        *,
        limit: int | None = None,
        redo: bool = False,
        allow_mass_delete: bool = False,
        **settings: Any,
    ) -> contextlib.AbstractContextManager[Preview]:
        """A sync that writes nothing, and the changes that it would make."""
        from flowrt.sources import runs

        order = runs.Order(self.inputs(inputs, **settings), limit, redo, allow_mass_delete)
        return runs.preview(self, order)

    # Reading

    def search(self, docs: Iterable[Document | str], **options: Any) -> list[Document]:
        """Returns each query with its `matches`. The options are the fields of Query."""
        query = Query.checked(**options)
        docs = [docs] if isinstance(docs, str | Document) else docs
        answers = self._running.search(map(_as_query, docs), query)
        self._note_unknown_tags(query, answers)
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
        return self._running.submit_search(docs, query, on_done, trace, commit)

    @property
    def analytics(self) -> Session:
        from flowrt.analytics.indexer import TableIndexer
        from flowrt.analytics.session import Session, Workers

        with self._lock:
            if self._analytics is None:
                running, binding = self._running, self._binding
                running.open_for_reading()
                pools = {
                    p.name: binding.pools[p.name] for p in binding.indexers if p.is_a(TableIndexer)
                }
                workers = Workers(running.gateway, pools, running.matches)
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
        query = Query.checked(**options)
        with self.analytics.shards().pinned() as commit:
            facets = self.analytics.facets(_as_query(doc), query, commit, tags, size)
        self._note_unknown_tags(query, [], [facets])
        return facets

    def _note_unknown_tags(
        self, query: Query, answers: Sequence[Document], facets: Sequence[Facets] = ()
    ) -> None:
        for hint in self.hints.explain(query, self.hints.doubts(query, answers, facets)):
            self._note(hint.message)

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
        return self._running.map(docs, request_size, on_failure)


def _as_query(doc: Document | str) -> Document:
    return Document(text=doc) if isinstance(doc, str) else as_document(doc)
