import contextlib
import random
import shlex
import shutil

import numpy as np
from PIL import Image
from snapshots.states import answers, encoded, index, sentences, state_of, texts_of, write_flows

from flowrt import Document, Flow
from flowrt.runtime.index_run import Report
from flowrt.snapshots.archive import Snapshot
from flowrt.snapshots.reindexing import reindex
from flowrt.snapshots.restoring import restore
from flowrt.snapshots.taking import take_snapshot
from flowrt.spec.loader import load_spec
from flowrt.store.catalog import Catalog
from flowrt.store.ledger import Ledger
from support import INDEX_FLOW, PODS, wait_until

TEXTS = {f"d{n}": sentences(random.Random(n)) for n in range(12)}


def snapshot_of(project, workspace="workspace"):
    path = str(project.folder / f"{workspace}.snapshot")
    take_snapshot(project.folder / workspace, path)
    encoded(project)
    return Snapshot(path)


def rebuild(project, snapshot, flow, target, redo=False, **variables):
    report = Report()
    reindex(snapshot, load_spec(flow, variables), project.folder / target, report, redo=redo)
    return report


def test_only_what_differs_is_encoded(project):
    flow = write_flows(project)
    index(project, TEXTS | {"one": "gold.", "two": "oil. gas."})
    snapshot = snapshot_of(project)
    resharded = rebuild(project, snapshot, flow, "resharded", SHARDS=8)
    # No worker ran, so no model was loaded.
    assert (resharded.indexed, resharded.pods, encoded(project)) == (14, {}, [])
    assert state_of(project.folder / "resharded") == state_of(project.workspace)
    whole = project.write("whole.yml", flow.read_text().replace(f"{PODS}:Sentences", "_pass"))
    rebuild(project, snapshot, whole, "whole")
    assert sorted(encoded(project)) == sorted(map(repr, [*TEXTS.values(), "oil. gas."]))
    for target, options in {"seeded": {"SEED": 1}, "redone": {"redo": True}}.items():
        rebuild(project, snapshot, flow, target, **options)
        assert len(encoded(project)) == 27
    assert answers(project, "seeded", ["gold"], SEED=1)[1][0][:2] == ("one", 1.0)


def test_unit_vectors_do_not_stand_in_where_length_counts(project):
    flow = write_flows(project)
    index(project, {"one": "gold."})
    text = flow.read_text().replace("ChunkIndexer", "ChunkIndexer\n    with: {metric: euclidean}")
    rebuild(project, snapshot_of(project), project.write("far.yml", text), "far")
    assert encoded(project) == ["'gold.'"]


def test_sync_goes_on_under_the_new_flow(project):
    write_flows(project)
    for name in "abc":
        project.write(f"notes/{name}.txt", f"oil {name}.")
    project.run("index", "index.yml", "notes")
    loud = write_flows(project, "loud", step="Shout")
    rebuild(project, snapshot_of(project), loud, "new")
    (project.folder / "notes/c.txt").unlink()
    report = project.json("index", loud, "notes", "-w", "new")
    assert (report["unchanged"], report["deleted"], encoded(project)) == (2, 1, [])
    # The files are as the first flow last saw them, but their documents are not.
    rebuild(project, Snapshot(str(project.folder / "workspace.snapshot")), loud, "again")
    assert project.json("index", "index.yml", "notes", "-w", "again")["indexed"] == 2


def test_resharding_does_not_apply_a_step_twice(project):
    flow = write_flows(project, step="Exclaim")
    flow.write_text(flow.read_text().replace("needs: gateway", "needs: step"))
    index(project, {"a": "oil"})
    rebuild(project, snapshot_of(project), flow, "new", SHARDS=3)
    assert texts_of(project.folder / "new") == {"a": "oil!"} and not encoded(project)


def test_chunks_that_came_with_a_document_survive(project):
    chunks = [Document(text="oil", embedding=[3, 4], tags={"n": 1}), Document(text="gas")]
    plain = "\n".join(line for line in INDEX_FLOW.splitlines() if str(PODS) not in line)
    with Flow.load(project.write("plain.yml", plain), project.workspace, lazy=True) as flow:
        flow.index([Document(id="given", chunks=chunks)])
    rebuild(project, snapshot_of(project), project.folder / "plain.yml", "new", redo=True)
    assert state_of(project.folder / "new") == state_of(project.workspace)


def test_media_outlives_its_files(project):
    pods = project.write(
        "colours.py",
        """
        from flowrt import Encoder

        class Colours(Encoder):
            def __init__(self, offset: int = 1):
                self.offset = offset

            def encode(self, docs, queries):
                return [doc.blob.mean(axis=(0, 1)) + self.offset for doc in docs]
        """,
    )
    text = INDEX_FLOW.replace(f"{PODS}:Sentences", "FrameSegmenter")
    text = text.replace(f'{PODS}:HashEncoder"', f'{pods}:Colours", with: {{offset: "${{BY:-1}}"}}')
    flow, pictures = project.write("pictures.yml", text), project.folder / "pictures"
    pictures.mkdir()
    for colour in ("red", "green", "blue"):
        Image.new("RGB", (8, 8), colour).save(pictures / f"{colour}.png")
    project.run("index", flow, "p=pictures")
    red, snapshot = (pictures / "red.png").read_bytes(), snapshot_of(project)
    shutil.move(pictures, project.folder / "away")
    restore(snapshot, project.folder / "restored", None, False)
    assert not rebuild(project, snapshot, flow, "resharded", SHARDS=3).pods
    assert rebuild(project, snapshot_of(project, "restored"), flow, "other", BY=255).indexed == 3
    for name in ("restored", "resharded", "other"):
        with Catalog(project.folder / name) as catalog:
            doc = catalog.document(("default", "p/red.png"), media=True)
        assert doc.blob == red and doc.uri.endswith("/red.png")
    np.testing.assert_allclose(doc.chunks[0].embedding, np.array([2, 1, 1]) / 6**0.5, 1e-5)
    done = project.run("snapshot", "lacking", status=3)
    assert "3 missing files" in done.stdout and "red.png" in done.stderr
    shutil.move(project.folder / "away", pictures)
    assert project.json("index", flow, "p=pictures", "-w", "restored")["unchanged"] == 3


def test_it_resumes_after_a_kill_and_keeps_dead_letters(project):
    write_flows(project, step="Picky")
    many = {f"d{n}": f"oil {n}." for n in range(300)}
    index(project, many | {"p": "poison.", "b": "bad."})
    index(project, {"s": "stall."})
    snapshot_of(project)
    loud, stalling = write_flows(project, "loud", step="Shout"), project.write("stalling", "")
    loud.write_text(loud.read_text().replace("pods:", "with: {prefetch: 1}\npods:"))
    arguments = "reindex", "workspace.snapshot", loud, "--set", "SEED=1", "-w", "new"

    def stored():
        manifest = next(project.folder.glob("new/.building-*/manifest.json"), None)
        if not manifest:
            return 0
        with contextlib.closing(Ledger(manifest.parent)) as ledger:
            return ledger.count_documents().get("default", 0)

    with project.start(*arguments) as process:
        try:
            done = wait_until(stored)
        finally:
            process.kill()
    stalling.unlink()
    assert "has not finished" in project.run("status", "-w", "new", status=2).stderr
    assert "to start anew" in project.run(*arguments, "--set", "SEED=2", status=2).stderr
    encoded(project)
    report = project.json(*arguments, status=3)
    assert report["unchanged"] >= done and len(encoded(project)) <= report["indexed"]
    assert texts_of(project.folder / "new") == many | {"s": "stall."}
    failures = project.json_lines("failed", "--json", "-w", "new")
    assert {each["id"]: each["error"][:20] for each in failures} == {
        "b": "bad",
        "p": "ValueError: poisoned",
    }
    project.write("cured", "")
    assert project.json("retry", "-w", "new")["indexed"] == 2


def test_a_misfit_names_the_commands_that_mend_it(project):
    write_flows(project)
    project.records("rows.jsonl", [{"id": id, "text": text} for id, text in TEXTS.items()])
    project.run("index", "index.yml", "rows.jsonl")
    settings = []
    for setting in ("SHARDS=3", "SEED=5"):
        settings += ["--set", setting]
        command = "index", "index.yml", "rows.jsonl", *settings
        advice = project.run(*command, status=2).stderr.splitlines()[1:]
        assert [line.split()[1] for line in advice] == ["snapshot", "reindex", "cutover"]
        for line in advice:
            project.run(*shlex.split(line)[1:])
        assert project.json(*command)["unchanged"] == len(TEXTS)
    assert "--set SEED=6" in project.run("query", "oil", "--set", "SEED=6", status=2).stderr
