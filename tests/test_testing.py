import asyncio
import importlib
import os
import sqlite3
import sys

import pytest

from flowrt import Document, DocumentError, Executor, testing
from pods import HashEncoder, Sentences


class Picky(Executor):
    def open(self, context):
        self.context, self.closed = context, False

    def close(self):
        self.closed = True

    def process(self, doc):
        if doc.text == "skip":
            doc.drop()
        doc.tags["ratio"] = {"set"} if doc.text == "set" else 1 / len(doc.text)


def test_run_opens_processes_and_closes():
    executor, given = Picky(), Document(id="x", text="ab")
    docs = testing.run(executor, [given, "skip", "abcd"], shard=2)
    assert [(doc.id, doc.tags["ratio"]) for doc in docs] == [("x", 0.5), ("2", 0.25)]
    assert given.tags == {}
    assert executor.closed and executor.context.shard == 2
    assert not executor.context.workspace.exists()


class Awaiting(Executor):
    async def open(self, context):
        self.loop = asyncio.get_running_loop()

    async def process(self, doc):
        doc.text = await self.loop.run_in_executor(None, doc.text.upper)

    async def close(self):
        self.closed = self.loop is asyncio.get_running_loop()


def test_an_async_executor_runs_on_one_event_loop():
    executor = Awaiting()
    assert [doc.text for doc in testing.run(executor, ["ash", "elm"])] == ["ASH", "ELM"]
    assert executor.closed


def test_a_failed_document_raises_with_its_id():
    with pytest.raises(DocumentError, match=r"'1' failed in Picky: ZeroDivisionError"):
        testing.run(Picky(), ["a", ""])


def test_a_value_that_cannot_cross_the_wire_fails_here_too():
    with pytest.raises((TypeError, DocumentError), match="set"):
        testing.run(Picky(), ["set"])


def test_an_encoder_gets_the_chunks():
    [doc] = testing.run(HashEncoder(width=4), testing.run(Sentences(), ["One. Two."]))
    assert [(chunk.id, len(chunk.embedding)) for chunk in doc.chunks] == [("0#0", 4), ("0#1", 4)]


def test_a_flow_in_threads_indexes_and_searches(project, no_process_left):
    with testing.load_flow(project.index_flow, project.workspace) as flow:
        assert flow.index([Document(id=t, text=t) for t in ("ash", "elm")]).indexed == 2
        assert not no_process_left()
    with testing.load_flow(project.query_flow, project.workspace) as flow:
        assert flow.search("elm")[0].matches[0].id == "elm"


def test_a_monkeypatch_reaches_the_workers(project, monkeypatch):
    project.write("loud_pod.py", "import flowrt\nclass Loud(flowrt.Executor): ...")
    path = project.write("loud.yml", "pods: [{uses: 'loud_pod.py:Loud', timeout: 0.001}]")
    monkeypatch.syspath_prepend(project.folder)

    def process(self, doc):
        if doc.text == "exit":
            sys.exit(1)
        doc.text = str(os.getpid())

    monkeypatch.setattr(importlib.import_module("loud_pod").Loud, "process", process)
    failures = []
    with testing.load_flow(path) as flow:
        docs = list(flow.map([Document(text="exit"), Document()], on_failure=failures.append))
    assert [doc.text for doc in docs] == [str(os.getpid())]
    assert "SystemExit" in str(failures[0])


class Table(Executor):
    def open(self, context):
        self.db = sqlite3.connect(context.folder / "table.db")
        self.db.execute("PRAGMA synchronous=OFF")
        self.db.execute("CREATE TABLE IF NOT EXISTS docs (id, text)")

    def index(self, docs):
        self.delete([doc.id for doc in docs])
        self.add(docs)

    def add(self, docs):
        for doc in docs:
            self.db.execute("INSERT INTO docs VALUES (?, ?)", (doc.id, doc.text))

    def delete(self, ids):
        self.db.executemany("DELETE FROM docs WHERE id = ?", zip(ids))

    def commit(self):
        self.db.commit()

    def close(self):
        self.db.close()

    def rows(self):
        return self.db.execute("SELECT * FROM docs").fetchall()


class Appends(Table):
    index = Table.add


class CommitsAtClose(Table):
    def commit(self):
        pass

    def close(self):
        self.db.commit()


class CommitsHalfway(Table):
    def add(self, docs):
        self.db.commit()
        super().add(docs)


class CannotReplay(Table):
    def delete(self, ids):
        assert set(ids) <= dict(self.rows()).keys()


def test_a_sound_store_passes_the_crash_and_replay_check():
    reads = []
    testing.check_crash_and_replay(Table, lambda table: reads.append(table.rows()) or reads[-1])
    assert len(reads) == 60 and any(reads)


@pytest.mark.parametrize(
    ("store", "message"),
    [
        (Appends, r"holds \['doc.*', 'doc"),
        (CommitsAtClose, r"repeated and committed, 'doc.' holds \[\]"),
        (CommitsHalfway, r"after a crash in `index`.* holds \[\]"),
        (CannotReplay, "the executor failed"),
    ],
)
def test_the_crash_and_replay_check_finds_an_unsound_store(store, message):
    with pytest.raises(AssertionError, match=message):
        testing.check_crash_and_replay(store, store.rows)
