"""A workspace on a read-only mount, or another user's, can be read, and never wrongly."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

from flowrt import Document, Flow
from support import FLOWRT

# Root gives up its right to ignore permissions.
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)
SEARCHER = """
import sys
from flowrt import Flow

with Flow.load("query.yml", workspace="workspace") as flow:
    for line in sys.stdin:
        print(sorted(match.id for match in flow.search([line])[0].matches), flush=True)
"""
CRASH = """
import os
from flowrt import Document, Flow

with Flow.load("index.yml", workspace="workspace") as flow:
    flow.index([Document(id="elm", text="Elms are tall.")])
    flow.delete(["ash"])
    os._exit(0)
"""


@pytest.fixture
def trees(project):
    rows = [{"id": "ash", "text": "Ash burns well."}, {"id": "oak", "text": "Oaks grow slowly."}]
    project.run("index", "index.yml", project.records("trees.jsonl", rows))
    return project


@contextlib.contextmanager
def unwritable(folder):
    subprocess.run(["chmod", "-R", "a-w", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["chmod", "-R", "u+w", folder], check=True)


def as_reader(project, *arguments, status=0):
    command = [*UNPRIVILEGED, *FLOWRT, *arguments]
    with unwritable(project.workspace):
        done = subprocess.run(command, cwd=project.folder, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def found(project):
    reply = json.loads(as_reader(project, "query", "trees", "--json").stdout)
    return sorted(match["id"] for match in reply["search"]["docs"][0]["matches"])


def test_every_reading_command_works_and_leaves_no_trace(trees):
    before = sorted(trees.workspace.rglob("*"))
    assert found(trees) == ["ash", "oak"]
    assert json.loads(as_reader(trees, "status", "--json").stdout)["documents"] == 2
    assert len(as_reader(trees, "export").stdout.splitlines()) == 2
    count = as_reader(trees, "sql", "SELECT count(*) AS n FROM documents", "--format", "json")
    assert json.loads(count.stdout) == {"n": 2}
    as_reader(trees, "snapshot", "copy")
    assert "cannot write to" in as_reader(trees, "delete", "oak", status=2).stderr
    assert sorted(trees.workspace.rglob("*")) == before


def test_commits_that_a_crash_left_in_the_log_are_seen(trees):
    subprocess.run([sys.executable, "-c", CRASH], cwd=trees.folder, check=True, capture_output=True)
    assert (trees.workspace / "ledger.db-wal").stat().st_size
    assert found(trees) == ["elm", "oak"]


def test_a_writer_is_kept_out_until_the_reader_has_gone(trees):
    command = [*UNPRIVILEGED, sys.executable, "-c", SEARCHER]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with contextlib.ExitStack() as reading:
        with unwritable(trees.workspace):
            reader = reading.enter_context(subprocess.Popen(command, cwd=trees.folder, **pipes))
            reader.stdin.write("trees\n")
            assert reader.stdout.readline() == "['ash', 'oak']\n"
        assert "no write access" in trees.run("delete", "oak", status=2).stderr
        assert trees.json("status")["documents"] == 2
    trees.run("delete", "oak")
    assert found(trees) == ["ash"]


def test_a_reader_is_told_of_a_running_writer(trees):
    with Flow.load(trees.index_flow, trees.workspace) as flow:
        flow.index([Document(id="elm", text="Elms are tall.")])
        assert "a writer is using" in as_reader(trees, "query", "trees", status=2).stderr
    assert found(trees) == ["ash", "elm", "oak"]
