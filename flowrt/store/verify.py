"""Check a whole workspace against its ledger, and rebuild the derived indexes that are damaged."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from flowrt.document import owner
from flowrt.errors import WorkspaceError
from flowrt.store.compaction import Compactor
from flowrt.store.database import RESTORE, Database
from flowrt.store.elsewhere import at_its_host
from flowrt.store.ledger import Ledger
from flowrt.store.manifest import Manifest
from flowrt.store.shard import CHUNK_BITS, Shard
from flowrt.store.soundness import check_shards
from flowrt.store.timeline import Timeline
from flowrt.store.workspace import WriteLock, shard_folders


@dataclass
class Verdict:
    documents: int = 0
    shards: int = 0
    rebuilt: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Note a problem and go on, so that one run names them all."""
        try:
            yield
        except WorkspaceError as error:
            problem = str(error).removesuffix(RESTORE).strip()
            if problem not in self.problems:
                self.problems.append(problem)


def verify(workspace: Path) -> Verdict:
    manifest, verdict = Manifest.read(workspace), Verdict()
    with (
        contextlib.closing(WriteLock(workspace)),
        verdict.noting(),
        contextlib.closing(Timeline(workspace)) as timeline,
    ):
        verdict.documents = _check_ledger(workspace, timeline)
        for name, store in manifest.stores.items():
            folders = shard_folders(workspace, name, store)
            verdict.shards += len(folders)
            with verdict.noting():
                check_shards(workspace, folders, thorough=True)
            for number, folder in enumerate(folders):
                with verdict.noting():
                    verdict.rebuilt += _check_and_repair(folder, number, len(folders))
    return verdict


@at_its_host
def _check_and_repair(folder: Path, number: int, shards: int) -> list[str]:
    """Returns the files that were rebuilt."""
    with (
        contextlib.closing(Shard(folder, write=True)) as shard,
        contextlib.closing(Timeline(folder.parent)) as timeline,
    ):
        _check_shard(shard, number, shards)
        return list(map(str, Compactor(shard, timeline, lambda: None).repair(verify=True)))


def _check_file(db: Database) -> None:
    if (finding := db.value("PRAGMA integrity_check(1)")) != "ok":
        raise WorkspaceError(f"{db.path} is damaged: {finding.splitlines()[-1]}.")


def _check_ledger(workspace: Path, timeline: Timeline) -> int:
    with contextlib.closing(Ledger(workspace)) as ledger:
        _check_file(ledger.db)
        rows = ledger.db.stream("SELECT version FROM documents WHERE version > 0")
        listed = np.sort(np.fromiter((row[0] for row in rows), np.int64))
        if not np.array_equal(listed, np.flatnonzero(timeline.live_at(timeline.latest()))):
            raise WorkspaceError(f"{ledger.db.path} is damaged: its documents and commits differ.")
    return len(listed)


def _check_shard(shard: Shard, number: int, shards: int) -> None:
    db, total = shard.db, 0
    _check_file(db)
    sql = f"""
        SELECT collection, id, chunks, (
            SELECT count(*) FROM chunks
            WHERE rowid >= position << {CHUNK_BITS} AND rowid < (position + 1) << {CHUNK_BITS}
        ) FROM records
    """
    for collection, id, listed, stored in db.stream(sql):
        if owner((collection, id), shards) != number:
            raise WorkspaceError(f"{db.path} holds {id!r}, which belongs to another shard.")
        if listed != stored:
            raise WorkspaceError(f"{db.path} holds {stored} of the {listed} chunks of {id!r}.")
        total += stored
    if strays := db.value("SELECT count(*) FROM chunks") - total:
        raise WorkspaceError(f"{db.path} holds {strays} chunks that belong to no document.")
