"""The truth of one shard: numbered versions of documents and their chunks, in SQLite."""

from collections.abc import Iterator, Sequence
from itertools import chain, compress
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flowrt import codec
from flowrt.document import Document, Vector
from flowrt.store.database import Database
from flowrt.store.elsewhere import open_database

SHARD_FILE = "shard.db"

# A chunk's row id is its record's position, shifted by this, plus its number in the record.
CHUNK_BITS = 24
_ROWS_AT_ONCE = 256

# A record's size, a measure of the work to index it: its chunks, and more if it has many tags.
RECORD_SIZE = "max(chunks, 1) + length(tags) / 256"

# Its one row is a bitmap of versions. A shard from an earlier flowrt gets it at its first purge.
_PURGED_TABLE = "CREATE TABLE IF NOT EXISTS purged (versions BLOB)"
_SCHEMA = f"""
{_PURGED_TABLE};
-- A position is never used twice, so a reader catches up by reading those past its last.
CREATE TABLE records (
    position INTEGER PRIMARY KEY AUTOINCREMENT, version INTEGER NOT NULL UNIQUE,
    collection TEXT, id TEXT, chunks INTEGER, tags BLOB, uri TEXT, mime_type TEXT, text TEXT,
    media BLOB
);
CREATE TABLE chunks (
    rowid INTEGER PRIMARY KEY, id TEXT, tags BLOB, digest BLOB, vector BLOB, text TEXT, terms BLOB
);
CREATE INDEX chunks_by_digest ON chunks (digest) WHERE digest IS NOT NULL;
-- The derived indexes on disk. Each covers the positions from `first` to `last`.
CREATE TABLE segments (name TEXT, first INTEGER, last INTEGER, records INTEGER, size INTEGER)
"""


class Chunk(NamedTuple):
    """As stored: `tags` is MessagePack, `vector` float32, `terms` 64-bit hashes in text order."""

    id: str
    tags: bytes
    digest: bytes | None
    vector: bytes | None
    text: str
    terms: bytes


class Record(NamedTuple):
    """As stored: `tags` is MessagePack, and so is `media`, the blob, embedding and own chunks."""

    version: int
    collection: str
    id: str
    chunks: Sequence[Chunk]
    tags: bytes
    uri: str = ""
    mime_type: str = ""
    text: str = ""
    media: bytes | None = None


# Records as columns: a list of values for each field of Record, in its order.
Records = list[list[Any]]


def by_column(rows: Sequence[Any], kind: type[Record | Chunk] = Record) -> list[list[Any]]:
    return [list(map(itemgetter(n), rows)) for n in range(len(kind._fields))]


class Shard:
    def __init__(self, folder: Path, write: bool = False) -> None:
        self.folder = folder
        self.db = open_database(folder, SHARD_FILE, write)

    @staticmethod
    def create(folder: Path) -> None:
        Database.create(folder / SHARD_FILE, _SCHEMA)

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / SHARD_FILE).exists()

    def add(self, records: Sequence[Record]) -> None:
        self.add_columns(by_column(records))

    def add_columns(self, records: Records) -> None:
        """Store versions durably, all or none. One that is here already is a replay."""
        if not (versions := records[0]):
            return
        with self.db.transaction():
            sql = "SELECT version FROM records WHERE version BETWEEN ? AND ?"
            if present := {row[0] for row in self.db.stream(sql, min(versions), max(versions))}:
                is_new = [version not in present for version in versions]
                records = [list(compress(column, is_new)) for column in records]
            versions, collections, ids, chunks, *rest = records
            first, counts = self.last_position() + 1, list(map(len, chunks))
            # Given NULL, SQLite counts the positions up from `first`.
            self._insert("records", [[None] * len(ids), versions, collections, ids, counts, *rest])
            rowids: list[int] = []
            for position, count in compress(enumerate(counts, first), counts):
                rowids += range(position << CHUNK_BITS, (position << CHUNK_BITS) + count)
            self._insert("chunks", [rowids, *by_column(list(chain.from_iterable(chunks)), Chunk)])

    def _insert(self, table: str, columns: Sequence[Sequence[Any]]) -> None:
        # An error undoes the whole transaction, and OR FAIL spares each statement its own journal.
        self.db.insert(f"INSERT OR FAIL INTO {table}", columns, _ROWS_AT_ONCE, may_be_large=True)

    def last_position(self) -> int:
        return int(self.db.value("SELECT seq FROM sqlite_sequence WHERE name = 'records'") or 0)

    def size_after(self, position: int) -> int:
        sql = f"SELECT total({RECORD_SIZE}) FROM records WHERE position > ?"
        return int(self.db.value(sql, position))

    def versions_with_vectors(self) -> Iterator[int]:
        """The newest first."""
        sql = f"""
            SELECT version FROM chunks CROSS JOIN records ON position = chunks.rowid >> {CHUNK_BITS}
            WHERE vector IS NOT NULL ORDER BY chunks.rowid DESC
        """
        return (row[0] for row in self.db.stream(sql))

    def remove(self, versions: Sequence[int]) -> list[int]:
        """Those of these versions that are here. Returns their positions."""
        sql = "SELECT position FROM records WHERE version IN ({})"
        if not (positions := sorted(row[0] for row in self.db.rows_in(sql, versions))):
            return []
        with self.db.transaction() as db:
            db.executemany("DELETE FROM records WHERE position = ?", zip(positions))
            ranges = (chunk_range(position, position) for position in positions)
            db.executemany("DELETE FROM chunks WHERE rowid BETWEEN ? AND ?", ranges)
        self.db.shrink()
        return positions

    def purged(self) -> bytes:
        """A bitmap of versions that are known not to be here."""
        if not self.db.value("SELECT 1 FROM sqlite_master WHERE name = 'purged'"):
            return b""
        return self.db.value("SELECT versions FROM purged") or b""

    def note_purged(self, versions: bytes) -> None:
        """In the rows' own file, so that no copy of them comes with a newer note."""
        with self.db.transaction() as db:
            db.execute(_PURGED_TABLE)
            db.execute("REPLACE INTO purged (rowid, versions) VALUES (1, ?)", (versions,))

    def vectors_by_digest(self, digests: Sequence[bytes]) -> dict[bytes, Vector]:
        sql = "SELECT vector FROM chunks WHERE digest = ? LIMIT 1"
        found = {digest: self.db.value(sql, digest) for digest in set(digests)}
        return {digest: np.frombuffer(raw, np.float32) for digest, raw in found.items() if raw}

    def documents(self, versions: Sequence[int], media: bool = False) -> dict[int, Document]:
        """The stored documents among these versions, without their chunks."""
        sql = f"SELECT {_columns(media)} FROM records WHERE version IN ({{}})"
        return {row[0]: _document(row) for row in self.db.rows_in(sql, versions)}

    def scan(self, media: bool = False) -> Iterator[Document]:
        """Every stored version, live or not, in order of version."""
        sql = f"SELECT {_columns(media)} FROM records WHERE version > ? ORDER BY version"
        last = 0
        # Short transactions, so that a slow consumer does not keep the log from being reset.
        while rows := self.db.rows(f"{sql} LIMIT 100", last):
            yield from map(_document, rows)
            last = rows[-1][0]

    def chunks_of(self, version: int) -> list[Document]:
        position = self.db.value("SELECT position FROM records WHERE version = ?", version) or 0
        sql = "SELECT id, text, tags, vector, digest FROM chunks WHERE rowid BETWEEN ? AND ?"
        return [
            Document(
                id=id,
                text=text,
                tags=codec.loads(tags),
                embedding=vector and np.frombuffer(vector, np.float32),
                digest=digest or b"",
            )
            for id, text, tags, vector, digest in self.db.rows(
                sql, *chunk_range(position, position)
            )
        ]

    def close(self) -> None:
        self.db.close()


def chunk_range(first: int, last: int) -> tuple[int, int]:
    """The first and last row id that the chunks of a range of positions can have."""
    return first << CHUNK_BITS, ((last + 1) << CHUNK_BITS) - 1


def _columns(media: bool) -> str:
    last = "media" if media else "NULL"
    return f"version, collection, id, tags, uri, mime_type, text, {last}"


def _document(row: Sequence[Any]) -> Document:
    version, collection, id, tags, uri, mime_type, text, media = row
    blob, embedding, *_ = codec.loads(media) if media else (None, None)
    return Document(
        id=id, collection=collection, text=text, blob=blob, uri=uri, mime_type=mime_type,
        tags=codec.loads(tags), embedding=embedding, version=version,
    )  # fmt: skip
