"""What one run has met so far. It lies in a temporary database, so memory follows no input."""

import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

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
_PAGE = 500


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

    def claim_all(self, keys: Iterable[Key], file: str) -> None:
        self._db.executemany(_CLAIM, ((*key, file) for key in keys))

    def is_claimed(self, key: Key) -> bool:
        sql = "SELECT 1 FROM claims WHERE collection = ? AND id = ?"
        return self._db.execute(sql, key).fetchone() is not None

    def mark(self, kind: str, value: str | bytes) -> None:
        self._db.execute("INSERT OR IGNORE INTO marks VALUES (?,?)", (kind, value))

    def is_marked(self, kind: str, value: str | bytes | int) -> bool:
        sql = "SELECT 1 FROM marks WHERE kind = ? AND value = ?"
        return self._db.execute(sql, (kind, value)).fetchone() is not None

    def mark_superseded(self, kind: str, ids: Iterable[tuple[int, str]]) -> bool:
        """Mark each position whose id comes again later, and say whether there is one."""
        self._db.executemany("INSERT INTO positions VALUES (?,?)", ids)
        sql = """
            INSERT OR IGNORE INTO marks SELECT ?, position FROM positions
                WHERE position NOT IN (SELECT max(position) FROM positions GROUP BY id)"""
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
        sql = "SELECT rowid, item FROM queues WHERE name = ? AND rowid > ? ORDER BY rowid LIMIT ?"
        last = 0
        while rows := self._db.execute(sql, (queue, last, _PAGE)).fetchall():
            last = rows[-1][0]
            yield from (codec.loads(item) for _, item in rows)
