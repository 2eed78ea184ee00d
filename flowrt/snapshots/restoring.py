"""Put a snapshot's rows straight into new shards. No executor runs."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path
from typing import Any

from flowrt.document import owner
from flowrt.runtime.cores import usable_cores
from flowrt.runtime.index_run import Report
from flowrt.snapshots import origin, staging, tables
from flowrt.snapshots.archive import Snapshot
from flowrt.snapshots.media import with_safe_links
from flowrt.store.compaction import MAX_SEGMENT_SIZE, Compactor
from flowrt.store.ledger import Changes, Ledger
from flowrt.store.manifest import Manifest, StoreEntry
from flowrt.store.shard import Record, Shard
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
            copy_rows(snapshot, folder, manifest, report or Report())


def copy_rows(snapshot: Snapshot, workspace: Path, manifest: Manifest, report: Report) -> None:
    staging.clear(workspace)
    prepare_for_writing(workspace, manifest, manifest.encoders)
    with contextlib.ExitStack() as stack:
        ledger = stack.enter_context(contextlib.closing(Ledger(workspace, write=True)))
        stores = {
            name: _Store(workspace, name, each, stack) for name, each in manifest.stores.items()
        }
        threads = stack.enter_context(ThreadPoolExecutor(usable_cores()))
        ledger.number(snapshot.contents.last_version)
        for entries, records in map(with_safe_links, snapshot.slices(list(stores))):
            dealt = [pair for name in stores for pair in stores[name].deal(records[name])]
            list(threads.map(lambda pair: pair[0].add(pair[1]), dealt))
            born = [entry.version for _, entry in entries if entry.version]
            ledger.publish(Changes(entries, born=born), None)
            report.sent = report.received = report.received + len(born)
            for store in stores.values():
                store.seal(MAX_SEGMENT_SIZE // 2)
        for store in stores.values():
            store.seal(1)
        for name in tables.BOOKS:
            add_rows(ledger, name, snapshot.rows(name))
    origin.note_snapshot(workspace, snapshot)


def add_rows(ledger: Ledger, table: str, rows: Iterable[Sequence[Any]]) -> None:
    marks = ",".join("?" * len(tables.BOOKS[table]))
    with ledger.db.transaction() as db:
        db.executemany(f"REPLACE INTO {table} VALUES ({marks})", rows)


class _Store:
    def __init__(
        self, workspace: Path, name: str, entry: StoreEntry, stack: contextlib.ExitStack
    ) -> None:
        folders = shard_folders(workspace, name, entry)
        self._shards = [stack.enter_context(contextlib.closing(Shard(f, True))) for f in folders]
        timeline = stack.enter_context(contextlib.closing(Timeline(workspace)))
        self._compactors = [Compactor(shard, timeline, lambda: None) for shard in self._shards]
        self._analyzer = Analyzer(entry.identity.get("language", "english"))
        self._folder = folders[0]
        self._widths: list[int] = []

    def deal(self, records: Iterable[Record]) -> Iterable[tuple[Shard, list[Record]]]:
        dealt: defaultdict[Shard, list[Record]] = defaultdict(list)
        for record in records:
            chunks = []
            for chunk in record.chunks:
                if chunk.vector and (width := len(chunk.vector) // 4) not in self._widths:
                    # The encoder's goes last.
                    self._widths.insert(len(self._widths) if chunk.digest else 0, width)
                    save_widths(self._folder, self._widths)
                chunks.append(chunk._replace(terms=self._analyzer.terms(chunk.text).tobytes()))
            shard = self._shards[owner((record.collection, record.id), len(self._shards))]
            dealt[shard].append(record._replace(chunks=chunks))
        return dealt.items()

    def seal(self, at_least: int) -> None:
        for compactor in self._compactors:
            compactor.seal(at_least)
