"""Read a workspace directly, with no flow and no worker."""

import contextlib
import heapq
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flowrt.document import Document, Key, owner
from flowrt.errors import UsageError, WorkspaceError
from flowrt.filters import parse
from flowrt.store.elsewhere import at_its_host
from flowrt.store.ledger import Failure, Ledger
from flowrt.store.manifest import Manifest, spell
from flowrt.store.segment import split_key
from flowrt.store.shard import Shard
from flowrt.store.soundness import check_shards
from flowrt.store.timeline import ReadPoints, Timeline
from flowrt.store.view import Views, narrowed
from flowrt.store.workspace import shard_folders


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
        names = [name for name, store in self.manifest.stores.items() if store.holds == kind]
        return self.stores[names[0]] if names else []

    def status(self) -> dict[str, Any]:
        collections = self.ledger.count_documents()
        stores = {name: [self._count(each) for each in self.stores[name]] for name in self.stores}
        return {
            "documents": sum(collections.values()),
            "chunks": sum(shard["chunks"] for shards in stores.values() for shard in shards),
            "failed": self.ledger.count_failures(),
            "shards": len(self.shards_holding("chunks") or self.shards_holding("documents")),
            "collections": collections,
            "stores": stores,
            "encoders": [spell(each) for each in self.manifest.encoders],
            "flow": self.manifest.flow,
            "format": self.manifest.format,
        }

    def _count(self, shard: Shard) -> dict[str, Any]:
        rows = shard.db.stream("SELECT version, chunks FROM records")
        versions, chunks = np.fromiter(rows, np.dtype((np.int64, 2))).T
        live = self.timeline.is_live(versions, self.commit)
        found: dict[str, Any] = {
            "documents": int(live.sum()),
            "chunks": int(chunks[live].sum()),
            "bytes": _bytes_in(shard.folder),
        }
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
            for shard in self.shards_holding("chunks") or self.shards_holding("documents")
            for key in _keys_matching(shard.folder, self.commit, filter, collection)
        ]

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
        sql = "SELECT id FROM documents WHERE version > 0 AND substr(id, ?) = ? LIMIT 1"
        longer = self.ledger.db.value(sql, -len(id) - 1, f"/{id}")
        hint = f". Did you mean {longer!r}?" if longer else ""
        raise UsageError(f"there is no document with the id {id!r} in {self.workspace}{hint}")

    def document(self, key: Key, media: bool = False) -> Document | None:
        """The latest published version of a key, with its chunks."""
        entry = self.ledger.entries([key]).get(key)
        if entry is None or not entry.version:
            return None
        doc = Document(collection=key[0], id=key[1])
        if shards := self.shards_holding("documents") or self.shards_holding("chunks"):
            stored = shards[owner(key, len(shards))].documents([entry.version], media)
            doc = stored.get(entry.version, doc)
        if shards := self.shards_holding("chunks"):
            doc.chunks = shards[owner(key, len(shards))].chunks_of(entry.version)
        return doc

    def failure(self, key: Key) -> Failure | None:
        return self.ledger.failures_of([key]).get(key)


@at_its_host
def _keys_matching(
    folder: Path, commit: int, filter: Mapping[str, Any] | None, collection: str | None
) -> list[bytes]:
    with (
        contextlib.closing(Shard(folder)) as shard,
        contextlib.closing(Timeline(folder.parent)) as timeline,
    ):
        conditions = [] if filter is None else [parse(filter)]
        view = narrowed(Views(shard, timeline).at(commit), conditions, collection)
        return [key for each in view for key in each.segment.keys_of(np.flatnonzero(each.mask))]


@at_its_host
def _bytes_in(folder: Path) -> int:
    return sum(map(_size, folder.iterdir()))


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        # The writer has just replaced it.
        return 0
