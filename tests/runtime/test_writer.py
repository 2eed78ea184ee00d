"""The write path against a dictionary, with few ids and so many writes to each."""

import contextlib
import random

import pytest

from flowrt import Document, Flow
from flowrt.runtime.contents import Hasher
from flowrt.runtime.writes import Submission, Write, Writes
from flowrt.store.catalog import Catalog
from flowrt.verify import verify
from support import wait_until

PODS = """
from flowrt import Executor, PermanentError

class Moody(Executor):
    def process(self, doc):
        if doc.text == "drop":
            doc.drop()
        elif doc.text in ("fail", "never"):
            raise (ValueError if doc.text == "fail" else PermanentError)(doc.text)

class ById(Moody):
    def process_batch(self, docs):
        assert len({doc.id for doc in docs}) == len(docs)
        for doc in docs:
            try:
                self.process(doc)
            except Exception as error:
                doc.fail(error)
"""
TEXTS = ["a", "b", "c"] * 6 + [None] * 3 + ["drop", "fail", "never"]


@contextlib.contextmanager
def running(project, pod="Moody"):
    project.write("pods.py", PODS)
    pods = f"[{{uses: 'pods.py:{pod}', replicas: 2}}, {{uses: DocumentIndexer, shards: 2}}]"
    with Flow.load(project.write("flow.yml", f"pods: {pods}"), project.workspace) as flow:
        yield flow


def apply(flow, *requests):
    """The results of requests that are all under way at once."""
    done, sent = [], []
    for writes in requests:
        sent.append(Submission(flow.writer.prepared(Writes.of(writes)), done.append))
        flow.writer.submit(sent[-1])
    wait_until(lambda: len(done) == len(sent))
    return [result for each in sent for result in each.results]


def write(id, text, stamp=b""):
    return Write(Document(id=id, text=text or ""), "index" if text else "delete", "in", stamp=stamp)


class Model:
    """Applies one write at a time."""

    def __init__(self):
        self.texts, self.stamps, self.failures = {}, {}, {}

    def apply(self, id, text, stamp):
        existed = self.texts.get(id, "drop") != "drop"
        if text == "never" == self.failures.get(id):
            return "known", False
        if text in ("fail", "never"):
            self.failures[id] = text
            return "failed", existed
        self.failures.pop(id, None)
        before = self.texts.pop(id, None)
        self.stamps.pop(id, None)
        if text is None:
            return "deleted" if existed else "absent", existed
        self.texts[id], self.stamps[id] = text, stamp
        if text == before:
            return "unchanged", True
        return "dropped" if text == "drop" else "indexed", existed


@pytest.mark.parametrize("pod", ["Moody", "ById"])
def test_writes_to_few_ids_end_as_if_one_went_at_a_time(project, pod):
    rng, model = random.Random(1), Model()

    def request(ids):
        size = rng.randint(1, 25)
        return [(rng.choice(ids), rng.choice(TEXTS), rng.randbytes(1)) for _ in range(size)]

    with running(project, pod) as flow:
        for _ in range(30 if pod == "Moody" else 5):
            requests = [request("uvwxyz"[: rng.randint(1, 6)]) for _ in range(rng.randint(1, 3))]
            results = apply(flow, *([write(*each) for each in rows] for rows in requests))
            expected = [model.apply(*each) for rows in requests for each in rows]
            assert [(each.status, each.existed) for each in results] == expected
            with Catalog(project.workspace) as catalog:
                stored = sorted((doc.id, doc.text) for doc in catalog.documents())
                stamps = dict(catalog.ledger.db.rows("SELECT id, stamp FROM documents"))
                failed = {each.id for each in catalog.ledger.failures()}
            assert stored == sorted(each for each in model.texts.items() if each[1] != "drop")
            assert (stamps, failed) == (model.stamps, model.failures.keys())
    assert not verify(project.workspace).problems


def test_a_hot_id_takes_few_commits(project):
    with running(project) as flow:
        results = apply(flow, [write("hot", f"v{n}") for n in range(2000)])
        with Catalog(project.workspace) as catalog:
            assert catalog.commit < 10
            assert [doc.text for doc in catalog.documents()] == ["v1999"]
    assert {each.status for each in results} == {"indexed"}


def test_failures_of_a_hot_id_waste_little_work(project):
    with running(project) as flow:
        apply(flow, [write("hot", "fail" if n % 2 else f"v{n}") for n in range(200)])
        assert sum(each.done + each.failed for each in flow.stats.values()) < 200 * 10


def test_a_document_that_cannot_be_stored_fails_alone(project):
    odd = Document(id="odd")
    odd.colour = "red"
    bad = [odd, Document(id="set", tags={"a": {1}}), Document(id="x" * 5000), Document(text=5)]
    docs = [Document(text="no id"), *bad, Document(id="nul\0é", text="fine")]
    with running(project) as flow:
        results = apply(flow, list(map(Write, docs)))
        assert [each.status for each in results] == ["indexed", *["failed"] * 4, "indexed"]
        assert "no field `colour`" in results[1].error
        assert flow.index([docs[0], docs[-1]]).unchanged == 2


KINDS = [
    Document(id="plain", text="Oak.", mime_type="text/plain", tags={"n": [1, 2.5, None]}),
    Document(id="media", blob=b"\0\1", uri="a.gif", embedding=[1, 2]),
    Document(id="cut", chunks=[Document(id="c", text="x", embedding=[3], chunks=[Document()])]),
    Document(id="row", tags={"v": 1.1}, parameters={"cells": {"v": (1.1, "1.10")}}),
    Document(text="no id", parameters={"redo": b"1"}),
]
HASHES, DERIVED_ID = (
    ["acb20b81eda6", "af8dac348993", "7bcd87365a4a", "e9f890809f35", "14ccb9b1cbdc"],
    "dddb215e4521d374",
)


def test_hashes_and_ids_are_those_that_stored_workspaces_hold():
    hasher = Hasher("shape")
    writes = hasher.identify(Writes.of(list(map(Write, KINDS))))
    assert [each.hex()[:12] for each in writes.column("content")] == HASHES
    assert list(map(hasher.hash_of, KINDS)) == writes.column("content")
    assert writes.get("id", 4) == DERIVED_ID
