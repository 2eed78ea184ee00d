"""Check a whole workspace against its ledger, and rebuild the derived indexes that are damaged."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from flowrt.document import owner, owners
from flowrt.errors import FlowrtError, WorkspaceError
from flowrt.runtime.contents import Hasher
from flowrt.runtime.cores import usable_cores
from flowrt.spec.model import GATEWAY
from flowrt.spec.recorded import index_spec
from flowrt.store.building import without_cycle_collection
from flowrt.store.compaction import Compactor
from flowrt.store.copies import Comparison
from flowrt.store.database import RESTORE, Database
from flowrt.store.elsewhere import at_its_host
from flowrt.store.ledger import Ledger
from flowrt.store.manifest import Manifest
from flowrt.store.shard import CHUNK_BITS, Shard
from flowrt.store.soundness import check_shards
from flowrt.store.terms import Analyzer
from flowrt.store.timeline import Timeline
from flowrt.store.workspace import WriteLock, shard_folders

_CACHE_KIB = 32 << 10
_KEYS_AT_ONCE = 4096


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
    stores = {name: shard_folders(workspace, name, each) for name, each in manifest.stores.items()}
    lock = contextlib.closing(WriteLock(workspace))
    with lock, contextlib.ExitStack() as stack, verdict.noting():
        # SQLite checks its files outside the interpreter, while this thread checks their rows.
        threads = ThreadPoolExecutor(usable_cores())
        stack.callback(threads.shutdown, cancel_futures=True)
        files = {each: threads.submit(_check_shard_file, each) for each in chain(*stores.values())}
        verdict.documents = _check_ledger(workspace)
        for name, folders in stores.items():
            verdict.shards += len(folders)
            with verdict.noting():
                check_shards(workspace, folders, thorough=True)
            for number, folder in enumerate(folders):
                with verdict.noting():
                    files[folder].result()
                    verdict.rebuilt += _check_and_repair(folder, number, len(folders))
                    if manifest.stores[name].holds == "chunks":
                        _settle(_compare_copies(folder, name), workspace, manifest)
    return verdict


def _check_file(db: Database) -> None:
    # It looks each row up in each index, in no order.
    db.rows(f"PRAGMA cache_size=-{_CACHE_KIB}")
    if (finding := db.value("PRAGMA integrity_check(1)")) != "ok":
        raise WorkspaceError(f"{db.path} is damaged: {finding.splitlines()[-1]}.")


def _check_ledger(workspace: Path) -> int:
    with (
        contextlib.closing(Ledger(workspace)) as ledger,
        contextlib.closing(Timeline(workspace)) as timeline,
    ):
        _check_file(ledger.db)
        rows = ledger.db.stream("SELECT version FROM documents WHERE version > 0")
        listed = np.sort(np.fromiter(map(itemgetter(0), rows), np.int64))
        if not np.array_equal(listed, np.flatnonzero(timeline.live_at(timeline.latest()))):
            raise WorkspaceError(f"{ledger.db.path} is damaged: its documents and commits differ.")
    return len(listed)


@at_its_host
def _check_shard_file(folder: Path) -> None:
    sql = f"""
        SELECT id, chunks, (
            SELECT count(*) FROM chunks
            WHERE rowid >= position << {CHUNK_BITS} AND rowid < (position + 1) << {CHUNK_BITS}
        ) AS stored
        FROM records WHERE chunks IS NOT stored LIMIT 1
    """
    with contextlib.closing(Shard(folder).db) as db:
        _check_file(db)
        for id, listed, stored in db.rows(sql):
            raise WorkspaceError(f"{db.path} holds {stored} of the {listed} chunks of {id!r}.")
        total = db.value("SELECT ifnull(sum(chunks), 0) FROM records")
        if strays := db.value("SELECT count(*) FROM chunks") - total:
            raise WorkspaceError(f"{db.path} holds {strays} chunks that belong to no document.")


@at_its_host
def _check_and_repair(folder: Path, number: int, shards: int) -> list[str]:
    """Returns the files that were rebuilt."""
    with (
        contextlib.closing(Shard(folder, write=True)) as shard,
        contextlib.closing(Timeline(folder.parent)) as timeline,
    ):
        keys = shard.db.stream("SELECT collection, id FROM records")
        while shards > 1 and (block := list(islice(keys, _KEYS_AT_ONCE))):
            collections, ids = zip(*block)
            for id, found in zip(ids, owners(collections, ids, shards)):
                if found != number:
                    path = shard.db.path
                    raise WorkspaceError(f"{path} holds {id!r}, which belongs to another shard.")
        return list(map(str, Compactor(shard, timeline, lambda: None).repair(verify=True)))


def _document_folders(workspace: Path, manifest: Manifest) -> list[Path]:
    name = manifest.first_store("documents")
    return shard_folders(workspace, name, manifest.stores[name]) if name else []


@at_its_host
def _compare_copies(folder: Path, store: str) -> Sequence[Sequence[Any]]:
    manifest = Manifest.read(folder.parent)
    analyzer = Analyzer(manifest.stores[store].identity.get("language", "english"))
    with contextlib.ExitStack() as stack, without_cycle_collection():
        shard, *documents = (
            stack.enter_context(contextlib.closing(Shard(each)))
            for each in (folder, *_document_folders(folder.parent, manifest))
        )
        return Comparison(shard, documents, analyzer).run()


def _settle(doubts: Sequence[Sequence[Any]], workspace: Path, manifest: Manifest) -> None:
    """A document is damaged if it has the ledger's hash only once its chunk has mended it."""
    folders = _document_folders(workspace, manifest)
    for collection, id, version, at, character in doubts:
        key = collection, id
        with (
            contextlib.closing(Shard(folders[owner(key, len(folders))])) as shard,
            contextlib.closing(Ledger(workspace)) as ledger,
        ):
            doc, entry = shard.documents([version], True)[version], ledger.entries([key]).get(key)
        doc.text = doc.text[:at] + character + doc.text[at + 1 :]
        if entry and entry[:2] == (version, Hasher(manifest.shape).hash_of(doc)):
            if _has_steps_ahead_of_documents(workspace):
                return
            raise WorkspaceError(f"{shard.db.path} is damaged: the text of {id!r} has changed.")


def _has_steps_ahead_of_documents(workspace: Path) -> bool:
    """A step's edit looks just like damage. Only the flow tells, if it is there and trusted."""
    try:
        pods = index_spec(None, workspace, {}).pods
    except FlowrtError:
        return False
    return any(pod.holds == "documents" and pod.needs != (GATEWAY,) for pod in pods)
