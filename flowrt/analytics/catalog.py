"""From the name of a table to the table: for one query, and what is kept open between queries."""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from flowrt.analytics.engines import QueryError
from flowrt.analytics.fields import quoted
from flowrt.analytics.kept import Kept
from flowrt.analytics.shards import Shards, leading_store
from flowrt.analytics.tables import Alive, FileTable, ShardTable, files_at
from flowrt.analytics.wire import Ask
from flowrt.document import Document
from flowrt.errors import DocumentError, UsageError
from flowrt.query import FUSION_DEPTH, Query
from flowrt.routing.plan import Pool
from flowrt.runtime.gateway import Gateway
from flowrt.spec.schema import SqlOptions
from flowrt.store.manifest import MANIFEST_FILE, Manifest
from flowrt.store.succession import current

MAX_SEARCHES = 32

_KEPT_FILES = 32
_BARE_NAME = re.compile("[a-z_][a-z0-9_]*")
_OWN_TABLES = "documents", "chunks"


class Workers(NamedTuple):
    """What a running flow lends."""

    gateway: Gateway
    # Those of its indexers that can be read as tables.
    pools: Mapping[str, Pool]
    # Gives a query's matches as of a commit that the caller has pinned.
    search: Callable[[Document, Query, int], list[Document]]


class Sources(contextlib.ExitStack):
    """Shards and files, each opened when a query first names it."""

    def __init__(self, options: SqlOptions, workspace: Path, workers: Workers | None) -> None:
        super().__init__()
        self.options, self._workspace, self._workers = options, workspace, workers
        self._files: Kept[tuple[object, FileTable]] = Kept(_KEPT_FILES)
        self._shards: dict[str | None, Shards] = {}
        self._lock = threading.Lock()

    def shards(self, path: str | None = None, alive: Alive = lambda: None) -> Shards:
        """Those of the workspace or snapshot at a path, or by default the flow's own."""
        if path and not _is_snapshot(path):
            path = str(current(Path(path)))
        with contextlib.nullcontext() if path in self._shards else self._lock:
            if path not in self._shards:
                with contextlib.ExitStack() as on_failure:
                    self._open(shards := on_failure.enter_context(Shards()), path, alive)
                    self.push(on_failure.pop_all())
                self._shards[path] = shards
            return self._shards[path]

    def _open(self, shards: Shards, path: str | None, alive: Alive) -> None:
        own, workers = self._workspace, self._workers
        if path and _is_snapshot(path):
            shards.open_snapshot(path, alive)
        elif path or not workers:
            shards.open_files(current(Path(path or own)))
        elif pool := workers.pools.get(leading_store(Manifest.read(own))):
            shards.open_workers(own, workers.gateway, pool)
        else:
            shards.open_files(own)

    def files(self, name: str, path: str, alive: Alive) -> FileTable:
        """They are read again only if they have changed."""
        paths = files_at(path)
        stamp = [(p, s.st_size, s.st_ctime_ns) for p, s in zip(paths, map(os.stat, paths))]
        if not (found := self._files.get((name, path))) or found[0] != stamp:
            found = self._files.put((name, path), (stamp, FileTable(name, paths, alive)))
        return found[1]

    def search(self, doc: Document, query: Query, commit: int) -> list[Document]:
        if not self._workers:
            raise UsageError("it needs a query flow; name one with --flow")
        return self._workers.search(doc, query, commit)


def _is_snapshot(path: str) -> bool:
    return "://" in path or os.path.isfile(f"{path}/snapshot.json")


class Catalog(contextlib.ExitStack):
    """One query's tables. It sees each workspace at one commit, and only documents in `scope`."""

    def __init__(
        self, sources: Sources, given: Mapping[str, str], scope: dict[str, Any] | None, alive: Alive
    ) -> None:
        super().__init__()
        self._sources, self._scope, self._alive = sources, scope, alive
        self.opened: dict[str, ShardTable | FileTable] = {}
        self._commits: dict[Shards, int] = {}
        self._searches = 0
        # By name: where a table is, and its kind if shards hold it.
        self._places: dict[str, tuple[str | None, str | None]] = {}
        for name, path in {**sources.options.tables, **given}.items():
            if name in given and (not _BARE_NAME.fullmatch(name) or name in _OWN_TABLES):
                raise UsageError(
                    f"`{name}` cannot name a table: use lower-case letters, digits and `_`, and "
                    "neither `documents` nor `chunks`"
                )
            if _is_snapshot(path) or os.path.isfile(f"{path}/{MANIFEST_FILE}"):
                self._places[name] = path, "documents"
                self._places.setdefault(f"{name}_chunks", (path, "chunks"))
                continue
            if name in given:
                # A wrong path is refused even if the query does not name its table.
                files_at(path)
            if scope is None or name in sources.options.shared:
                self._places[name] = path, None
        self._places |= {kind: (None, kind) for kind in _OWN_TABLES}

    @property
    def names(self) -> list[str]:
        return sorted(self._places)

    def named(self, name: str) -> ShardTable | FileTable | None:
        if name not in self.opened and name in self._places:
            path, kind = self._places[name]
            self.opened[name] = (
                self._on_shards(path, kind)
                if kind
                else self._sources.files(name, str(path), self._alive)
            )
        return self.opened.get(name)

    def search(self, arguments: list[Any]) -> str:
        """Runs `search(arguments)`, and returns the name of the table of its hits."""
        kinds = list(map(type, arguments))
        if not kinds or kinds != [str, int, str][: len(kinds)]:
            raise QueryError(
                "`search` takes a text, then perhaps a number of hits and a retrieval: "
                "search('oil prices', 100, 'keyword')"
            )
        if self._searches == MAX_SEARCHES:
            raise QueryError(f"a query may hold at most {MAX_SEARCHES} searches")
        self._searches += 1
        options = {"top_k": FUSION_DEPTH} | dict(zip(("top_k", "retrieval"), arguments[1:]))
        commit = self._commit(self._sources.shards())
        try:
            query = Query.checked(**options, scope=self._scope, fields=[])
            matches = self._sources.search(Document(text=arguments[0]), query, commit)
        except (UsageError, DocumentError) as error:
            if isinstance(error, DocumentError) and not error.permanent:
                raise
            raise QueryError(f"`search`: {error}") from None
        name = f"search {self._searches}"
        self.opened[name] = self._on_shards(None, "hits", [(m.version, m.score) for m in matches])
        return name

    def described(self) -> list[str]:
        """A sentence for each table that the query has named."""
        lines = []
        for name, table in self.opened.items():
            names = (n if _BARE_NAME.fullmatch(n) else quoted(n) for n in table.schema.names)
            lines.append(f"The columns of {name} are: {', '.join(names)}.")
        return lines

    def _commit(self, shards: Shards) -> int:
        if shards not in self._commits:
            self._commits[shards] = self.enter_context(shards.pinned())
        return self._commits[shards]

    def _on_shards(
        self, path: str | None, kind: str, hits: Sequence[tuple[int, float]] | None = None
    ) -> ShardTable:
        shards = self._sources.shards(path, self._alive)
        filters = [] if self._scope is None else [self._scope]
        return ShardTable(shards, kind, Ask(self._commit(shards), filters, hits=hits), self._alive)
