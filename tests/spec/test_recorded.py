"""Nothing that another user wrote into a workspace or a snapshot chooses the code that runs."""

import json
import logging
import os
import shutil
from dataclasses import replace

import pytest

from flowrt import UsageError
from flowrt.cli import main
from flowrt.cluster import nodes
from flowrt.spec import recorded
from flowrt.store import trust
from flowrt.store.manifest import Manifest
from flowrt.store.pins import Pins

STRANGER = 54321
# Importing it leaves a mark.
MARKING = """
from pathlib import Path
from flowrt import Executor
Path(__file__).with_name("ran").touch()
class Step(Executor):
    def process(self, doc): ...
"""


@pytest.fixture
def give_away(monkeypatch):
    """Make a file another user's. Only root can do that for real."""
    theirs, real = set(), os.lstat

    def lstat(path):
        found = real(path)
        is_theirs = found.st_ino in theirs
        return os.stat_result((*found[:4], STRANGER, *found[5:])) if is_theirs else found

    if os.geteuid() == 0:
        return lambda path: os.lchown(path, STRANGER, -1)
    monkeypatch.setattr(trust.Path, "lstat", lstat)
    return lambda path: theirs.add(real(path).st_ino)


@pytest.fixture
def run(project, monkeypatch, capfd):
    """A command in this process, which sees the owners that `give_away` sets."""
    monkeypatch.chdir(project.folder)
    # A command sets the log up for good.
    log = logging.getLogger("flowrt")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, name, getattr(log, name))

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        out, errors = capfd.readouterr()
        assert ended.value.code == status, errors
        return out + errors

    return run


@pytest.fixture
def built(project):
    """Its flows take their first pod from the variable STEP."""
    for flow in (project.index_flow, project.query_flow):
        first = "pods:\n  - {name: step, uses: '${STEP:-_pass}'}\n"
        flow.write_text(flow.read_text().replace("pods:\n", first))
    project.run("index", "index.yml", project.records("a.jsonl", [{"id": "a", "text": "Oak."}]))
    project.write("marking.py", MARKING)
    yield project
    assert not (project.folder / "ran").exists()


def rewrite(workspace, **fields):
    path = workspace / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


COMMANDS = [["query", "oak"], ["search", "--port", 0], ["retry"], ["delete", "a"]]


def test_another_users_manifest_chooses_neither_the_flow_nor_its_variables(built, give_away, run):
    rewrite(built.workspace, variables={"STEP": "marking.py:Step"})
    give_away(built.workspace / "manifest.json")
    for command in COMMANDS:
        assert "workspace comes from another user" in run(*command, status=2)
    for command in (["retry"], ["delete", "a"]):
        assert "--set STEP=marking.py:Step" in run(*command, "--flow", "index.yml", status=2)
    for load in recorded.successor_specs("query.yml", {}, None, built.workspace)[:2]:
        assert load().variables == {}
    assert run("sql", "SELECT id FROM documents", "--json") == '{"id":"a"}\n'
    assert "Oak." in run("query", "oak", "--flow", "query.yml")
    assert "1 deleted" in run("delete", "a", "--flow", "index.yml", "--set", "STEP=_pass")
    # That write has recorded a flow which this user named.
    assert "no matches" in run("query", "oak")


def test_another_users_flow_runs_only_when_it_is_named(built, give_away, run):
    give_away(built.query_flow)
    give_away(built.index_flow)
    for command in COMMANDS:
        assert ".yml belongs to another user" in run(*command, status=2)
    assert "no document has failed" in run("retry", "--flow", "index.yml")


@pytest.mark.parametrize("flow", ["theirs/index.yml", "/proc/self/cwd/theirs/index.yml"])
def test_an_unpacked_workspace_cannot_lead_to_the_flow_that_came_with_it(built, run, flow):
    for name in ("index.yml", "query.yml"):
        built.write(f"theirs/{name}", "pods: [{uses: '../marking.py:Step'}]")
    rewrite(built.workspace, flow=flow)
    for command in COMMANDS:
        assert "no fixed place" in run(*command, status=2)


@pytest.mark.parametrize("theirs", ["workspace/manifest.json", "saved/snapshot.json"])
def test_a_snapshot_does_not_make_their_word_ones_own(built, give_away, run, monkeypatch, theirs):
    monkeypatch.setattr(os, "nice", lambda step: 0)
    rewrite(built.workspace, variables={"STEP": "marking.py:Step"})
    if theirs.startswith("workspace"):
        give_away(built.folder / theirs)
    run("snapshot", "saved")
    if theirs.startswith("saved"):
        give_away(built.folder / theirs)
    assert "note: new comes from another user" in run("restore", "saved", "-w", "new")
    for command in COMMANDS:
        assert "new comes from another user" in run(*command, "-w", "new", status=2)
    built.run("index", "index.yml", built.records("b.jsonl", [{"id": "b", "text": "Elm."}]))
    assert "new comes from another user" in run("cutover", "new", status=2)


def test_a_copy_of_ones_own_workspace_keeps_its_flow(built, run):
    shutil.copytree(built.workspace, built.folder / "copy")
    assert "Oak." in run("query", "oak", "-w", "copy")


def test_the_variables_of_the_last_write_come_before_the_environment(built, monkeypatch):
    rewrite(built.workspace, variables={"STEP": "_pass"})
    monkeypatch.setenv("STEP", "marking.py:Step")
    assert recorded.index_spec(None, built.workspace, {}).variables == {"STEP": "_pass"}


def test_a_named_flow_asks_for_the_secrets_that_it_would_fill_with_a_default(built, run):
    rewrite(built.workspace, withheld=["STEP", "UNUSED_KEY"])
    for command in (["retry"], ["delete", "a"]):
        assert run(*command, "--flow", "index.yml", status=2).endswith("Pass --set STEP=...\n")
    assert "1 deleted" in run("delete", "a", "--flow", "index.yml", "--set", "STEP=_pass")


def test_another_users_ray_address_is_used_only_when_it_is_named(tmp_path, give_away, monkeypatch):
    """This only chooses an address, and connects to none."""
    monkeypatch.delenv("FLOWRT_RAY", raising=False)
    pins = Pins("127.0.0.1:1", str(tmp_path), "name", {})
    Manifest("/flows/index.yml").write(tmp_path)
    assert nodes.address_for(tmp_path, pins) == pins.ray
    give_away(tmp_path / "manifest.json")
    with pytest.raises(UsageError, match="set FLOWRT_RAY"):
        nodes.address_for(tmp_path, pins)
    assert nodes.address_for(tmp_path, replace(pins, ray="local")) == "local"
    monkeypatch.setenv("FLOWRT_RAY", pins.ray)
    assert nodes.address_for(tmp_path, pins) == pins.ray
