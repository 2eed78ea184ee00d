"""A live workspace as it stands at one commit, read while its writer goes on."""

import contextlib
import sqlite3
from collections.abc import Iterator, Sequence
from itertools import compress, filterfalse, pairwise, repeat, starmap
from operator import itemgetter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from flowrt.document import owners
from flowrt.errors import RunError, WorkspaceError
from flowrt.snapshots.slices import (
    SLICE_BYTES,
    SLICE_ROWS,
    Columns,
    Slice,
    by_column,
    by_row,
    in_runs,
)
from flowrt.store.catalog import Catalog
from flowrt.store.database import Database
from flowrt.store.manifest import Manifest
from flowrt.store.shard import CHUNK_BITS, Chunk, Record, Shard

_OF_RECORD = f"c.rowid >= position << {CHUNK_BITS} AND c.rowid < (position + 1) << {CHUNK_BITS}"
_SIZES = f"""
    SELECT version, length(tags) + length(text) + ifnull(length(media), 0) + iif(chunks, (
        SELECT total(length(c.tags) + length(c.text) + ifnull(length(vector), 0))
        FROM chunks AS c WHERE {_OF_RECORD}
    ), 0)
    FROM records WHERE version IN ({{}})
"""
_RECORDS = """
    SELECT version, collection, id, chunks, tags, uri, mime_type, text, media
    FROM records WHERE version IN ({}) ORDER BY version
"""
_CHUNKS = f"""
    SELECT c.id, c.tags, digest, vector, c.text
    FROM records CROSS JOIN chunks AS c ON {_OF_RECORD}
    WHERE version IN ({{}}) ORDER BY version, c.rowid
"""


class Capture(Catalog):
    """`books` is a private copy of the ledger, which vanishes with the process."""

    def __init__(self, workspace: Path) -> None:
        # The catalog's pin comes first, and also spares every version published after it.
        super().__init__(workspace)
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self.enter_context(_explaining_errors(workspace))
            self.books = self.enter_context(contextlib.closing(sqlite3.connect("")))
            self.ledger.db.connection.backup(self.books)
            on_failure.pop_all()
        # A writer notes its flow and its encoders before it publishes what they have made.
        noted = Manifest.read(workspace)
        self.manifest.encoders, self.manifest.shape = noted.encoders, noted.shape
        self.stamp = self.ledger.db.stamp

    def slices(self, stores: Sequence[str], where: str = "true") -> Iterator[Slice]:
        """At least one, in the order of writing. Their chunks have no terms."""
        cursor = self.books.execute(f"SELECT * FROM documents WHERE {where} ORDER BY version")
        names = [name for name, *_ in cursor.description]
        rows = cursor.fetchmany(SLICE_ROWS)
        while True:
            yield from self._slices_of(by_column(rows, names), stores)
            if not (rows := cursor.fetchmany(SLICE_ROWS)):
                return

    def _slices_of(self, entries: Columns, stores: Sequence[str]) -> Iterator[Slice]:
        """The records are weighed first, since any of them may be huge."""
        readers = {name: _Reader(self.stores[name], entries) for name in stores}
        sizes = np.zeros(len(entries["version"]))
        for reader in readers.values():
            sizes += reader.sizes()
        for rows in _runs(sizes):
            yield Slice(
                {name: values[rows] for name, values in entries.items()},
                {name: reader.records(rows) for name, reader in readers.items()},
            )


@contextlib.contextmanager
def _explaining_errors(workspace: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        raise RunError(
            f"cannot work with a temporary copy of the ledger of {workspace}: {error}. Make room "
            "on the disk, or name another folder in TMPDIR. `flowrt verify` checks the ledger."
        ) from error


def _runs(sizes: NDArray[np.float64]) -> list[slice]:
    """As few as have about a slice's bytes each."""
    total = int(sizes.sum()) + 1
    numbers = (sizes.cumsum() - sizes) * (total // SLICE_BYTES + 1) // total
    starts = np.flatnonzero(np.diff(numbers)) + 1
    return list(starmap(slice, pairwise([0, *starts.tolist(), len(sizes)])))


class _Reader:
    """Finds the records of some entries in one store. A shard may be on another host."""

    def __init__(self, shards: Sequence[Shard], entries: Columns) -> None:
        self._shards, self._ids = shards, entries["id"]
        self._versions = np.array(entries["version"], np.int64)
        self._owners = np.array(owners(entries["collection"], self._ids, len(shards)), np.int64)

    def _dealt(self, rows: slice) -> Iterator[tuple[Database, list[int]]]:
        versions, owners = self._versions[rows], self._owners[rows]
        for number in np.unique(owners).tolist():
            yield self._shards[number].db, versions[(owners == number) & (versions > 0)].tolist()

    def sizes(self) -> list[float]:
        sizes = {0: 0.0}
        for db, versions in self._dealt(slice(None)):
            sizes.update(db.rows_in(_SIZES, versions))
            if lacking := next(filterfalse(sizes.__contains__, versions), 0):
                id = self._ids[self._versions.searchsorted(lacking)]
                raise WorkspaceError(f"{db.path} lacks {id!r}. `flowrt verify` tells more.")
        return list(map(sizes.__getitem__, self._versions.tolist()))

    def records(self, rows: slice) -> list[Record]:
        records: list[Record] = []
        for db, versions in self._dealt(rows):
            columns = by_column(db.rows_in(_RECORDS, versions), Record._fields)
            chunked = list(compress(columns["version"], columns["chunks"]))
            chunks = by_column(db.rows_in(_CHUNKS, chunked), Chunk._fields[:-1])
            if sum(columns["chunks"]) != len(chunks["id"]):
                raise WorkspaceError(f"{db.path} lacks chunks. `flowrt verify` tells more.")
            made = by_row(Chunk, *chunks.values(), repeat(b""))
            columns["chunks"] = in_runs(made, columns["chunks"])
            records += by_row(Record, *columns.values())
        return sorted(records, key=itemgetter(0))
