import re
import shutil
import threading

import httpx
import pytest
from snapshots.states import encoded, index, state_of, texts_of, write_flows
from snapshots.test_reindex import TEXTS, rebuild, snapshot_of

from flowrt import Flow
from flowrt.errors import UsageError
from flowrt.runtime.index_run import Report
from flowrt.snapshots import origin
from flowrt.snapshots.cutover import catch_up
from flowrt.spec.loader import load_spec
from support import wait_until


def delete(project, *ids):
    with Flow.load(project.index_flow, project.workspace, lazy=True) as flow:
        flow.delete(ids)


def test_a_running_search_switches_encoders_and_back(project):
    flow = write_flows(project)
    index(project, TEXTS | {"gold": "gold."})
    rebuild(project, snapshot_of(project), flow, "new", SEED=1, SHARDS=3)
    index(project, {"late": "cocoa.", "d1": "changed."})
    delete(project, "d2")
    before, replies, stop = state_of(project.workspace), [], threading.Event()

    def keep_asking(url):
        with httpx.Client(timeout=60, trust_env=False) as client:
            while not stop.wait(0.005):
                try:
                    body = client.post(url, json={"data": ["gold"], "retrieval": "dense"}).json()
                    best = body["search"]["docs"][0]["matches"][0]
                    # With one encoder's query on the other's vectors, it would be far from 1.
                    replies.append((best["id"], round(best["score"]["value"], 3)))
                except Exception as error:
                    replies.append(error)

    def await_switch(server, name):
        assert re.search(rf"switched to \S+/{name},", server.stderr.readline())
        count = len(replies)
        wait_until(lambda: len(replies) > count + 20)

    with project.start("search", "query.yml", "--port", 0) as server:
        try:
            url = re.search(r"http://\S+", server.stderr.readline())[0] + "/api/search"
            clients = [threading.Thread(target=keep_asking, args=[url]) for _ in range(3)]
            [client.start() for client in clients]
            report = project.json("cutover", "new")
            assert (report["indexed"], report["deleted"]) == (2, 1)
            await_switch(server, "new")
            assert texts_of(project.folder / "new") == texts_of(project.workspace)
            # The old path now stands for the new workspace, and the old data is untouched.
            project.records("more.jsonl", [{"id": "after", "text": "barley."}])
            project.run("index", "index.yml", "more.jsonl", "--set", "SEED=1", "--set", "SHARDS=3")
            assert state_of(project.workspace) == before
            assert project.json("cutover", "workspace", "-w", "new")["indexed"] == 1
            await_switch(server, "workspace")
            assert texts_of(project.workspace)["after"] == "barley."
        finally:
            stop.set()
            server.terminate()
    [client.join() for client in clients]
    assert set(replies) == {("gold", 1.0)}


def test_it_does_not_switch_while_documents_would_be_lost(project):
    write_flows(project)
    index(project, TEXTS)
    rebuild(project, snapshot_of(project), write_flows(project, "loud", step="Shout"), "new")
    index(project, {"d0": "poison.", "late": "cocoa."})
    encoded(project)
    with Flow.load(project.index_flow, project.workspace):
        assert "another writer" in project.run("cutover", "new", status=2).stderr
    assert "late" in texts_of(project.folder / "new") and not encoded(project)
    assert "1 of the live documents failed" in project.run("cutover", "new", status=1).stderr
    assert project.json("status")["flow"] == str(project.index_flow)
    project.write("cured", "")
    project.run("retry", "-w", "new")
    project.run("cutover", "new")
    assert project.json("status")["flow"].endswith("loud/index.yml")
    shutil.rmtree(project.folder / "new")
    assert "was cut over to" in project.run("status", status=2).stderr


def test_catching_up_survives_a_crash_and_carries_dead_letters(project, monkeypatch):
    flow, new = write_flows(project, step="Picky"), project.folder / "new"
    index(project, TEXTS | {"mended": "bad."})
    rebuild(project, snapshot_of(project), flow, "new")
    index(project, {"own": "only here."}, "new")
    index(project, {"d0": "for a while.", "brief": "soon gone."})

    def run():
        catch_up(project.workspace, new, lambda: load_spec(flow), Report())

    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(origin, "note_caught_up", lambda source: 1 / 0)
        run()
    # Back to what the snapshot holds, which the new workspace no longer does.
    index(project, {"d0": TEXTS["d0"], "mended": "fine.", "d1": "bad.", "d2": "skip."})
    delete(project, "brief")
    run()
    assert texts_of(new) == texts_of(project.workspace) | {"own": "only here."}
    assert project.json("failed", "-w", "new") == project.json("failed")

    index(project, TEXTS, "stranger")
    with pytest.raises(UsageError, match="was not made from a snapshot of"):
        catch_up(project.folder / "stranger", new, lambda: load_spec(flow), Report())
