"""What a rebuilt workspace has seen of the one that it came from, so that it can catch up."""

import contextlib
from pathlib import Path

from flowrt.errors import UsageError
from flowrt.snapshots.archive import Snapshot
from flowrt.snapshots.capture import Capture
from flowrt.store.database import Database

ORIGIN_FILE = "origin.db"

_SCHEMA = """
CREATE TABLE IF NOT EXISTS source (stamp INTEGER);
CREATE TABLE IF NOT EXISTS seen (
    collection TEXT, id TEXT, is_failure INTEGER, content BLOB, input TEXT,
    PRIMARY KEY (collection, id, is_failure)
) WITHOUT ROWID;
-- Keys are listed here before they are written, since a crash leaves them in any state.
CREATE TABLE IF NOT EXISTS pending (
    collection TEXT, id TEXT, PRIMARY KEY (collection, id)
) WITHOUT ROWID;
DELETE FROM source; DELETE FROM seen; DELETE FROM pending
"""
_STATE = """
CREATE TEMP VIEW state AS
    SELECT collection, id, 0, content, input FROM documents WHERE version > 0
    UNION ALL SELECT collection, id, 1, content, input FROM failures
"""
IS_PENDING = "(collection, id) IN pending"


def note_snapshot(workspace: Path, snapshot: Snapshot) -> None:
    Database.create(workspace / ORIGIN_FILE, _SCHEMA)
    columns = ["collection", "id", "content", "input"]
    live = (row[:-1] for row in snapshot.rows("ledger", [*columns, "version"]) if row[-1])
    with (
        contextlib.closing(Database(workspace / ORIGIN_FILE, write=True)) as origin,
        origin.transaction() as db,
    ):
        db.execute("INSERT INTO source VALUES (?)", (snapshot.contents.source,))
        db.executemany("INSERT INTO seen VALUES (?,?,0,?,?)", live)
        db.executemany("INSERT INTO seen VALUES (?,?,1,?,?)", snapshot.rows("failures", columns))


def note_equal(workspace: Path, source: Capture) -> None:
    """From now on `workspace` follows `source`, and lacks nothing of it."""
    Database.create(workspace / ORIGIN_FILE, _SCHEMA)
    _attach(workspace, source)
    with source.books as db:
        db.execute("INSERT INTO source VALUES (?)", (source.stamp,))
        db.execute("INSERT INTO seen SELECT * FROM state")


def _attach(workspace: Path, source: Capture) -> None:
    source.books.execute("ATTACH ? AS origin", (str(workspace.absolute() / ORIGIN_FILE),))
    source.books.execute(_STATE)


def list_pending(workspace: Path, source: Capture) -> int:
    """List the keys that have changed in `source`, where IS_PENDING finds them."""
    db, stamps = source.books, []
    if (workspace / ORIGIN_FILE).exists():
        _attach(workspace, source)
        stamps = db.execute("SELECT stamp FROM source").fetchall()
    if stamps != [(source.stamp,)]:
        raise UsageError(
            f"{workspace} was not made from a snapshot of {source.workspace}. Make it with "
            "`flowrt reindex` or `flowrt restore`, and name the live workspace with -w."
        )
    with db:
        for one, other in (("state", "seen"), ("seen", "state")):
            differing = f"SELECT * FROM {one} EXCEPT SELECT * FROM {other}"
            db.execute(f"INSERT OR IGNORE INTO pending SELECT collection, id FROM ({differing})")
    return int(db.execute("SELECT count(*) FROM pending").fetchone()[0])


def note_caught_up(source: Capture) -> None:
    with source.books as db:
        db.execute(f"DELETE FROM seen WHERE {IS_PENDING}")
        db.execute(f"INSERT INTO seen SELECT * FROM state WHERE {IS_PENDING}")
        db.execute("DELETE FROM pending")
