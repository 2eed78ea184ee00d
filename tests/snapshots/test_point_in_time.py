"""A snapshot holds a state that the index passed through, whatever goes on meanwhile."""

import random
import threading

import pytest
from snapshots.states import answers, encoded, index, sentences, state_of, texts_of, write_flows

from flowrt import Document, Flow
from flowrt.runtime.index_run import Report
from flowrt.runtime.writes import Write
from flowrt.snapshots import capture
from flowrt.snapshots.archive import Snapshot
from flowrt.snapshots.reindexing import reindex
from flowrt.snapshots.restoring import restore
from flowrt.snapshots.taking import take_snapshot
from flowrt.spec.loader import load_spec
from flowrt.store.catalog import Catalog
from flowrt.store.ledger import Ledger
from support import wait_until


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(capture, "SLICE_ROWS", 7)


def test_snapshots_during_random_writes(project, monkeypatch):
    rng, stop, flow_file = random.Random(9), threading.Event(), write_flows(project)
    # The model: each commit is replayed on a dictionary, from the texts that were sent.
    sent, states, publish = {}, [{}], Ledger.publish

    def noting(ledger, changes, first_in_flight):
        state = {
            id: text for id, text in states[-1].items() if ("default", id) not in changes.removed
        }
        written = zip(changes.entries["id"], changes.entries["file"])
        states.append(state | {id: sent[label] for id, label in written})
        publish(ledger, changes, first_in_flight)

    def random_write():
        doc = Document(id=f"d{rng.randrange(40)}", text=sentences(rng, rng.randint(1, 3)))
        sent[label := str(len(sent))] = doc.text
        return Write(doc, "delete" if rng.random() < 0.25 else "index", file=label)

    def keep_writing(flow):
        # Each run ends with a purge, which must spare what a snapshot still reads.
        while not stop.is_set():
            flow.write([random_write() for _ in range(30)], request_size=3)

    slices = capture.Capture.slices

    def slowly(live, *arguments):
        for piece in slices(live, *arguments):
            yield piece
            seen = len(states)
            wait_until(lambda: len(states) > seen + 3)  # noqa: B023

    with Flow.load(flow_file, project.workspace) as flow, monkeypatch.context() as patched:
        patched.setattr(Ledger, "publish", noting)
        patched.setattr(capture.Capture, "slices", slowly)
        writer = threading.Thread(target=keep_writing, args=[flow])
        writer.start()
        try:
            wait_until(lambda: len(states[-1]) > 20)
            for number in range(4):
                take_snapshot(project.workspace, str(project.folder / f"snapshot{number}"))
        finally:
            stop.set()
            writer.join()

    moments = []
    for number in range(4):
        snapshot, shards = (
            Snapshot(str(project.folder / f"snapshot{number}")),
            rng.choice([1, 3, 8]),
        )
        target = project.folder / f"rebuilt{number}"
        encoded(project)
        if number % 2:
            restore(snapshot, target, shards, replace=False)
        else:
            other = write_flows(project, "other", step="Picky") if number else flow_file
            reindex(snapshot, load_spec(other, {"SHARDS": shards}), target, Report())
        assert not encoded(project)
        moments.append(states.index(texts := texts_of(target)))
        index(project, texts, f"fresh{number}")
        assert state_of(target) == state_of(project.folder / f"fresh{number}")
        assert answers(project, target) == answers(project, f"fresh{number}")
        with Catalog(target) as catalog:
            assert catalog.status()["shards"] == shards
    assert moments == sorted(set(moments))
