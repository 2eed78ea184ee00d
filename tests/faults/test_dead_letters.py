import pytest
from faults.flows import acted, docs, heal, index, indexing, records, search, stored

from flowrt import Document, Flow

pytestmark = pytest.mark.usefixtures("launcher")


def test_failed_lists_them_and_retry_runs_just_those(project):
    flow = indexing(project)
    texts = ["Fine.", "raise \x1b[2J.", "corrupt one."]
    project.run("index", flow, records(project, texts), "--set", "SHARDS=3", status=3)
    first, second = project.json_lines("failed", "--json")
    assert (first["id"], first["pod"], first["permanent"]) == ("1", "misfit", False)
    assert "no good" in first["error"] and first["origin"].endswith("in.jsonl:2")
    assert (second["error"], second["permanent"]) == ("it is corrupt", True)
    assert "permanent, in misfit: it is corrupt" in project.run("failed").stdout

    (project.folder / "in.jsonl").unlink()
    assert project.json("retry", status=3)["failed"] == 2
    assert "asks for 2" in project.run("retry", "--set", "SHARDS=2", status=2).stderr
    heal(project)
    summary = project.json("retry")
    assert (summary["indexed"], summary["unchanged"]) == (2, 0)
    assert project.run("failed", "--json").stdout == ""
    assert sorted(stored(project.workspace).values()) == sorted(texts)


def test_retry_reads_again_what_could_not_be_read(project):
    project.write("in.jsonl", '{"id": "a", "text": "Ash."}\n{"id": "b", "text": "Elm."\n')
    project.run("index", project.index_flow, "in.jsonl", status=3)
    assert project.json("retry", status=3)["failed"] == 1
    project.write("in.jsonl", '{"id": "a", "text": "Ash."}\n{"id": "b", "text": "Elm."}\n')
    assert project.json("retry")["indexed"] == 1
    assert project.run("failed", "--json").stdout == ""


def test_a_permanent_failure_alerts_once_and_waits_for_a_change(project):
    flow, path = indexing(project), records(project, ["Fine.", "corrupt one."])
    assert project.json("index", flow, path, status=3)["failed"] == 1
    summary = project.json("index", flow, path)
    assert (summary["known"], summary["failed"], acted(project)) == (1, 0, ["1"])
    assert index(project, docs(["Fine.", "corrupt two."])).failed == 1
    assert index(project, docs(["Fine.", "corrupt two."]), indexing(project, "BatchMisfit")).failed


def test_a_failed_update_leaves_the_previous_version_whole(project):
    with Flow.load(indexing(project), project.workspace) as flow:
        flow.index(docs(["Leek soup. Rye bread.", "Fig tart."]))
        assert flow.index(docs(["raise this.", "exit that."])).failed == 2
        assert stored(project.workspace) == {"0": "Leek soup. Rye bread.", "1": "Fig tart."}
        assert search(project, "rye")[0].text == "Leek soup. Rye bread."
        # Any later write of a key clears its dead letter, so a retry brings nothing back.
        flow.delete(["0"])
        flow.index([Document(id="1", text="Fig tart.")])
    heal(project)
    assert project.json("retry")["indexed"] == 0
    assert stored(project.workspace) == {"1": "Fig tart."}


def test_they_name_a_missing_workspace(project):
    for name in ("failed", "retry", "verify"):
        assert "there is no workspace" in project.run(name, status=2).stderr
    assert not project.workspace.exists()
