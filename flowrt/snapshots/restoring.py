"""Put a snapshot's rows straight into new shards. No executor runs."""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from flowrt.document import owners
from flowrt.runtime.index_run import Report
from flowrt.snapshots import origin, staging, tables
from flowrt.snapshots.archive import Snapshot
from flowrt.snapshots.background import Background
from flowrt.snapshots.filling import Filling
from flowrt.snapshots.media import with_safe_links
from flowrt.snapshots.slices import Columns, by_column, by_row, in_runs
from flowrt.store.building import without_cycle_collection
from flowrt.store.compaction import MAX_SEGMENT_SIZE, Compactor
from flowrt.store.ledger import Changes, Ledger
from flowrt.store.manifest import Manifest, StoreEntry
from flowrt.store.shard import Chunk, Record, Shard
from flowrt.store.terms import Analyzer
from flowrt.store.timeline import Timeline
from flowrt.store.widths import save_widths
from flowrt.store.workspace import prepare_for_writing, shard_folders


def restore(
    snapshot: Snapshot,
    target: Path,
    shards: int | None,
    replace: bool,
    report: Report | None = None,
) -> None:
    """`shards` is a new count for the indexers of chunks or, if there is none, of documents."""
    manifest = deepcopy(snapshot.manifest)
    if shards:
        stores = list(manifest.stores.values())
        for store in [each for each in stores if each.holds == "chunks"] or stores:
            store.shards = shards
        manifest.variables["SHARDS"] = str(shards)
    with staging.staged(target, snapshot, f"restore {shards}", replace) as folder:
        if folder:
            with staging.all_or_nothing(folder):
                prepare_for_writing(folder, manifest, manifest.encoders)
                copy_rows(snapshot, folder, manifest, report or Report())


def copy_rows(snapshot: Snapshot, workspace: Path, manifest: Manifest, report: Report) -> None:
    """Into a workspace that is new and empty."""
    # Shards are built side by side, so threads of NumPy's own would only spin.
    with without_cycle_collection(), threadpool_limits(1), contextlib.ExitStack() as stack:
        ledger = stack.enter_context(contextlib.closing(Ledger(workspace, write=True)))
        filling = Filling(ledger.db, "documents")
        ledger.number(snapshot.contents.last_version)
        stores = [_Store(workspace, name, each, stack) for name, each in manifest.stores.items()]
        with Background() as noting, Background() as writing:
            noting.start(partial(origin.note_snapshot, workspace, snapshot))
            for piece in map(with_safe_links, snapshot.slices(list(manifest.stores))):
                changes = Changes(born=filter(None, piece.entries["version"]))
                changes.entries = piece.entries
                adding = chain(*map(_Store.deal, stores, piece.records.values()))
                writing.start(*adding, partial(ledger.publish, changes, None))
                report.sent = report.received = report.received + len(changes.born)
            shards = (shard for store in stores for shard in store.shards)
            writing.start(filling.finish, *(shard.finish for shard in shards))
        for name in tables.BOOKS:
            add_rows(ledger, name, snapshot.rows(name))


def add_rows(ledger: Ledger, table: str, rows: Iterable[Sequence[Any]]) -> None:
    marks = ",".join("?" * len(tables.BOOKS[table]))
    with ledger.db.transaction() as db:
        db.executemany(f"REPLACE INTO {table} VALUES ({marks})", rows)


class _NewShard:
    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self._shard = stack.enter_context(contextlib.closing(Shard(folder, write=True)))
        timeline = stack.enter_context(contextlib.closing(Timeline(folder.parent)))
        self._compactor = Compactor(self._shard, timeline, lambda: None)
        self._filling = Filling(self._shard.db)

    def add(self, records: list[Record]) -> None:
        self._shard.add(records)
        # Segments of nearly the largest size, and no merging, so that each row is built once.
        self._compactor.seal(MAX_SEGMENT_SIZE * 7 // 8, growth=math.inf)

    def finish(self) -> None:
        self._compactor.seal(1, growth=math.inf)
        self._filling.finish()


class _Store:
    def __init__(
        self, workspace: Path, name: str, entry: StoreEntry, stack: contextlib.ExitStack
    ) -> None:
        self._folders = shard_folders(workspace, name, entry)
        self.shards = [_NewShard(folder, stack) for folder in self._folders]
        self._analyzer = Analyzer(entry.identity.get("language", "english"))
        self._widths: list[int] = []

    def deal(self, records: list[Record]) -> list[Callable[[], None]]:
        """The jobs that add the records to their shards."""
        columns = by_column(records, Record._fields)
        if chunks := list(chain.from_iterable(columns["chunks"])):
            fields = by_column(chunks, Chunk._fields)
            self._note_widths(fields)
            fields["terms"] = [self._analyzer.terms(text).tobytes() for text in fields["text"]]
            chunks = by_row(Chunk, *fields.values())
            columns["chunks"] = in_runs(chunks, map(len, columns["chunks"]))
            records = by_row(Record, *columns.values())
        dealt: list[list[Record]] = [[] for _ in self.shards]
        for record, owner in zip(records, owners(columns["collection"], columns["id"], len(dealt))):
            dealt[owner].append(record)
        return [partial(shard.add, own) for shard, own in zip(self.shards, dealt) if own]

    def _note_widths(self, chunks: Columns) -> None:
        for vector, digest in zip(chunks["vector"], chunks["digest"]):
            if vector and (width := len(vector) // 4) not in self._widths:
                # The encoder's goes last.
                self._widths.insert(len(self._widths) if digest else 0, width)
                save_widths(self._folders[0], self._widths)
