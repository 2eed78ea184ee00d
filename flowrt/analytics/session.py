"""The coordinator of SQL: it opens a query's tables, and feeds their rows to an engine."""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from flowrt import codec
from flowrt.analytics import wire
from flowrt.analytics.engines import EngineProcess, Engines, QueryError, too_large
from flowrt.analytics.facets import Facets, Searcher, count_facets
from flowrt.analytics.fields import Measure
from flowrt.analytics.limits import MAX_SQL_CHARACTERS
from flowrt.analytics.shards import (
    Shards,
    SnapshotShards,
    WorkerShards,
    WorkspaceShards,
    leading_store,
)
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

_SNAPSHOT_FILE = "snapshot.json"
_CHUNKS = "_chunks"
_OUT_OF_MEMORY = ("Resources exhausted", "Out of Memory")


class Workers(NamedTuple):
    """What a running flow lends."""

    gateway: Gateway
    # Those of its indexers that can be read as tables.
    pools: Mapping[str, Pool]
    search: Searcher


class Session(contextlib.ExitStack):
    """Safe to share between threads. Without `workers`, it reads the workspace's files itself."""

    def __init__(
        self, options: SqlOptions, workspace: Path, workers: Workers | None = None
    ) -> None:
        super().__init__()
        self.options, self._workspace, self._workers = options, workspace, workers
        self.search = workers.search if workers else None
        self.engines = Engines(options)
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
        self._tables: list[tuple[str, Table]] = []
        self._scans: list[Iterator[bytes]] = []
        self._commits: dict[Shards, int] = {}
        self._held = contextlib.ExitStack()
        self._process: EngineProcess | None = None
        self._lock, self._is_cancelled = threading.Lock(), False

    def cancel(self) -> None:
        """From any thread."""
        with self._lock:
            self._is_cancelled = True
            if self._process:
                self._process.kill(RunError("the query was cancelled"))

    @contextlib.contextmanager
    def reading(self) -> Iterator[pa.RecordBatchReader]:
        """The query goes on only as fast as its batches are taken, and ends with the block."""
        with contextlib.closing(self._results()) as results:
            yield pa.RecordBatchReader.from_batches(next(results), results)

    def _results(self) -> Generator[Any, None, None]:
        """The schema, then the batches."""
        engines, kind = self._session.engines, ""
        with self._lock:
            if self._is_cancelled:
                raise RunError("the query was cancelled")
            process = self._process = engines.take(self._session.options.timeout)
        try:
            process.send(self._text.encode(errors="replace"))
            while kind != "end":
                kind, first, *rest = process.receive()
                if kind == "schema":
                    schema = _with_distinct_names(wire.unpack_schema(first))
                    yield schema
                elif kind == "rows":
                    yield wire.unpack_batch(first, schema)
                elif kind != "end":
                    process.send(codec.dumps(self._answer(kind, first, *rest)))
                elif first is not None:
                    raise QueryError(self._explained(first, process.memory))
        finally:
            with self._lock:
                self._process = None
            engines.give_back(process, is_between_queries=kind == "end")
            self._scans.clear()
            self._held.close()

    def _answer(self, kind: str, first: Any, *rest: Any) -> Any:
        if kind == "next":
            return self._next(first)
        if kind == "scan":
            columns, measures, where = rest
            table = self._tables[first][1]
            self._scans.append(table.scan(columns, [Measure(*each) for each in measures], where))
            return len(self._scans) - 1, self._next(-1)
        if kind == "search":
            name, table = "search", self._hits(first)
        elif (name := first) in self._places:
            path, holds = self._places[name]
            table = self._on_shards(path, holds) if holds else FileTable(name, str(path))
        else:
            return None
        self._tables.append((name, table))
        return len(self._tables) - 1, wire.pack_schema(table.schema), table.aggregates

    def _next(self, scan: int) -> bytes | None:
        for page in self._scans[scan]:
            self._check_alive()
            if page:
                return page
        return None

    def _check_alive(self) -> None:
        if self._process and self._process.error:
            raise self._process.error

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
        if sum(name == "search" for name, _ in self._tables) >= MAX_SEARCHES:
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
        lines = [message.removeprefix("DataFusion error: ")[:2000].rstrip()]
        if "table" in message and "not found" in message and "column" not in message.lower():
            lines.append(f"The tables are: {', '.join(sorted(self._places))}, search('text').")
        elif "column" in message.lower() or "field" in message.lower():
            lines[0] = lines[0].partition("\nValid fields are")[0]
            for name, table in dict(self._tables).items():
                names = ", ".join(map(_as_in_sql, table.schema.names))
                lines.append(f"The columns of {name} are: {names}.")
        return "\n".join(lines)


def _as_in_sql(name: str) -> str:
    is_plain = re.fullmatch("[a-z_][a-z0-9_]*", name)
    return name if is_plain else '"{}"'.format(name.replace('"', '""'))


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
