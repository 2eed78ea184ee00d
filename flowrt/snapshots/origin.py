"""What a rebuilt workspace has seen of the one that it came from, so that it can catch up."""

import contextlib
from itertools import compress
from pathlib import Path

from flowrt.errors import UsageError
from flowrt.snapshots.archive import Snapshot
from flowrt.snapshots.capture import Capture
from flowrt.snapshots.filling import Filling
from flowrt.store.database import Database

ORIGIN_FILE = "origin.db"
_ROWS_AT_ONCE = 1024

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
    SELECT collection, id, 0 AS is_failure, content, input FROM documents WHERE version > 0
    UNION ALL SELECT collection, id, 1, content, input FROM failures
"""
# The keys that are new or changed, and those that are gone. Both sides are in order of key, so
# looking each one up is quicker than the temporary index of an EXCEPT.
_DIFFERING = (
    """
    SELECT collection, id FROM state AS now WHERE NOT EXISTS (
        SELECT 1 FROM seen WHERE (collection, id, is_failure, content, input)
        = (now.collection, now.id, now.is_failure, now.content, now.input)
    )
    """,
    """
    SELECT collection, id FROM seen WHERE NOT iif(
        is_failure,
        EXISTS (SELECT 1 FROM failures WHERE (collection, id) = (seen.collection, seen.id)),
        (SELECT version > 0 FROM documents WHERE (collection, id) = (seen.collection, seen.id)) IS 1
    )
    """,
)
IS_PENDING = "(collection, id) IN pending"


def note_snapshot(workspace: Path, snapshot: Snapshot) -> None:
    Database.create(workspace / ORIGIN_FILE, _SCHEMA)
    with contextlib.closing(Database(workspace / ORIGIN_FILE, write=True)) as origin:
        filling, names = Filling(origin, "seen"), ["collection", "id", "content", "input"]
        with origin.transaction() as db:
            db.execute("INSERT INTO source VALUES (?)", (snapshot.contents.source,))
            into = f"INSERT INTO seen ({', '.join(names)}, is_failure)"
            for part in snapshot.parts("ledger", [*names, "version"]):
                live = [list(compress(part[name], part["version"])) for name in names]
                origin.insert(into, [*live, [0] * len(live[0])], _ROWS_AT_ONCE)
            for part in snapshot.parts("failures", names):
                origin.insert(into, [*part.values(), [1] * len(part["id"])], _ROWS_AT_ONCE)
        filling.finish()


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
        for sql in _DIFFERING:
            db.execute(f"INSERT OR IGNORE INTO pending {sql}")
    return int(db.execute("SELECT count(*) FROM pending").fetchone()[0])


def note_caught_up(source: Capture) -> None:
    with source.books as db:
        db.execute(f"DELETE FROM seen WHERE {IS_PENDING}")
        db.execute(f"INSERT INTO seen SELECT * FROM state WHERE {IS_PENDING}")
        db.execute("DELETE FROM pending")
