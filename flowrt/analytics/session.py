"""The coordinator of SQL: it opens a query's tables, and feeds their rows to an engine."""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import pyarrow as pa

from flowrt import codec
from flowrt.analytics import wire
from flowrt.analytics.engine import quoted
from flowrt.analytics.engines import EngineProcess, Engines, QueryError, TimeLimitError, too_large
from flowrt.analytics.facets import Facets, Searcher, count_facets
from flowrt.analytics.fields import Measure
from flowrt.analytics.kept import Kept
from flowrt.analytics.limits import MAX_SQL_CHARACTERS
from flowrt.analytics.shards import (
    Shards,
    SnapshotShards,
    WorkerShards,
    WorkspaceShards,
    leading_store,
)
from flowrt.analytics.summary import NeedsEngineError, Summary
from flowrt.analytics.tables import FileTable, ShardTable, Table, files_at
from flowrt.analytics.wire import Ask
from flowrt.document import Document
from flowrt.errors import DocumentError, RunError, UsageError
from flowrt.query import FUSION_DEPTH, Query
from flowrt.routing.plan import Pool
from flowrt.runtime.gateway import Gateway
from flowrt.spec.schema import SqlOptions
from flowrt.store.manifest import MANIFEST_FILE, Manifest
from flowrt.store.succession import current

MAX_SEARCHES = 32
# Groups that take more than this are finished by the engine, which can spill.
MAX_SUMMARY_BYTES = 8 << 20

_KEPT_PLANS, _KEPT_FILES = 128, 32
_SNAPSHOT_FILE = "snapshot.json"
_CHUNKS = "_chunks"
# An engine knows only the tables that a query names.
_SHOW_TABLES = re.compile(r"\s*show\s+tables[\s;]*", re.IGNORECASE)
# Advice that cannot be followed here, and excerpts of a query that has been rewritten.
_NOISE = re.compile(r'\n(Valid fields are|Column names are case|\nLINE \d+: [^\n]*"#).*', re.DOTALL)
_OUT_OF_MEMORY = ("Resources exhausted", "Out of Memory")


class Workers(NamedTuple):
    """What a running flow lends."""

    gateway: Gateway
    # Those of its indexers that can be read as tables.
    pools: Mapping[str, Pool]
    search: Searcher


class Plan(NamedTuple):
    """A summary holds for as long as its table has the same columns."""

    summary: Summary
    table: pa.Schema
    result: pa.Schema


class Session(contextlib.ExitStack):
    """Safe to share between threads. Without `workers`, it reads the workspace's files itself."""

    def __init__(
        self, options: SqlOptions, workspace: Path, workers: Workers | None = None
    ) -> None:
        super().__init__()
        self.options, self._workspace, self._workers = options, workspace, workers
        self.search = workers.search if workers else None
        self.engines = Engines(options)
        # By the text of their queries.
        self.plans: Kept[Plan] = Kept(_KEPT_PLANS)
        self._files: Kept[tuple[object, FileTable]] = Kept(_KEPT_FILES)
        self._opened: dict[str | None, Shards] = {}
        self._lock = threading.Lock()

    def __exit__(self, *exception: Any) -> Any:
        self.engines.close()
        return super().__exit__(*exception)

    def shards(self, path: str | None = None, alive: Callable[[], None] = lambda: None) -> Shards:
        """Those of the workspace or snapshot at a path, or by default the flow's own."""
        if path and not _is_snapshot(path):
            path = str(current(Path(path)))
        with contextlib.nullcontext() if path in self._opened else self._lock:
            if path not in self._opened:
                self._opened[path] = self.enter_context(self._open(path, alive))
            return self._opened[path]

    def _open(self, path: str | None, alive: Callable[[], None]) -> Shards:
        if path:
            return (
                SnapshotShards(path, alive) if _is_snapshot(path) else WorkspaceShards(Path(path))
            )
        workspace, workers = self._workspace, self._workers
        if workers and (pool := workers.pools.get(leading_store(Manifest.read(workspace)))):
            return WorkerShards(workers.gateway, pool, workspace)
        return WorkspaceShards(workspace if workers else current(workspace))

    def files(self, name: str, path: str, alive: Callable[[], None]) -> FileTable:
        """They are read again only if they have changed."""
        paths = files_at(path)
        stamp = [(p, s.st_size, s.st_ctime_ns) for p, s in zip(paths, map(os.stat, paths))]
        if not (found := self._files.get((name, path))) or found[0] != stamp:
            found = self._files.put((name, path), (stamp, FileTable(name, paths, alive)))
        return found[1]

    def facets(
        self, doc: Document, query: Query, commit: int, tags: Sequence[str], size: int
    ) -> Facets:
        assert self.search
        return count_facets(self.shards(), self.search, doc, query, commit, tags, size)

    def query(
        self,
        text: str,
        tables: Mapping[str, str | os.PathLike[str]] | None = None,
        scope: dict[str, Any] | None = None,
    ) -> "Run":
        given = {name: os.fspath(path) for name, path in (tables or {}).items()}
        for name, path in given.items():
            _check_table(name, path)
        return Run(self, text, {**self.options.tables, **given}, scope)


def _check_table(name: str, path: str) -> None:
    if not re.fullmatch("[a-z_][a-z0-9_]*", name) or name in ("documents", "chunks"):
        raise UsageError(
            f"`{name}` cannot name a table: use lower-case letters, digits and `_`, and neither "
            "`documents` nor `chunks`"
        )
    if not _has_shards(path):
        files_at(path)


def _is_snapshot(path: str) -> bool:
    return "://" in path or os.path.isfile(f"{path}/{_SNAPSHOT_FILE}")


def _has_shards(path: str) -> bool:
    return _is_snapshot(path) or os.path.isfile(f"{path}/{MANIFEST_FILE}")


class Run:
    """One query. It sees each workspace at one commit, and only the documents in `scope`."""

    def __init__(
        self, session: Session, text: str, paths: Mapping[str, str], scope: dict[str, Any] | None
    ) -> None:
        if len(text) > MAX_SQL_CHARACTERS:
            raise QueryError(f"a query may hold at most {MAX_SQL_CHARACTERS} characters")
        self._session, self._text, self._scope = session, text, scope
        # By name: where a table is, and its kind if shards hold it.
        self._places: dict[str, tuple[str | None, str | None]] = {}
        for name, path in paths.items():
            if _has_shards(path):
                self._places[name] = path, "documents"
                self._places.setdefault(name + _CHUNKS, (path, "chunks"))
            elif scope is None or name in session.options.shared:
                self._places[name] = path, None
        self._places |= {kind: (None, kind) for kind in ("documents", "chunks")}
        # By name, or for a search by its number.
        self._tables: dict[str | int, Table] = {}
        self._scans: list[Iterator[bytes]] = []
        self._commits: dict[Shards, int] = {}
        self._held = contextlib.ExitStack()
        self._process: EngineProcess | None = None
        self._started, self._is_cancelled = 0.0, False

    def cancel(self) -> None:
        """From any thread."""
        self._is_cancelled = True

    @contextlib.contextmanager
    def reading(self) -> Iterator[pa.RecordBatchReader]:
        """The query goes on only as fast as its batches are taken, and ends with the block."""
        with contextlib.closing(self._results()) as results:
            yield pa.RecordBatchReader.from_batches(next(results), results)

    def _results(self) -> Generator[Any, None, None]:
        """The schema, then the batches."""
        self._started = monotonic()
        if _SHOW_TABLES.fullmatch(self._text):
            batch = pa.record_batch({"name": sorted(self._places)})
            yield from (batch.schema, batch)
            return
        with self._held:
            plan = self._kept_plan() or (yield from self._in_engine(takes_summary=True))
            if plan is None:
                return
            try:
                batch = self._summarised(plan)
            except NeedsEngineError:
                yield from self._in_engine(takes_summary=False)
            else:
                yield batch.schema
                yield from [batch] if len(batch) else []

    def _kept_plan(self) -> Plan | None:
        self._check_alive()
        plan = self._session.plans.get(self._text)
        table = plan and self._named(plan.summary.table)
        return plan if plan and table and table.aggregates and table.schema == plan.table else None

    def _summarised(self, plan: Plan) -> pa.RecordBatch:
        summary, table = plan.summary, self._tables[plan.summary.table]
        pages = self._watched(table.scan(summary.keys, summary.measures, summary.where))
        columns = summary.finish(pages, table.schema, MAX_SUMMARY_BYTES)
        return pa.record_batch(columns, plan.result)

    def _in_engine(self, takes_summary: bool) -> Generator[Any, None, Plan | None]:
        """Yields the result, or returns a plan."""
        engines, kind, plan = self._session.engines, "", None
        process = self._process = engines.take(self._check_alive)
        try:
            process.send(codec.dumps([self._text.encode(errors="replace"), takes_summary]))
            while kind != "end":
                kind, first, *rest = process.receive()
                if kind == "schema":
                    schema = _with_distinct_names(wire.unpack_schema(first))
                    yield schema
                elif kind == "rows":
                    yield wire.unpack_batch(first, schema)
                elif kind == "summary":
                    summary = Summary.unpacked(first)
                    schema = _with_distinct_names(wire.unpack_schema(rest[0]))
                    plan = Plan(summary, self._tables[summary.table].schema, schema)
                    self._session.plans.put(self._text, plan)
                elif kind != "end":
                    process.send(codec.dumps(self._answer(kind, first, *rest)))
                elif first is not None:
                    raise QueryError(self._explained(first, process.memory))
        finally:
            self._process = None
            engines.give_back(process, is_between_queries=kind == "end")
            self._scans.clear()
        return plan

    def _answer(self, kind: str, first: Any, *rest: Any) -> Any:
        if kind == "next":
            return next(self._scans[first], None)
        if kind == "scan":
            columns, measures, where = rest
            pages = self._tables[first].scan(columns, [Measure(*each) for each in measures], where)
            self._scans.append(self._watched(pages))
            return len(self._scans) - 1, next(self._scans[-1], None)
        if kind == "search":
            hits, first = self._hits(first), len(self._tables)
            self._tables[first] = hits
        table = self._named(first)
        return table and (first, wire.pack_schema(table.schema), table.aggregates)

    def _named(self, name: str) -> Table | None:
        if name not in self._tables and name in self._places:
            path, kind = self._places[name]
            self._tables[name] = (
                self._on_shards(path, kind)
                if kind
                else self._session.files(name, str(path), self._check_alive)
            )
        return self._tables.get(name)

    def _watched(self, pages: Iterator[bytes]) -> Iterator[bytes]:
        for page in pages:
            self._check_alive()
            if page:
                yield page

    def _check_alive(self) -> None:
        if self._is_cancelled:
            raise RunError("the query was cancelled")
        if 0 <= (seconds := self._session.options.timeout) < monotonic() - self._started:
            raise TimeLimitError(f"the query took more than {seconds:g} s")
        if (process := self._process) and process.error:
            raise process.error

    def _commit(self, shards: Shards) -> int:
        if shards not in self._commits:
            self._commits[shards] = self._held.enter_context(shards.pinned())
        return self._commits[shards]

    def _on_shards(
        self, path: str | None, kind: str, hits: Sequence[tuple[int, float]] | None = None
    ) -> Table:
        shards = self._session.shards(path, self._check_alive)
        filters = [] if self._scope is None else [self._scope]
        return ShardTable(shards, kind, Ask(self._commit(shards), filters, hits=hits))

    def _hits(self, arguments: list[Any]) -> Table:
        kinds = list(map(type, arguments))
        if not kinds or kinds != [str, int, str][: len(kinds)]:
            raise QueryError(
                "`search` takes a text, then perhaps a number of hits and a retrieval: "
                "search('oil prices', 100, 'keyword')"
            )
        if self._session.search is None:
            raise QueryError("`search` needs a query flow; name one with --flow")
        if sum(type(name) is int for name in self._tables) >= MAX_SEARCHES:
            raise QueryError(f"a query may hold at most {MAX_SEARCHES} searches")
        options = {"top_k": FUSION_DEPTH} | dict(zip(("top_k", "retrieval"), arguments[1:]))
        commit = self._commit(self._session.shards())
        try:
            query = Query.checked(**options, scope=self._scope, fields=[])
            matches = self._session.search(Document(text=arguments[0]), query, commit)
        except (UsageError, DocumentError) as error:
            if isinstance(error, DocumentError) and not error.permanent:
                raise
            raise QueryError(f"`search`: {error}") from None
        return self._on_shards(None, "hits", [(each.version, each.score) for each in matches])

    def _explained(self, message: str, memory: int) -> str:
        """An engine's own words, and the names that the query could have used."""
        if any(each in message for each in _OUT_OF_MEMORY):
            return too_large(memory)
        message = _NOISE.sub("", message.removeprefix("DataFusion error: "))[:2000].rstrip()
        lines = [message]
        if re.search(r"\btable (function )?'.*' not found", message):
            lines.append(f"The tables are: {', '.join(sorted(self._places))}, search('text').")
        elif re.search(r"operation List\(|destination type \w+\[\]", message):
            lines.append("For a list, use array_has(column, value) or unnest(column).")
        elif re.search("column|field|referenced table", message, re.IGNORECASE):
            titled = {n if isinstance(n, str) else "search": t for n, t in self._tables.items()}
            for name, table in titled.items():
                names = ", ".join(map(_as_in_sql, table.schema.names))
                lines.append(f"The columns of {name} are: {names}.")
        return "\n".join(lines)


def _as_in_sql(name: str) -> str:
    return name if re.fullmatch("[a-z_][a-z0-9_]*", name) else quoted(name)


def _with_distinct_names(schema: pa.Schema) -> pa.Schema:
    """A join can give two columns one name, and a JSON object would keep only one of them."""
    fields: dict[str, pa.DataType] = {}
    for field in schema:
        name, number = field.name, 1
        while name in fields:
            number += 1
            name = f"{field.name}_{number}"
        fields[name] = field.type
    return pa.schema(fields)
