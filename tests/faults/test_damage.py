"""Damaged workspaces and full disks."""

import contextlib
import functools
import json
import resource
import shutil
import sqlite3

import pytest
from faults.flows import docs, index, records, search, stored

from flowrt import Flow, WorkspaceError
from flowrt.verify import verify
from support import INDEX_FLOW, Project

TEXTS = [f"Note {n}. More on {n}." for n in range(60)]
copy = functools.partial(shutil.copytree, symlinks=True)


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """A workspace, an older copy of it, and another one built from the same documents."""
    made = Project(tmp_path_factory.mktemp("copies"))
    index(made, docs(TEXTS))
    made.workspace.rename(made.folder / "other")
    index(made, docs(TEXTS[:50]))
    copy(made.workspace, made.folder / "old")
    index(made, docs(TEXTS))
    return made.folder


@pytest.fixture
def workspace(project, copies):
    return copy(copies / "workspace", project.workspace)


def put(source, target):
    shutil.rmtree(target) if target.is_dir() else target.unlink()
    (copy if source.is_dir() else shutil.copy)(source, target)


def cut(path, share):
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * share)])


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute(statement)


SHARD = "chunk_idx-1"
DAMAGE = {
    "missing": (lambda ws, _: shutil.rmtree(ws / SHARD), f"{SHARD}/shard.db is missing"),
    "empty": (lambda ws, _: cut(ws / SHARD / "shard.db", 0), f"{SHARD}/shard.db is damaged"),
    "cut short": (lambda ws, _: cut(ws / SHARD / "shard.db", 0.5), f"{SHARD}/shard.db is damaged"),
    "swapped": (lambda ws, _: put(ws / "chunk_idx-0", ws / SHARD), f"{SHARD}/shard.db belongs"),
    "foreign": (lambda ws, c: put(c / "other" / SHARD, ws / SHARD), f"{SHARD}/shard.db belongs"),
    "old": (lambda ws, c: put(c / "old" / SHARD, ws / SHARD), f"missing from the shard .*{SHARD}"),
    "old documents": (
        lambda ws, c: put(c / "old/doc_idx-0", ws / "doc_idx-0"),
        "shard .*doc_idx-0",
    ),
    "old ledger": (lambda ws, c: put(c / "old/ledger.db", ws / "ledger.db"), "ledger.db is older"),
    "no ledger": (lambda ws, _: (ws / "ledger.db").unlink(), "ledger.db is missing"),
    "cut ledger": (lambda ws, _: cut(ws / "ledger.db", 0.5), "ledger.db is damaged"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_by_verify_search_and_index(project, workspace, copies, kind):
    harm, message = DAMAGE[kind]
    harm(workspace, copies)
    with pytest.raises(WorkspaceError, match=message):
        raise WorkspaceError("\n".join(verify(workspace).problems))
    with pytest.raises(WorkspaceError, match=message):
        search(project, "note")
    with pytest.raises(WorkspaceError, match=message):
        index(project, docs(["New."]))


@pytest.mark.parametrize(
    ("file", "statement", "message"),
    [
        (f"{SHARD}/shard.db", "DELETE FROM chunks WHERE rowid % 2", "1 of the 2 chunks"),
        (f"{SHARD}/shard.db", "UPDATE records SET id = id || 'x'", "belongs to another shard"),
        (f"{SHARD}/shard.db", "INSERT INTO chunks (rowid) VALUES (1)", "belong to no document"),
        ("doc_idx-0/shard.db", "DELETE FROM records WHERE id = '3'", "such as '3'"),
        ("ledger.db", "DELETE FROM documents WHERE id = '3'", "documents and commits differ"),
    ],
)
def test_verify_finds_rows_that_disagree(workspace, file, statement, message):
    sql(workspace / file, statement)
    assert message in "".join(verify(workspace).problems)


def test_the_command_lists_every_problem(project, workspace):
    assert project.run("verify").stdout == "ok: 60 documents in 3 shards\n"
    shutil.rmtree(workspace / "chunk_idx-0")
    cut(workspace / SHARD / "shard.db", 0.5)
    verdict = project.json("verify", status=2)
    assert not verdict["ok"] and len(verdict["problems"]) == 2


@pytest.mark.parametrize("harm", ["removed", "cut short", "one bit"])
def test_verify_rebuilds_a_derived_index(project, workspace, harm):
    def ranking():
        return [(match.id, match.score) for match in search(project, "more on 7", top_k=60)]

    before, segment = ranking(), max((workspace / SHARD).glob("*.segment"))
    if harm == "one bit":
        data = segment.read_bytes()
        segment.write_bytes(bytes([data[0] ^ 1]) + data[1:])
    else:
        cut(segment, 0.5) if harm == "cut short" else segment.unlink()
        assert ranking() == before
    verdict = verify(workspace)
    assert (verdict.rebuilt, verdict.problems) == ([str(segment)], [])
    assert verify(workspace).rebuilt == [] and ranking() == before


def test_a_newer_format_is_refused(project, workspace):
    path = workspace / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    for act in (verify, lambda _: search(project, "note"), lambda _: index(project, [])):
        with pytest.raises(WorkspaceError, match=r"format 99.*Upgrade"):
            act(workspace)


def test_a_second_writer_is_refused(project, workspace):
    with Flow.load(project.index_flow, workspace):
        for act in (verify, lambda _: index(project, [])):
            with pytest.raises(WorkspaceError, match="another writer"):
                act(workspace)


@pytest.mark.parametrize("room", [0, 40_000, 600_000])
def test_a_run_goes_on_after_the_disk_was_full(project, room):
    """A limit on the size of files stands in for the disk, because any user may set one."""
    flow = project.write("index.yml", INDEX_FLOW + "with: {request_size: 20, prefetch: 2}\n")
    texts = [f"Note {n}. {'More words. ' * 5}End." for n in range(400)]

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    done = project.run("index", flow, records(project, texts), status=1, preexec_fn=limit)
    assert "Traceback" not in done.stderr and "Make room on the disk" in done.stderr
    kept = stored(project.workspace) if room > 100_000 else {}
    if room > 100_000:
        assert len(search(project, "note", top_k=400, retrieval="keyword")) == len(kept) > 0
    summary = project.json("index", flow, "in.jsonl")
    assert (summary["unchanged"], summary["indexed"]) == (len(kept), 400 - len(kept))
    assert sorted(stored(project.workspace).values()) == sorted(texts)
    assert verify(project.workspace).problems == []
