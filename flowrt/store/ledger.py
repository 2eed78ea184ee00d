"""The single commit point: which version of each key is published, and what has failed."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flowrt.document import Key
from flowrt.store.database import Database
from flowrt.store.timeline import LEDGER_FILE, Timeline

_SCHEMA = """
CREATE TABLE documents (
    collection TEXT, id TEXT, version INTEGER NOT NULL, content BLOB NOT NULL, input TEXT NOT NULL,
    stamp BLOB NOT NULL, file TEXT NOT NULL,
    PRIMARY KEY (collection, id)
) WITHOUT ROWID;
-- Partial, so that writes which come from no input pay nothing for it.
CREATE INDEX documents_by_input ON documents (input, stamp) WHERE input != '';
CREATE TABLE failures (
    collection TEXT, id TEXT, pod TEXT, error TEXT, origin TEXT, permanent INTEGER, content BLOB,
    input TEXT, action TEXT, payload BLOB, stamp BLOB, file TEXT,
    PRIMARY KEY (collection, id)
);
CREATE INDEX failures_by_input ON failures (input, stamp);
-- How each input was last read, and what each record file held when it was last read whole.
CREATE TABLE inputs (name TEXT PRIMARY KEY, settings TEXT);
CREATE TABLE record_files (
    input TEXT, file TEXT, stamp BLOB, rows INTEGER, documents INTEGER, known INTEGER,
    PRIMARY KEY (input, file)
);
-- No version up to `settled` is in flight. `born` and `died` are arrays of version numbers.
CREATE TABLE commits (number INTEGER PRIMARY KEY, settled INTEGER, born BLOB, died BLOB);
-- `live` is a bitmap of the versions that are live at commit `number`.
CREATE TABLE base (number INTEGER, live BLOB);
CREATE TABLE numbering (reserved INTEGER);
INSERT INTO commits VALUES (0, 0, x'', x'');
INSERT INTO base VALUES (0, x'00');
INSERT INTO numbering VALUES (0)
"""

# Version numbers are reserved on disk ahead of use, so that none is used twice after a crash.
_RESERVATION = 1 << 16
_FOLD_EVERY = 256
_CACHE_KIB = 16 << 10
# Other threads run during a statement, and each one ends in a wait for the interpreter's lock.
_ROWS_AT_ONCE = 8192


class Entry(NamedTuple):
    """`version` is 0 for a document that the flow dropped."""

    version: int
    content: bytes
    input: str
    stamp: bytes = b""
    file: str = ""


_COLUMNS = ("collection", "id", *Entry._fields)


class Failure(NamedTuple):
    """A dead letter. It has no payload if the document could not be read."""

    collection: str
    id: str
    pod: str
    error: str
    origin: str
    permanent: bool
    content: bytes
    input: str
    action: str
    payload: bytes | None
    stamp: bytes = b""
    file: str = ""


class Changes:
    """One commit. A key appears in each of its lists at most once."""

    def __init__(self, entries: Sequence[tuple[Key, Entry]] = (), born: Iterable[int] = ()) -> None:
        rows = [key + entry for key, entry in entries]
        # The new rows of `documents`, by column.
        self.entries = {name: list(map(itemgetter(n), rows)) for n, name in enumerate(_COLUMNS)}
        self.removed: list[Key] = []
        self.failures: list[Failure] = []
        self.cleared: list[Key] = []
        self.born, self.died = list(born), list[int]()

    def __bool__(self) -> bool:
        lists = self.entries["id"], self.removed, self.failures, self.cleared, self.born, self.died
        return any(lists)


class Ledger:
    def __init__(self, workspace: Path, write: bool = False) -> None:
        self.db = Database(workspace / LEDGER_FILE, write)
        self._workspace, self._write = workspace, write
        if write:
            # Ids come in any order, so each commit touches pages all over the table.
            self.db.rows(f"PRAGMA cache_size=-{_CACHE_KIB}")
        self._used = self._reserved = int(self.db.value("SELECT reserved FROM numbering"))

    @staticmethod
    def create(workspace: Path) -> None:
        Database.create(workspace / LEDGER_FILE, _SCHEMA)

    def entries(self, keys: Sequence[Key]) -> dict[Key, Entry]:
        return {row[:2]: Entry(*row[2:]) for row in self._by_key("documents", _COLUMNS, keys)}

    def failures_of(self, keys: Sequence[Key]) -> dict[Key, Failure]:
        if not self.db.value("SELECT 1 FROM failures LIMIT 1"):
            return {}
        return {row[:2]: Failure(*row) for row in self._by_key("failures", Failure._fields, keys)}

    def _by_key(self, table: str, columns: Sequence[str], keys: Sequence[Key]) -> Iterator[Any]:
        ids: dict[str, list[str]] = {}
        for collection, run in groupby(keys, itemgetter(0)):
            ids.setdefault(collection, []).extend(map(itemgetter(1), run))
        # A join, because `IN` would first build an index of the ids.
        sql = f"""
            SELECT ?1, {",".join(columns[1:])} FROM (VALUES {{}})
            CROSS JOIN {table} ON collection = ?1 AND id = column1
        """
        for collection, group in ids.items():
            yield from self.db.rows_in(sql, group, collection)

    def failures(self) -> Iterator[Failure]:
        """The dead letters as they stand now, read in short transactions."""
        for (rowid,) in self.db.rows("SELECT rowid FROM failures ORDER BY collection, id"):
            for row in self.db.rows("SELECT * FROM failures WHERE rowid = ?", rowid):
                yield Failure(*row)

    def count_documents(self) -> dict[str, int]:
        sql = "SELECT collection, count(*) FROM documents WHERE version > 0 GROUP BY collection"
        return dict(self.db.rows(sql))

    def count_failures(self) -> int:
        return int(self.db.value("SELECT count(*) FROM failures"))

    def is_empty(self) -> bool:
        return not self.db.value("SELECT 1 FROM documents WHERE version > 0 LIMIT 1")

    def number(self, count: int) -> range:
        """Version numbers for new writes."""
        first, self._used = self._used + 1, self._used + count
        if self._used > self._reserved:
            self._reserve(self._used + _RESERVATION)
        return range(first, self._used + 1)

    def _reserve(self, number: int) -> None:
        with self.db.transaction() as db:
            db.execute("UPDATE numbering SET reserved = ?", (number,))
        self._reserved = number

    def publish(self, changes: Changes, first_in_flight: int | None) -> None:
        if not changes:
            return
        settled = self._used if first_in_flight is None else first_in_flight - 1
        born, died = (np.array(each, "<i8").tobytes() for each in (changes.born, changes.died))
        by_key = "WHERE collection = ? AND id = ?"
        with self.db.transaction() as db:
            self.db.insert("REPLACE INTO documents", [*changes.entries.values()], _ROWS_AT_ONCE)
            db.executemany(f"DELETE FROM documents {by_key}", changes.removed)
            db.executemany(f"DELETE FROM failures {by_key}", changes.cleared)
            marks = ",".join("?" * len(Failure._fields))
            db.executemany(f"REPLACE INTO failures VALUES ({marks})", changes.failures)
            added = db.execute("INSERT INTO commits VALUES (NULL,?,?,?)", (settled, born, died))
        if added.lastrowid and not added.lastrowid % _FOLD_EVERY:
            self._fold()

    def _fold(self) -> None:
        """Replace the commits that nobody reads any more by one bitmap."""
        timeline = Timeline(self._workspace)
        horizon = timeline.horizon()
        bits = np.packbits(timeline.live_at(horizon)).tobytes()
        timeline.close()
        with self.db.transaction() as db:
            db.execute("UPDATE base SET number = ?, live = ?", (horizon, bits))
            db.execute("DELETE FROM commits WHERE number < ?", (horizon,))

    def close(self) -> None:
        try:
            if self._write and self._used < self._reserved:
                self._reserve(self._used)
                self._fold()
        finally:
            self.db.close()
