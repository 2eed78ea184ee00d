"""Whether a store's shards are the ledger's own, and as new as it is.

Every opening of a workspace asks, so that a careless copy or restore is an error and never a
shorter list of results.
"""

import contextlib
import secrets
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from flowrt.document import owner
from flowrt.errors import WorkspaceError
from flowrt.store.database import RESTORE, Database
from flowrt.store.elsewhere import at_its_host, open_database
from flowrt.store.shard import SHARD_FILE
from flowrt.store.timeline import LEDGER_FILE, Numbers, ReadPoints, Timeline

# An old copy of a shard lacks the newest documents, and among so many each shard has some.
_NEWEST_PER_SHARD = 256


def stamp(workspace: Path, folders: Sequence[Path]) -> None:
    """Mark new shards with their place in this workspace."""
    with contextlib.closing(Database(workspace / LEDGER_FILE, write=True)) as ledger:
        if not ledger.stamp:
            ledger.stamp = secrets.randbits(30) + 1
        for folder in folders:
            _mark(folder, _stamp_of(folder, ledger))


@at_its_host
def _mark(folder: Path, number: int) -> None:
    with contextlib.closing(Database(folder / SHARD_FILE, write=True)) as shard:
        shard.stamp = number


def _stamp_of(folder: Path, ledger: Database) -> int:
    return zlib.crc32(folder.name.encode(), ledger.stamp) >> 1


def check_shards(workspace: Path, folders: Sequence[Path], thorough: bool = False) -> None:
    """Looks for the newest live documents or, if `thorough`, for all of them."""
    with (
        contextlib.closing(Database(workspace / LEDGER_FILE)) as ledger,
        contextlib.closing(Timeline(workspace)) as timeline,
        contextlib.closing(ReadPoints(workspace)) as points,
    ):
        wanted = np.flatnonzero(timeline.live_at(points.pin()))
        if not thorough:
            wanted = wanted[-_NEWEST_PER_SHARD * len(folders) :]
        first = int(wanted[0]) if len(wanted) else 0
        found = {folder: _versions(folder, ledger, first) for folder in folders}
        # Read last, because a writer reserves a number before any shard hears of it.
        reserved = ledger.value("SELECT reserved FROM numbering")
        for folder, versions in found.items():
            if versions.max(initial=0) > reserved:
                raise WorkspaceError(f"{ledger.path} is older than the shard {folder}. {RESTORE}")
        lost = np.setdiff1d(wanted, np.concatenate(list(found.values())), assume_unique=True)
        if len(lost):
            raise WorkspaceError(_describe_loss(ledger, folders, lost))


def _versions(folder: Path, ledger: Database, first: int) -> Numbers:
    with contextlib.closing(open_database(folder, SHARD_FILE)) as shard:
        rows = shard.stream("SELECT version FROM records WHERE version >= ?", first)
        versions = np.fromiter((row[0] for row in rows), np.int64)
        if shard.stamp not in (0, _stamp_of(folder, ledger)):
            raise WorkspaceError(
                f"{shard.path} belongs to another shard or another workspace. {RESTORE}"
            )
        return versions


def _describe_loss(ledger: Database, folders: Sequence[Path], lost: Numbers) -> str:
    sql = "SELECT collection, id FROM documents WHERE version IN ({})"
    keys = ledger.rows_in(sql, lost[-900:].tolist())
    lacking = sorted({folders[owner(key, len(folders))] for key in keys}) or folders
    example = f", such as {keys[0][1]!r}" if keys else ""
    return (
        f"documents that the ledger lists{example}, are missing from the shard "
        f"{' and '.join(map(str, lacking))}. It may be an old copy. {RESTORE}"
    )
