import contextlib
import hashlib
import json
import os
import random
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import uuid
from functools import partial

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from snapshots.states import answers, encoded, index, sentences, state_of, texts_of, write_flows

from flowrt import Document, Flow, codec
from flowrt.errors import UsageError
from flowrt.runtime.index_run import Report
from flowrt.snapshots import capture, staging, tables
from flowrt.snapshots.archive import Snapshot, _checksum
from flowrt.snapshots.filling import Filling
from flowrt.snapshots.reindexing import reindex
from flowrt.snapshots.restoring import restore
from flowrt.snapshots.slices import Slice, by_column
from flowrt.snapshots.taking import take_snapshot
from flowrt.spec.loader import load_spec
from flowrt.store.shard import Chunk, Record

TEXTS = {f"d{n}": sentences(random.Random(n)) for n in range(12)}


@pytest.fixture
def snapshot(project):
    write_flows(project)
    index(project, TEXTS)
    take_snapshot(project.workspace, str(project.folder / "snapshot"))
    encoded(project)
    return project.folder / "snapshot"


def test_other_tools_read_it(snapshot):
    documents, chunks = (pq.read_table(snapshot / name) for name in ("documents", "chunks"))
    assert {row["id"]: row["text"] for row in documents.to_pylist()} == TEXTS
    first = next(row for row in chunks.to_pylist() if row["chunk_id"] == "d0#0")
    assert json.loads(first["tags"]) == {"start": 0, "end": len(first["text"])}
    assert len(first["vector"]) == 32 and first["exact_tags"] is None


SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text()
VALUES = st.recursive(
    SCALARS | st.binary() | st.just(np.arange(3, dtype=np.int8)),
    lambda inner: (
        st.lists(inner) | st.dictionaries(st.text() | st.integers(0, 9) | st.binary(), inner)
    ),
    max_leaves=8,
)
BLOBS = st.none() | st.binary() | st.just(np.ones((2, 2), np.uint8))


@given(st.dictionaries(st.text(), VALUES, max_size=3), BLOBS, st.booleans())
def test_any_record_comes_back_exactly(tags, blob, has_vector):
    vector = np.array([0.1, -2], np.float32) if has_vector else None
    media = codec.dumps([blob, vector]) if has_vector or blob is not None else None
    record = Record(7, "c", "i", [], codec.dumps(tags), "u", "m", "t\0", media)
    chunks = [
        Chunk("a", record.tags, None, None, "", b""),
        Chunk("b", b"\x80", b"d", b"1234", "t", b""),
    ]
    records = [record._replace(version=6, chunks=chunks), record]
    names = {"store": ("own", "chunks")}
    parts = tables.tables_of(Slice(by_column([], tables.LEDGER.names), {"store": records}), names)
    json.loads(parts["own"]["tags"][0].as_py())
    assert list(tables.records_of(parts, names)) == [records]


def test_sync_goes_on_after_a_restore(project):
    write_flows(project, step="Picky")
    for name, text in {"a": "oil ship.", "b": "gold.", "c": "bad.", "d": "skip."}.items():
        project.write(f"notes/{name}.txt", text)
    project.records("rows.jsonl", [{"id": "r", "text": "yen rate.", "year": 1987}])
    project.run("index", "index.yml", "notes", "rows.jsonl", status=3)
    taken = project.json("snapshot", "snapshot")
    assert (taken["documents"], taken["chunks"], taken["failed"]) == (3, 3, 1)
    encoded(project)
    project.run("restore", "snapshot", "--shards", 3, "-w", "new")
    assert state_of(project.folder / "new") == state_of(project.workspace)
    assert answers(project, "new") == answers(project, "workspace")
    assert project.json("failed", "-w", "new") == project.json("failed")
    (project.folder / "notes/a.txt").write_text("oil ship. corn.")
    (project.folder / "notes/b.txt").unlink()
    arguments = "index.yml", "notes", "rows.jsonl", "--set", "SHARDS=3", "-w", "new"
    report = project.json("index", *arguments)
    assert [report[name] for name in ("indexed", "deleted", "unchanged", "known")] == [1, 1, 2, 1]
    assert encoded(project) == ["'corn.'"]


def test_the_width_of_vectors_is_kept(project, snapshot):
    restore(Snapshot(str(snapshot)), project.folder / "new", None, False)
    with Flow.load(project.index_flow, project.folder / "new", lazy=True) as flow:
        report = flow.index([Document(id="narrow", embedding=[1, 2])])
    assert "the index has 32" in report.failures[0].error


def test_an_empty_workspace(project):
    index(project, {})
    take_snapshot(project.workspace, str(project.folder / "snapshot"))
    restore(Snapshot(str(project.folder / "snapshot")), project.folder / "new", None, False)
    assert state_of(project.folder / "new") == {}


def test_every_damaged_part_is_named(snapshot):
    parts = list(snapshot.rglob("*.*"))
    assert len(parts) == 8
    for path in parts:
        whole = path.read_bytes()
        middle = whole.index(b'"documents": 12') + 13 if path.suffix == ".json" else len(whole) // 2
        flipped = whole[:middle] + bytes([whole[middle] ^ 2]) + whole[middle + 1 :]
        for damaged in (flipped, whole[:-9], b"", None):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            with pytest.raises(UsageError, match=str(path.relative_to(snapshot))):
                Snapshot(str(snapshot))
        path.write_bytes(whole)


def test_a_bad_snapshot_changes_no_target(project, snapshot):
    before = state_of(project.workspace)
    (snapshot / "chunks/000000.parquet").write_bytes(b"PAR1")
    said = project.run("restore", "snapshot", "--replace", status=2).stderr
    assert "snapshot/chunks/000000.parquet is damaged" in said
    (snapshot / "snapshot.json").write_text('{"format": 99}')
    said = project.run("reindex", "snapshot", "index.yml", "-w", "new", status=2).stderr
    assert "Upgrade flowrt" in said
    assert state_of(project.workspace) == before and not (project.folder / "new").exists()


def forged(snapshot, change, **parts):
    """A copy with some changes, and with checksums that fit them."""
    copy = shutil.copytree(snapshot, snapshot.with_name(uuid.uuid4().hex))
    fields = json.loads((copy / "snapshot.json").read_text())
    for name, table in parts.items():
        pq.write_table(table, path := copy / name / "000000.parquet")
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        fields["tables"][name][0] |= {"bytes": path.stat().st_size, "sha256": digest}
    change(fields)
    del fields["checksum"]
    (copy / "snapshot.json").write_text(json.dumps(fields | {"checksum": _checksum(fields)}))
    return str(copy)


def test_a_snapshot_that_contradicts_itself_is_refused_by_name(project, snapshot):
    documents = pq.read_table(snapshot / "documents")
    store = {"shards": 1, "holds": "chunks", "identity": {}}
    for change, parts, named in [
        (lambda f: f.update(id="x/../.."), {}, "snapshot.json is damaged: id"),
        (lambda f: f.update(last_version=1 << 60), {}, "snapshot.json is damaged: last_v"),
        (lambda f: f["workspace"]["stores"].update({"../x": store}), {}, "no indexer's name"),
        (lambda f: f["workspace"]["stores"]["doc_idx"].update(shards=10**9), {}, "4096 shards"),
        (lambda f: f["tables"].pop("chunks"), {}, "every part of `chunks`"),
        (lambda f: f.update(last_version=3), {}, "ledger/000000.parquet has a wrong version"),
        (len, {"documents": documents.drop_columns("uri")}, "documents/000000.parquet is damaged"),
        (len, {"documents": documents.slice(1)}, "documents/000000.parquet does not hold"),
    ]:
        with pytest.raises(UsageError, match=named):
            restore(Snapshot(forged(snapshot, change, **parts)), project.workspace, None, True)
        assert texts_of(project.workspace) == TEXTS
    (part := snapshot / "chunks/000000.parquet").unlink()
    os.mkfifo(part)
    with pytest.raises(UsageError, match="parquet is no regular file"):
        Snapshot(str(snapshot))


def test_replacing_spares_the_snapshot_and_the_flow(project, snapshot):
    inside = shutil.copytree(snapshot, project.workspace / "backup")
    flow = shutil.copy(project.index_flow, project.workspace)
    for command in (["restore", inside], ["reindex", snapshot, flow]):
        assert "would be deleted" in project.run(*command, "--replace", status=2).stderr
    assert inside.exists() and os.path.exists(flow)


def test_one_jobs_result_is_not_taken_for_anothers(project, snapshot, monkeypatch):
    source, new = Snapshot(str(snapshot)), project.folder / "new"
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(staging, "_move_up", lambda *_: 1 / 0)
        restore(source, new, 1, False)
    restore(source, new, 3, True)
    assert (new / "chunk_idx-2").exists() and texts_of(new) == TEXTS


def test_nothing_is_overwritten_unasked(project, snapshot):
    source, papers = Snapshot(str(snapshot)), project.write("papers/manifest.json", "{}")
    for taken in (snapshot, papers):
        with pytest.raises(UsageError, match="overwrites nothing"):
            take_snapshot(project.workspace, str(taken))
    with pytest.raises(UsageError, match="neither empty nor a workspace"):
        restore(source, papers.parent, None, replace=True)
    assert list(papers.parent.iterdir()) == [papers]
    index(project, {"later": "corn."})
    with pytest.raises(UsageError, match="--replace"):
        restore(source, project.workspace, None, replace=False)
    with Flow.load(project.query_flow, project.workspace, lazy=True) as flow:
        flow.search("corn")
        with pytest.raises(UsageError, match="being searched"):
            restore(source, project.workspace, None, replace=True)
    assert "later" in texts_of(project.workspace)
    restore(source, project.workspace, 1, replace=True)
    assert texts_of(project.workspace) == TEXTS
    assert not (project.workspace / "chunk_idx-1").exists()


# The real command, which kills itself at the nth step that changes a folder.
KILLED_AT = """
import os, sys
from flowrt.cli import main
left = int(sys.argv.pop(1))
def count(event, arguments):
    global left
    creates = event == "open" and arguments[1] == "x"
    if creates or event in ("os.rename", "os.rmdir", "shutil.rmtree"):
        if not (left := left - 1):
            os.kill(os.getpid(), 9)
sys.addaudithook(count)
main()
"""


def is_killed(project, step, *arguments):
    command = [sys.executable, "-B", "-c", KILLED_AT, str(step), *arguments]
    status = subprocess.run(command, cwd=project.folder, capture_output=True).returncode
    assert status in (0, -signal.SIGKILL)
    return bool(status)


def test_a_killed_snapshot_is_no_snapshot(project, snapshot):
    for step in (2, 8):
        assert is_killed(project, step, "snapshot", f"cut{step}")
        with pytest.raises(UsageError, match="never finished"):
            Snapshot(str(project.folder / f"cut{step}"))
    assert index(project, TEXTS).unchanged == len(TEXTS)


def test_a_killed_restore_leaves_the_old_or_is_finished_by_a_rerun(project, snapshot):
    wanted, source, outcomes = state_of(project.workspace), Snapshot(str(snapshot)), set()
    index(project, {"old": "corn."}, "old")
    for step in range(1, 100, 2):
        target = shutil.copytree(project.folder / "old", project.folder / f"t{step}", symlinks=True)
        if not is_killed(project, step, "restore", "snapshot", "--replace", "-w", target):
            break
        outcomes.add(is_usable := (target / "manifest.json").exists())
        assert not is_usable or texts_of(target) in ({"old": "corn."}, TEXTS)
        restore(source, target, None, replace=True)
        assert state_of(target) == wanted and not list(target.glob(".*"))
    assert outcomes == {True, False}


def test_restored_files_are_set_up_as_any_others(project, snapshot):
    def layout(path):
        with contextlib.closing(sqlite3.connect(path)) as db:
            mode = db.execute("PRAGMA journal_mode").fetchall()
            return mode + db.execute("SELECT sql FROM sqlite_master ORDER BY name").fetchall()

    restore(Snapshot(str(snapshot)), new := project.folder / "new", None, False)
    for path in project.workspace.rglob("*.db"):
        assert layout(new / path.relative_to(project.workspace)) == layout(path)


def test_large_chunks_make_small_parts(project, monkeypatch):
    monkeypatch.setattr(capture, "SLICE_BYTES", 10_000)
    flow = project.write("chunks.yml", "{pods: [{name: chunk_idx, uses: ChunkIndexer}]}")
    with Flow.load(flow, project.workspace, lazy=True) as running:
        running.index(Document(id=n, embedding=np.ones(1000) + n) for n in range(20))
    take_snapshot(project.workspace, path := str(project.folder / "snapshot"))
    rows = [part.rows for part in Snapshot(path).contents.tables["chunks"]]
    assert sum(rows) == 20 and max(rows) == 3


def test_a_reindex_does_not_go_on_with_half_a_restore(project, snapshot, monkeypatch):
    source, new = Snapshot(str(snapshot)), project.folder / "new"
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(Filling, "finish", lambda _: 1 / 0)
        restore(source, new, None, False)
    reindex(source, load_spec(project.index_flow), new, Report(), redo=True)
    assert state_of(new) == state_of(project.workspace)


@pytest.mark.parametrize("command", [["snapshot", "more"], ["restore", "snapshot", "-w", "new"]])
def test_a_full_disk_is_named(project, command):
    """A limit on the size of files stands in for the disk."""
    flow = project.write("keep.yml", "{pods: [{name: doc_idx, uses: DocumentIndexer}]}")
    with Flow.load(flow, project.workspace, lazy=True) as running:
        # The ledger is larger than SQLite's cache.
        running.index(Document(id=f"{n:0900d}") for n in range(3000))
    take_snapshot(project.workspace, str(project.folder / "snapshot"))
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (300_000, 300_000))
    said = project.run(*command, status=1, preexec_fn=limit).stderr
    assert "Make room on the disk" in said and "Traceback" not in said
    project.run(*command)
