"""Filling a new SQLite file quickly. It is in a hidden folder, and a crash starts it anew."""

from flowrt.store.database import Database, sync

_CACHE_KIB = 2 << 10


class Filling:
    """Until `finish`, the file is not synced and has no index, and `sorted_table` is filled aside.

    Keys come in any order, and sorting them once costs far less than finding each one's page.
    """

    def __init__(self, db: Database, sorted_table: str = "") -> None:
        self._db, self._table = db, sorted_table
        for setting in ("journal_mode=MEMORY", "synchronous=OFF", "temp_store=FILE"):
            db.rows(f"PRAGMA {setting}")
        db.rows(f"PRAGMA cache_size=-{_CACHE_KIB}")
        sql = "SELECT name, sql FROM sqlite_master WHERE type = 'index' AND sql IS NOT NULL"
        self._indexes = dict(db.rows(sql))
        for name in self._indexes:
            db.rows(f"DROP INDEX {name}")
        if sorted_table:
            # It hides the real table from every statement that names no schema.
            db.rows(f"CREATE TEMP TABLE {sorted_table} AS SELECT * FROM main.{sorted_table}")

    def finish(self) -> None:
        db, table = self._db, self._table
        if table:
            db.rows(f"REPLACE INTO main.{table} SELECT * FROM temp.{table} ORDER BY collection, id")
            db.rows(f"DROP TABLE temp.{table}")
        for sql in self._indexes.values():
            db.rows(sql)
        sync(db.path)
        db.rows("PRAGMA synchronous=FULL")
        db.rows("PRAGMA journal_mode=WAL")
