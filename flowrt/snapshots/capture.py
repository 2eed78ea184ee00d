"""A live workspace as it stands at one commit, read while its writer goes on."""

import contextlib
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from flowrt.document import Key, owner
from flowrt.errors import WorkspaceError
from flowrt.runtime.streams import in_requests
from flowrt.snapshots.media import Files
from flowrt.snapshots.tables import Slice
from flowrt.store.catalog import Catalog
from flowrt.store.ledger import Entry
from flowrt.store.manifest import Manifest
from flowrt.store.shard import CHUNK_BITS, Chunk, Record, Shard

# A slice ends at either. It is the unit of work and of memory for every command.
SLICE_ROWS, SLICE_BYTES = 8192, 8 << 20
# A shard may be on another host, so it is asked for many records at once.
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 512, 1 << 20

_SIZES = """
    SELECT version, length(tags) + length(text) + ifnull(length(media), 0) + chunks * 2048
    FROM records WHERE version IN ({})
"""
_RECORDS = """
    SELECT version, collection, id, tags, uri, mime_type, text, media
    FROM records WHERE version IN ({})
"""
_CHUNKS = f"""
    SELECT version, c.id, c.tags, digest, vector, c.text, x'' FROM records CROSS JOIN chunks AS c
    ON c.rowid >= position << {CHUNK_BITS} AND c.rowid < (position + 1) << {CHUNK_BITS}
    WHERE version IN ({{}}) ORDER BY version, c.rowid
"""

Row = tuple[Key, Entry]


class Capture(Catalog):
    """`books` is a private copy of the ledger, which vanishes with the process."""

    def __init__(self, workspace: Path) -> None:
        # The catalog's pin comes first, and also spares every version published after it.
        super().__init__(workspace)
        self.books = self.enter_context(contextlib.closing(sqlite3.connect("")))
        self.ledger.db.connection.backup(self.books)
        # The writer notes an encoder before it publishes any of its vectors.
        self.manifest.encoders = Manifest.read(workspace).encoders
        self.stamp = self.ledger.db.stamp
        self.files = Files()

    def slices(self, stores: Sequence[str], where: str = "true") -> Iterator[Slice]:
        """In the order of writing. The last one may be empty."""
        made, size = Slice([], {name: [] for name in stores}), 0
        for group in self._groups(stores, where):
            found = {name: self._records(name, group) for name in stores}
            for key, entry in group:
                if len(made.entries) >= SLICE_ROWS or size >= SLICE_BYTES:
                    yield made
                    made, size = Slice([], {name: [] for name in stores}), 0
                made.entries.append((key, entry))
                for name in stores if entry.version else ():
                    record = self.files.added_to(found[name].pop(entry.version))
                    made.records[name].append(record)
                    size += _size(record)
        yield made

    def _groups(self, stores: Sequence[str], where: str) -> Iterator[list[Row]]:
        """The ledger's rows, as many at a time as have small records."""
        cursor = self.books.execute(f"SELECT * FROM documents WHERE {where} ORDER BY version")
        sizes: defaultdict[int, int] = defaultdict(int)
        while rows := [(row[:2], Entry(*row[2:])) for row in cursor.fetchmany(_ROWS_AT_ONCE)]:
            sizes.clear()
            for name in stores:
                for shard, keys in self._by_shard(name, rows).items():
                    for version, size in shard.db.rows_in(_SIZES, list(keys)):
                        sizes[version] += size
            groups = in_requests(
                rows, _ROWS_AT_ONCE, lambda: _BYTES_AT_ONCE, lambda row: sizes[row[1].version]
            )
            yield from (group for group, _ in groups)

    def _by_shard(self, store: str, rows: Iterable[Row]) -> dict[Shard, dict[int, Key]]:
        shards = self.stores[store]
        dealt: dict[Shard, dict[int, Key]] = defaultdict(dict)
        for key, entry in rows:
            if entry.version:
                dealt[shards[owner(key, len(shards))]][entry.version] = key
        return dealt

    def _records(self, store: str, rows: Iterable[Row]) -> dict[int, Record]:
        records: dict[int, Record] = {}
        for shard, keys in self._by_shard(store, rows).items():
            db, versions = shard.db, list(keys)
            chunks: defaultdict[int, list[Chunk]] = defaultdict(list)
            if self.manifest.stores[store].holds == "chunks":
                for row in db.rows_in(_CHUNKS, versions):
                    chunks[row[0]].append(Chunk._make(row[1:]))
            for row in db.rows_in(_RECORDS, versions):
                records[row[0]] = Record._make((*row[:3], chunks[row[0]], *row[3:]))
            if lacking := keys.keys() - records.keys():
                id = keys[min(lacking)][1]
                raise WorkspaceError(f"{db.path} lacks {id!r}. `flowrt verify` tells more.")
        return records


def _size(record: Record) -> int:
    chunks = sum(len(c.tags) + len(c.text) + len(c.vector or b"") for c in record.chunks)
    return len(record.tags) + len(record.text) + len(record.media or b"") + chunks
