"""What one run has met so far. It lies in a temporary database, so memory follows no input."""

import sqlite3
from collections.abc import Collection, Iterable, Iterator
from itertools import islice, repeat
from typing import Any, TypeVar

from flowrt import codec
from flowrt.document import Key

_SCHEMA = """
PRAGMA journal_mode=OFF;
PRAGMA cache_size=-16384;
CREATE TABLE claims (
    collection TEXT, id TEXT, file TEXT, times INTEGER, PRIMARY KEY (collection, id)
) WITHOUT ROWID;
CREATE TABLE side_tags (path TEXT PRIMARY KEY, tags BLOB) WITHOUT ROWID;
CREATE TABLE marks (kind TEXT, value, PRIMARY KEY (kind, value)) WITHOUT ROWID;
CREATE TABLE positions (position INTEGER PRIMARY KEY, id TEXT);
CREATE TABLE queues (name TEXT, item BLOB);
CREATE INDEX by_name ON queues (name);
BEGIN;
"""
_CLAIM = "INSERT OR IGNORE INTO claims VALUES (?,?,?,1)"
_PAGE = 512

T = TypeVar("T")


class Scratch:
    def __init__(self) -> None:
        self._db = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._db.executescript(_SCHEMA)

    def claim(self, key: Key, file: str) -> tuple[str, int]:
        """The file that first gave this key, and how often the key has now been given."""
        if self._db.execute(_CLAIM, (*key, file)).rowcount:
            return file, 1
        # Not RETURNING, which SQLite has only since 3.35.
        where = "WHERE collection = ? AND id = ?"
        self._db.execute(f"UPDATE claims SET times = times + 1 {where}", key)
        first, times = self._db.execute(f"SELECT file, times FROM claims {where}", key).fetchone()
        return first, times

    def claim_all(self, claims: Iterable[tuple[str, str, str]]) -> None:
        """Each is a collection, an id and the file that gave it."""
        self._db.executemany(_CLAIM, claims)

    def unclaimed(self, keys: Collection[Key]) -> list[Key]:
        """Of at most a page of keys."""
        claimed: set[Key] = set()
        marks, ids = ",".join("?" * len(keys)), [id for _, id in keys]
        sql = f"SELECT collection, id FROM claims WHERE collection = ? AND id IN ({marks})"
        for collection in {collection for collection, _ in keys}:
            claimed.update(self._db.execute(sql, [collection, *ids]))
        return [key for key in keys if key not in claimed]

    def mark(self, kind: str, values: Iterable[bytes]) -> None:
        self._db.executemany("INSERT OR IGNORE INTO marks VALUES (?,?)", zip(repeat(kind), values))

    def is_marked(self, kind: str, value: bytes | int) -> bool:
        sql = "SELECT 1 FROM marks WHERE kind = ? AND value = ?"
        return self._db.execute(sql, (kind, value)).fetchone() is not None

    def mark_superseded(self, kind: str, ids: Iterable[str | None]) -> bool:
        """Mark each position whose id comes again later, and say whether there is one."""
        self._db.executemany("INSERT INTO positions VALUES (?,?)", enumerate(ids))
        sql = """
            INSERT OR IGNORE INTO marks SELECT ?, position FROM positions WHERE id NOT NULL
                AND position NOT IN (SELECT max(position) FROM positions GROUP BY id)"""
        count = self._db.execute(sql, (kind,)).rowcount
        self._db.execute("DELETE FROM positions")
        return count > 0

    def set_side_tags(self, path: str, tags: dict[str, Any]) -> None:
        merged = (self.side_tags(path) or {}) | tags
        self._db.execute("REPLACE INTO side_tags VALUES (?,?)", (path, codec.dumps(merged)))

    def side_tags(self, path: str) -> dict[str, Any] | None:
        row = self._db.execute("SELECT tags FROM side_tags WHERE path = ?", (path,)).fetchone()
        return codec.loads(row[0]) if row else None

    def push(self, queue: str, item: object) -> None:
        self._db.execute("INSERT INTO queues VALUES (?,?)", (queue, codec.dumps(item)))

    def queued(self, queue: str) -> Iterator[Any]:
        rows = self._db.execute("SELECT item FROM queues WHERE name = ? ORDER BY rowid", (queue,))
        return (codec.loads(item) for (item,) in rows)

    def clear(self, queue: str) -> None:
        self._db.execute("DELETE FROM queues WHERE name = ?", (queue,))


def pages(items: Iterable[T]) -> Iterator[list[T]]:
    """As many at a time as one statement takes."""
    rest = iter(items)
    return iter(lambda: list(islice(rest, _PAGE)), [])
