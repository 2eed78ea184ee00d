"""Bytes by key in a file that several workers share."""

import fcntl
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from flowrt.store.database import Database

_SCHEMA = "CREATE TABLE IF NOT EXISTS shelf (key BLOB PRIMARY KEY, value) WITHOUT ROWID"
_PUT = "INSERT OR REPLACE INTO shelf VALUES (?, ?)"


class Shelf:
    """A write survives `kill -9`. A power cut may lose the latest ones, and damages nothing."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = os.open(path.parent, os.O_RDONLY)
        try:
            # SQLite does not wait for another process that is switching the file to WAL.
            fcntl.flock(lock, fcntl.LOCK_EX)
            Database.create(path, _SCHEMA)
            self._database = Database(path, write=True)
        finally:
            os.close(lock)
        self._database.rows("PRAGMA synchronous=NORMAL")
        # A checkpoint syncs, and holds up every call of an `async` worker.
        self._database.rows("PRAGMA wal_autocheckpoint=4000")

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        return dict(self._database.rows_in("SELECT key, value FROM shelf WHERE key IN ({})", keys))

    def put(self, key: bytes, value: bytes) -> None:
        self._database.rows(_PUT, key, value)

    def put_all(self, pairs: Iterable[tuple[bytes, bytes]]) -> None:
        with self._database.transaction() as connection:
            connection.executemany(_PUT, pairs)

    def close(self) -> None:
        self._database.close()
