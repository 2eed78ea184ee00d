"""Bytes by key in a file that several workers share."""

import contextlib
import fcntl
import os
import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path

from flowrt.errors import FatalError
from flowrt.store.database import Database

# Small pages, because every write logs a whole one, and syncing the log stalls the worker.
_SCHEMA = """
    PRAGMA page_size=1024;
    PRAGMA journal_mode=WAL;
    CREATE TABLE IF NOT EXISTS shelf (key BLOB PRIMARY KEY, value) WITHOUT ROWID;
"""
_PUT = "INSERT OR REPLACE INTO shelf VALUES (?, ?)"


class Shelf:
    """A write survives `kill -9`. A power cut may lose the latest ones, and damages nothing."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = os.open(path.parent, os.O_RDONLY)
        try:
            # SQLite does not wait for another process that is switching the file to WAL.
            fcntl.flock(lock, fcntl.LOCK_EX)
            with contextlib.closing(sqlite3.connect(path)) as connection:
                connection.executescript(_SCHEMA)
            self._database = Database(path, write=True)
        except sqlite3.DatabaseError as error:
            raise FatalError(f"{path}: {error}") from error
        finally:
            os.close(lock)
        self._database.rows("PRAGMA synchronous=NORMAL")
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
