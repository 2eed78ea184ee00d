"""Read a workspace directly, with no flow and no worker."""

import contextlib
import heapq
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flowrt.document import Document, Key, owner
from flowrt.errors import UsageError, WorkspaceError
from flowrt.filters import matches, parse, tags_in
from flowrt.store.columns import Column
from flowrt.store.compaction import load_segment, saved_segments
from flowrt.store.elsewhere import at_its_host
from flowrt.store.ledger import Failure, Ledger
from flowrt.store.manifest import Manifest, spell
from flowrt.store.segment import split_key
from flowrt.store.shard import Shard
from flowrt.store.soundness import check_shards
from flowrt.store.timeline import Mask, Numbers, ReadPoints, Timeline
from flowrt.store.view import View, Views, narrowed
from flowrt.store.workspace import shard_folders

_TO_EMPTY = "If that is meant, run `flowrt delete --filter '{}' --collection NAME`."


class Catalog(contextlib.ExitStack):
    """A context manager. It sees the commit that was the latest when it was opened."""

    def __init__(self, workspace: Path) -> None:
        super().__init__()
        self.workspace = workspace
        self.manifest = Manifest.read(workspace)
        for name, store in self.manifest.stores.items():
            check_shards(workspace, shard_folders(workspace, name, store))
        with contextlib.ExitStack() as opened:
            self.commit = opened.enter_context(contextlib.closing(ReadPoints(workspace))).pin()
            self.ledger = opened.enter_context(contextlib.closing(Ledger(workspace)))
            self.timeline = opened.enter_context(contextlib.closing(Timeline(workspace)))
            self.stores = {
                name: [
                    opened.enter_context(contextlib.closing(Shard(folder)))
                    for folder in shard_folders(workspace, name, store)
                ]
                for name, store in self.manifest.stores.items()
            }
            self.push(opened.pop_all())

    def shards_holding(self, kind: str) -> list[Shard]:
        """The shards of the first store of "documents" or of "chunks", if there is one."""
        name = self.manifest.first_store(kind)
        return self.stores[name] if name else []

    @property
    def searched_shards(self) -> list[Shard]:
        """The shards whose tags a search's filter sees."""
        return self.shards_holding("chunks") or self.shards_holding("documents")

    def status(self) -> dict[str, Any]:
        collections = self.ledger.count_documents()
        stores = {name: [self._count(each) for each in self.stores[name]] for name in self.stores}
        return {
            "documents": sum(collections.values()),
            "chunks": sum(shard["chunks"] for shards in stores.values() for shard in shards),
            "failed": self.ledger.count_failures(),
            "shards": len(self.searched_shards),
            "collections": collections,
            "stores": stores,
            "encoders": [spell(each) for each in self.manifest.encoders],
            "flow": self.manifest.flow,
            "format": self.manifest.format,
        }

    def _count(self, shard: Shard) -> dict[str, Any]:
        found = _counts(shard.folder, self.commit)
        if (pins := self.manifest.pins) and (pin := pins.shards.get(shard.folder.name)):
            found |= {"node": pin.labels, "folder": f"{pins.folder_of(pin)}/{shard.folder.name}"}
        return found

    def documents(self, media: bool = False) -> Iterator[Document]:
        """The live documents, in the order in which they were written."""
        if not (shards := self.shards_holding("documents")):
            raise WorkspaceError(
                f"{self.workspace} keeps no whole documents: its flow has no DocumentIndexer"
            )
        live = self.timeline.live_at(self.commit)
        for doc in heapq.merge(*(each.scan(media) for each in shards), key=lambda d: d.version):
            if doc.version < len(live) and live[doc.version]:
                yield doc

    def keys_matching(
        self, filter: Mapping[str, Any] | None, collection: str | None = None
    ) -> list[Key]:
        """The keys of the live documents that a search with this filter can find."""
        if filter is not None:
            # A wrong one is refused here, whichever host would have met it.
            parse(filter)
        return [
            split_key(key)
            for shard in self.searched_shards
            for key in _keys_matching(shard.folder, self.commit, filter, collection)
        ]

    def tag_names(self, filter: Mapping[str, Any] | None) -> set[str]:
        """The dotted names of the tags of the live documents that pass a filter, at each level."""
        holds = "chunks" if self.shards_holding("chunks") else "documents"
        return {
            name
            for store, shards in self.stores.items()
            if self.manifest.stores[store].holds == holds
            for shard in shards
            for path in _tag_names(shard.folder, self.commit, filter)
            for name in _with_parents(path)
        }

    def keys_of(self, ids: Sequence[str], collection: str | None) -> list[Key]:
        """The keys of those ids that are stored or have failed. An ambiguous id is refused."""
        found: dict[str, str] = {}
        for table in ("documents", "failures"):
            sql = f"SELECT collection, id FROM {table} WHERE id IN ({{}})"
            for each, id in self.ledger.db.rows_in(sql, ids):
                if collection in (None, each) and found.setdefault(id, each) != each:
                    both = sorted([found[id], each])
                    raise UsageError(
                        f"{id!r} is in the collections {both}; choose with --collection"
                    )
        return [(each, id) for id, each in found.items()]

    def key_of(self, id: str, collection: str | None) -> Key:
        for key in self.keys_of([id], collection):
            return key
        # A file's id is its whole path.
        sql = """
            SELECT id FROM documents WHERE substr(id, ?) = ?
            UNION ALL SELECT id FROM failures WHERE substr(id, ?) = ? LIMIT 1
        """
        longer = self.ledger.db.value(sql, *[-len(id) - 1, f"/{id}"] * 2)
        hint = f". Did you mean {longer!r}?" if longer else ""
        within = f" in the collection {collection!r}" if collection else ""
        raise UsageError(f"there is no document with the id {id!r}{within}{hint}")

    def document(self, key: Key, media: bool = False) -> Document | None:
        """The latest published version of a key, with its chunks."""
        entry = self.ledger.entries([key]).get(key)
        if entry is None or not entry.version:
            return None
        kind = "documents" if self.shards_holding("documents") else "chunks"
        doc = self.stored(key, entry.version, kind, media) or Document(collection=key[0], id=key[1])
        if shards := self.shards_holding("chunks"):
            doc.chunks = shards[owner(key, len(shards))].chunks_of(entry.version)
        return doc

    def stored(self, key: Key, version: int, kind: str, media: bool = False) -> Document | None:
        """One version, without its chunks, from the store of "documents" or of "chunks"."""
        if not (shards := self.shards_holding(kind)):
            return None
        return shards[owner(key, len(shards))].documents([version], media).get(version)

    def passes(self, key: Key, version: int, filter: Mapping[str, Any]) -> bool:
        """Whether a search with this filter can find that version."""
        doc = self.stored(key, version, "chunks" if self.shards_holding("chunks") else "documents")
        return doc is not None and matches(filter, doc.tags)

    def failure(self, key: Key) -> Failure | None:
        return self.ledger.failures_of([key]).get(key)


def keys_to_delete(
    workspace: Path,
    filter: Mapping[str, Any],
    collection: str | None,
    scope: Mapping[str, Any] | None = None,
) -> list[Key]:
    """The keys that pass a filter and, if there is one, a scope."""
    if not (tags := tags_in(parse(filter))):
        raise UsageError(f"an empty `filter` would delete everything. {_TO_EMPTY}")
    with Catalog(workspace) as catalog:
        if not catalog.searched_shards:
            raise UsageError("`filter` needs a built-in indexer, and the workspace has none")
        keys = catalog.keys_matching({"$and": [filter, scope]} if scope else filter, collection)
        # A misspelt tag under `$ne` lets every document through.
        if keys and matches(filter, {}) and catalog.tag_names(scope).isdisjoint(tags):
            raise UsageError(
                f"no document has the tag `{tags[0]}`, so this `filter` would delete everything. "
                f"{_TO_EMPTY}"
            )
        return keys


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[tuple[Shard, Timeline]]:
    with (
        contextlib.closing(Shard(folder)) as shard,
        contextlib.closing(Timeline(folder.parent)) as timeline,
    ):
        yield shard, timeline


def _view(
    folder: Path, commit: int, filter: Mapping[str, Any] | None, collection: str | None = None
) -> View:
    with _opened(folder) as (shard, timeline):
        conditions = [] if filter is None else [parse(filter)]
        return narrowed(Views(shard, timeline).at(commit), conditions, collection)


@at_its_host
def _keys_matching(
    folder: Path, commit: int, filter: Mapping[str, Any] | None, collection: str | None
) -> list[bytes]:
    view = _view(folder, commit, filter, collection)
    return [key for each in view for key in each.segment.keys_of(np.flatnonzero(each.mask))]


@at_its_host
def _tag_names(folder: Path, commit: int, filter: Mapping[str, Any] | None) -> list[str]:
    found: set[str] = set()
    for part in _view(folder, commit, filter):
        columns = part.segment.columns
        for name in {path.decode() for path in columns.paths.take(np.arange(len(columns.paths)))}:
            if name not in found and (part.is_whole or _is_set(columns.get(name), part.mask)):
                found.add(name)
    return list(found)


def _with_parents(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]


def _is_set(column: Column | None, mask: Mask) -> bool:
    return column is not None and (column.rows is None or bool(mask[column.rows].any()))


@at_its_host
def _counts(folder: Path, commit: int) -> dict[str, Any]:
    documents = chunks = 0
    with _opened(folder) as (shard, timeline):
        for versions, sizes in _chunk_counts(shard):
            live = timeline.is_live(versions, commit)
            documents += int(live.sum())
            chunks += int(sizes[live].sum())
    return {"documents": documents, "chunks": chunks, "bytes": sum(map(_size, folder.iterdir()))}


def _chunk_counts(shard: Shard) -> Iterator[tuple[Numbers, Numbers]]:
    """Versions and how many chunks each has: from saved segments, and from the rows past them."""
    covered = 0
    for saved in saved_segments(shard):
        if not (segment := load_segment(shard, saved)):
            break
        yield segment.versions, np.diff(segment.chunk_starts)
        covered = saved.last
    rows = shard.db.stream("SELECT version, chunks FROM records WHERE position > ?", covered)
    versions, sizes = np.fromiter(rows, np.dtype((np.int64, 2))).T
    yield versions, sizes


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        # The writer has just replaced it.
        return 0
