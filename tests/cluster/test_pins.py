"""Shards on nodes that share no file with the gateway, or with each other."""

import json
import shutil
from unittest.mock import ANY

import pytest
from cluster.work import documents
from snapshots.states import answers, state_of

from flowrt import Document, Flow, RunError, WorkspaceError
from flowrt.analytics.session import Session
from flowrt.cluster import keepers
from flowrt.snapshots.taking import take_snapshot
from flowrt.spec.schema import SqlOptions
from flowrt.store.catalog import Catalog
from flowrt.verify import verify
from support import INDEX_FLOW, Project

pytestmark = [pytest.mark.ray, pytest.mark.xdist_group("pins")]

SQL = "SELECT n, count(*) AS found, min(text) AS least FROM documents GROUP BY n ORDER BY n"


class Disks:
    """Two nodes. Each has a disk of its own at `folder`, which is empty for everybody else."""

    def __init__(self, cluster, hidden):
        self._cluster, self._hidden = cluster, hidden
        self.folder = cluster.folder / "disk"
        self.folder.mkdir()
        self.nodes = {}

    def backing(self, name):
        return self._hidden / f"disk-{name}"

    def start(self, name):
        self.backing(name).mkdir(exist_ok=True)
        mounts = ("--bind", self.backing(name), self.folder), ("-t", "tmpfs", "none", self._hidden)
        self.nodes[name] = self._cluster.add(cpus=1, labels={"disk": name}, mounts=mounts)

    def stop(self, name):
        self._cluster.remove(self.nodes.pop(name))

    def shard(self, workspace, node, name):
        pins = json.loads((workspace / "manifest.json").read_text())["pins"]
        return self.backing(node) / pins["name"] / name

    def flow(self, chunks="[{disk: a}, {disk: b}]", docs="{disk: b}"):
        def placed(labels):
            return (
                f"placement: {{labels: {labels}, folder: {self.folder}}}" if labels else "env: {}"
            )

        flow = INDEX_FLOW.replace("ChunkIndexer\n", f"ChunkIndexer\n    {placed(chunks)}\n")
        return flow.replace("DocumentIndexer,", f"DocumentIndexer, {placed(docs)},")


@pytest.fixture(scope="module")
def disks(ray_cluster, tmp_path_factory):
    disks = Disks(ray_cluster, tmp_path_factory.getbasetemp())
    for name in "ab":
        disks.start(name)
    yield disks
    for name in list(disks.nodes):
        disks.stop(name)


def fill(flow):
    flow.index(documents(300))
    flow.index([Document(id=n, text="gold ship.", tags={"n": 9}) for n in range(40)])
    flow.delete(map(str, range(290, 300)))


@pytest.fixture(scope="module")
def built(disks, ray_cluster, tmp_path_factory):
    """A project with the same documents in `local` and in `pinned`."""
    project = Project(tmp_path_factory.mktemp("pins"))
    project.write("index.yml", disks.flow())
    for name, ray in (("local", None), ("pinned", ray_cluster.address)):
        with Flow.load(project.index_flow, project.folder / name, ray=ray) as flow:
            fill(flow)
    return project


def test_the_manifest_says_where_shards_are_and_no_copy_is_here(built, disks):
    manifests = {
        name: json.loads((built.folder / name / "manifest.json").read_text())
        for name in ("local", "pinned")
    }
    assert manifests["local"]["format"] == 1 and "pins" not in manifests["local"]
    assert manifests["pinned"]["format"] == 2
    # Workspaces on users' disks have this shape, which must keep opening.
    places = {"chunk_idx-0": "a", "chunk_idx-1": "b", "doc_idx-0": "b"}
    assert manifests["pinned"]["pins"] == {
        "ray": "127.0.0.2:6379",
        "home": str(built.folder / "pinned"),
        "name": ANY,
        "shards": {
            shard: {"labels": {"disk": disk}, "folder": str(disks.folder)}
            for shard, disk in places.items()
        },
    }
    assert not list((built.folder / "pinned").glob("*_idx-*")) and not list(disks.folder.iterdir())
    assert (disks.shard(built.folder / "pinned", "a", "chunk_idx-0") / "shard.db").exists()
    assert not list(disks.backing("a").rglob("ledger.db"))
    shards = built.json("status", "-w", "pinned")["stores"]["chunk_idx"]
    assert [shard["node"] for shard in shards] == [{"disk": "a"}, {"disk": "b"}]
    assert sum(shard["documents"] for shard in shards) == 290


def test_documents_and_answers_are_those_of_a_local_workspace(built, disks):
    assert state_of(built.folder / "pinned") == state_of(built.folder / "local")
    assert answers(built, "pinned") == answers(built, "local")
    with Catalog(built.folder / "pinned") as catalog:
        assert sorted(int(id) for _, id in catalog.keys_matching({"n": 9})) == list(range(40))


def test_sql_works_with_workers_and_without(built):
    def through_workers(name):
        with Flow.load(built.query_flow, built.folder / name, lazy=True) as flow:
            return flow.sql(SQL)

    expected = through_workers("local")
    assert len(expected) == 8 and through_workers("pinned") == expected
    with (
        Session(SqlOptions(), built.folder / "pinned") as files,
        files.query(SQL).reading() as rows,
    ):
        assert rows.read_all() == expected


def test_a_snapshot_restores_here_and_reindexes_onto_nodes(built, disks, ray_cluster):
    take_snapshot(built.folder / "pinned", str(built.folder / "snapshot"))
    assert "disk" not in (built.folder / "snapshot/snapshot.json").read_text()
    built.run("restore", "snapshot", "-w", "restored")
    assert (built.folder / "restored/chunk_idx-0/shard.db").exists()
    built.write("moved.yml", disks.flow(chunks=None, docs="{disk: a}"))
    built.run("reindex", "snapshot", "moved.yml", "-w", "moved", "--ray", ray_cluster.address)
    assert disks.shard(built.folder / "moved", "a", "doc_idx-0").exists()
    expected = state_of(built.folder / "local")
    assert state_of(built.folder / "restored") == state_of(built.folder / "moved") == expected
    with Flow.load(built.query_flow, built.folder / "moved", lazy=True) as flow:
        assert flow.sql("SELECT max(text) AS t FROM documents WHERE n = 9")["t"][0].as_py()


def test_verify_repairs_an_index_on_its_node_and_names_a_missing_shard(built, disks):
    workspace = built.folder / "pinned"
    shard = disks.shard(workspace, "b", "chunk_idx-1")
    next(shard.glob("*.segment")).write_bytes(b"torn")
    assert len(verify(workspace).rebuilt) == 1 and not verify(workspace).rebuilt
    shutil.move(shard, shard.with_name("aside"))
    try:
        assert "disk=b" in verify(workspace).problems[0]
        with pytest.raises(WorkspaceError, match=r"disk=b.*chunk_idx-1/shard.db is missing"):
            answers(built, "pinned")
    finally:
        shutil.move(shard.with_name("aside"), shard)


def test_shards_stay_where_they_are(built, disks, ray_cluster):
    other = built.write("other.yml", disks.flow(docs="{disk: a}"))
    for path, name in ((other, "pinned"), (built.index_flow, "local")):
        with pytest.raises(WorkspaceError, match=r"(?s)not where.*flowrt reindex .* --ray"):
            Flow.load(path, built.folder / name, ray=ray_cluster.address).__enter__()


def test_a_workspace_may_move_but_a_copy_is_refused(project, disks, on_ray):
    path, copy = project.write("index.yml", disks.flow()), project.folder / "copy"
    with Flow.load(path, project.workspace, lazy=True) as flow:
        flow.index(documents(5))
    shutil.copytree(project.workspace, copy)
    with Flow.load(path, copy, lazy=True) as flow:
        with pytest.raises(WorkspaceError, match="is a copy of"):
            flow.delete(["0"])
        shutil.rmtree(project.workspace)
        assert flow.delete(["0"]).deleted == 1


def test_shards_agree_on_a_width_and_spare_what_a_reader_holds(project, disks, on_ray):
    path = project.write("index.yml", disks.flow())
    with Flow.load(path, project.workspace) as flow:
        flow.index(documents(20))
        odd = [Document(id=f"odd{n}", embedding=[1.0, 2.0]) for n in range(8)]
        assert flow.index(odd).failed == 8
        with Catalog(project.workspace) as before:
            flow.delete(map(str, range(20)))
            assert len(list(before.documents())) == 20
        flow.index(documents(1))
    with Catalog(project.workspace) as after:
        assert len(list(after.shards_holding("documents")[0].scan())) == 1


def test_a_first_attempt_with_wrong_labels_binds_nobody(project, disks, on_ray):
    wrong = project.write("wrong.yml", disks.flow(docs="{disk: c}"))
    with pytest.raises(RunError, match=r"doc_idx-0.*disk=c is not in the Ray cluster"):
        Flow.load(wrong, project.workspace).__enter__()
    with Flow.load(project.index_flow, project.workspace, lazy=True) as flow:
        assert flow.index(documents(3)).indexed == 3
    assert (project.workspace / "doc_idx-0").exists()


def test_a_lost_shard_is_a_named_error_until_its_node_is_back(built, disks, monkeypatch):
    monkeypatch.setattr(keepers, "LOST_SHARD_SECONDS", 2)
    workspace, lost = built.folder / "pinned", "the shard chunk_idx-0 is lost: the node with disk=a"
    with Flow.load(built.query_flow, workspace) as flow:
        assert len(flow.search("oil")[0].matches) == 10
        disks.stop("a")
        with pytest.raises(RunError, match=lost):
            flow.search("oil")
    with pytest.raises(RunError, match=lost):
        take_snapshot(workspace, str(built.folder / "short"))
    assert not (built.folder / "short").exists()
    disks.start("a")
    assert answers(built, "pinned") == answers(built, "local")
