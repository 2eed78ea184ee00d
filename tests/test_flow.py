"""The Python API, on real worker processes."""

import itertools
import os

import pytest

from flowrt import Document, DocumentError, Flow, RunError, UsageError, WorkspaceError
from support import INDEX_FLOW

pytestmark = pytest.mark.usefixtures("launcher")

PODS = """
    import os
    from flowrt import Document, Executor

    class Tag(Executor):
        def __init__(self, name: str, value=None):
            self.name, self.value = name, value
        def process(self, doc):
            doc.tags[self.name] = os.getpid() if self.value is None else self.value

    class Upper(Executor):
        def process(self, doc):
            if doc.text == "bad":
                raise ValueError("no good")
            if doc.text == "skip":
                doc.drop("unwanted")
            doc.text = doc.text.upper()

    class Batched(Executor):
        def process_batch(self, docs):
            for doc in docs:
                doc.text += "!"
                doc.tags["batch"] = len(docs)
            if any(doc.text == "bad!" for doc in docs):
                raise ValueError("no good")

    class Split(Executor):
        def __init__(self, by: str):
            self.by = by
        def process(self, doc):
            doc.chunks = [Document(text=part) for part in doc.text.split(self.by)]

    class Shelf(Executor):
        SCORES = [[0.9, 0.8, 0.7], [0.6, 0.2], [0.75]]
        def open(self, context):
            self.shard = context.shard
        def process(self, doc):
            doc.matches = [Document(id=str(s), score=s) for s in self.SCORES[self.shard]]

    class Count(Executor):
        def process(self, doc):
            doc.tags["seen"] = len(doc.matches)
"""


@pytest.fixture
def load(project):
    project.write("own.py", PODS)

    def load(*pods, **settings):
        lines = "".join(f"  - {{{pod}}}\n" for pod in pods)
        path = project.write("flow.yml", f"with: {settings}\npods:\n{lines}")
        return Flow.load(path, project.workspace)

    return load


def texts(*words):
    return [Document(id=f"d{number}", text=word) for number, word in enumerate(words)]


@pytest.mark.parametrize("request_size", [1, 7, 1000])
def test_map_keeps_order_across_replicas(load, request_size):
    words = [f"w{number}" for number in range(300)]
    with load("uses: own.py:Upper, replicas: 3", "uses: own.py:Tag, with: {name: pid}") as flow:
        docs = list(flow.map(texts(*words), request_size))
    assert [doc.text for doc in docs] == [word.upper() for word in words]
    assert os.getpid() not in {doc.tags["pid"] for doc in docs}


def test_map_pulls_no_further_than_the_window(load):
    pulled = itertools.count()
    endless = (Document(id=next(pulled)) for _ in itertools.count())
    with load("uses: own.py:Upper", prefetch=3, prefetch_on_recv=50) as flow:
        for taken, _ in enumerate(itertools.islice(flow.map(endless, request_size=2), 40)):
            last = taken
    assert next(pulled) <= last + 1 + 3 * 2


@pytest.mark.parametrize(("uses", "good"), [("Upper", ["A", "C"]), ("Batched", ["a!", "c!"])])
def test_an_exception_fails_one_document_and_changes_no_other_twice(load, uses, good):
    failures = []
    with load(f"name: step, uses: own.py:{uses}") as flow:
        docs = list(flow.map(texts("a", "bad", "c"), on_failure=failures.append))
    assert [doc.text for doc in docs] == good
    assert [(failure.id, failure.pod) for failure in failures] == [("d1", "step")]
    assert "ValueError: no good (own.py:" in failures[0].error


def test_map_raises_a_failure_in_its_turn_and_leaves_out_what_is_dropped(load):
    with load("uses: own.py:Upper") as flow:
        results = flow.map(texts("a", "skip", "bad", "c"))
        assert next(results).text == "A"
        with pytest.raises(DocumentError, match="'d2' failed in pod0"):
            next(results)


@pytest.mark.parametrize("request_size", [3, 100])
def test_batch_size_bounds_a_call(load, request_size):
    with load("uses: own.py:Batched, batch_size: 8") as flow:
        sizes = {doc.tags["batch"] for doc in flow.map(texts(*"x" * 100), request_size)}
    assert max(sizes) == 8 if request_size == 100 else max(sizes) <= 8


def test_a_join_merges_the_changes_of_each_branch_into_one_document(load):
    flow = load(
        "name: first, uses: own.py:Tag, with: {name: a, value: 1}",
        "name: upper, uses: own.py:Upper",
        "name: tag, uses: own.py:Tag, with: {name: b, value: 2}, needs: first",
        "name: spaces, uses: own.py:Split, with: {by: ' '}, needs: first",
        "name: commas, uses: own.py:Split, with: {by: ','}, needs: gateway",
        "needs: [upper, tag, spaces, commas]",
    )
    with flow:
        (doc,) = flow.map(texts("skip", "x y,z"))
    assert (doc.text, doc.tags) == ("X Y,Z", {"a": 1, "b": 2})
    assert sorted(chunk.text for chunk in doc.chunks) == ["x", "x y", "y,z", "z"]
    assert len({chunk.id for chunk in doc.chunks}) == 4
    assert {chunk.parent_id for chunk in doc.chunks} == {"d1"}


@pytest.mark.parametrize("polling", ["ALL", "all_async"])
def test_a_tail_merges_the_best_of_all_shards(load, polling):
    with load(f"uses: own.py:Shelf, shards: 3, polling: {polling}") as flow:
        top = [[m.score for m in flow.search(["q"], top_k=k)[0].matches] for k in (3, 10)]
    assert top == [[0.9, 0.8, 0.75], [0.9, 0.8, 0.75, 0.7, 0.6, 0.2]]


def test_uses_after_sees_every_shard_and_uses_before_runs_first(load):
    pod = "uses: own.py:Shelf, shards: 3, polling: all"
    with load(f"{pod}, uses_before: own.py:Upper, uses_after: own.py:Count") as flow:
        (answer,) = flow.search(["q"], top_k=2)
    assert (answer.text, answer.tags) == ("Q", {"seen": 6})
    assert [match.score for match in answer.matches] == [0.9, 0.8]


def test_index_then_search_and_an_update_replaces_the_document(project):
    with Flow.load(project.index_flow, project.workspace) as flow:
        first = flow.index(texts("Oil prices rose. Gold fell.", "Cats sleep."))
        second = flow.index(texts("Oil prices rose. Gold fell.", "Dogs bark."))
    assert (first.indexed, second.indexed, second.unchanged) == (2, 1, 1)
    with Flow.load(project.query_flow, project.workspace) as flow:
        gold, cats = flow.search([Document(text="gold fell"), "cats"], retrieval="keyword")
    assert [(match.id, match.chunks[0].text) for match in gold.matches] == [("d0", "Gold fell.")]
    assert gold.matches[0].text == "Oil prices rose. Gold fell."
    assert cats.matches == []


@pytest.mark.parametrize("retrieval", ["dense", "keyword", "hybrid"])
def test_one_long_document_does_not_crowd_out_the_rest(project, retrieval):
    with Flow.load(project.index_flow, project.workspace) as flow:
        flow.index(texts("Green tea. " * 500, "Green tea leaves.", "Green tea cups and pots."))
    with Flow.load(project.query_flow, project.workspace) as flow:
        matches = flow.search(["green tea"], top_k=3, retrieval=retrieval)[0].matches
    assert [match.id for match in matches] == ["d0", "d1", "d2"]


def test_read_only_blocks_writes(project):
    with Flow.load(project.index_flow, project.workspace) as flow:
        flow.index(texts("One."))
    with Flow.load(project.query_flow, project.workspace) as flow:
        with pytest.raises(UsageError, match="read_only"):
            flow.index(texts("One.", "Two."))
        with pytest.raises(UsageError, match="read_only"):
            flow.delete(["d0"])
    assert project.json("status")["documents"] == 1


def test_a_second_writer_is_refused_until_the_first_has_gone(project):
    second = Flow.load(project.index_flow, project.workspace)
    with (
        Flow.load(project.index_flow, project.workspace),
        pytest.raises(WorkspaceError, match=f"another writer .process {os.getpid()}."),
    ):
        second.__enter__()
    with Flow.load(project.index_flow, project.workspace) as flow:
        assert flow.index(texts("One.")).indexed == 1


def test_a_flow_must_be_entered(project):
    with pytest.raises(UsageError, match="`with` block"):
        Flow.load(project.index_flow, project.workspace).index([])


def test_a_join_of_branches_that_forked_at_different_pods_keeps_the_latest_edit(load):
    flow = load(
        "name: first, uses: own.py:Batched",
        "name: upper, uses: own.py:Upper",
        "name: tag, uses: own.py:Tag, with: {name: a, value: 1}, needs: first",
        "name: early, uses: own.py:Tag, with: {name: b, value: 2}, needs: gateway",
        "needs: [upper, early, tag]",
    )
    with flow:
        (doc,) = flow.map(texts("secret"))
    assert (doc.text, doc.tags) == ("SECRET!", {"batch": 1, "a": 1, "b": 2})


@pytest.mark.parametrize("chunk_id", ["", "same"])
def test_an_update_keeps_chunks_that_share_an_id(project, chunk_id):
    project.write(
        "flow.yml", "".join(INDEX_FLOW.splitlines(True)[:3] + INDEX_FLOW.splitlines(True)[4:])
    )
    with Flow.load(project.folder / "flow.yml", project.workspace) as flow:
        for last in ("old", "new"):
            parts = ("ash", "elm", last)
            docs = [
                Document(id=n, chunks=[Document(id=chunk_id, text=f"{p} {n}") for p in parts])
                for n in range(8)
            ]
            assert flow.index(docs).indexed == 8
    assert project.json("status")["chunks"] == 24


def test_a_write_after_closing_is_refused_and_does_not_hang(project):
    with Flow.load(project.index_flow, project.workspace) as flow:

        def closing_source():
            yield Document(id="a", text="One.")
            flow.close()
            yield Document(id="b", text="Two.")

        with pytest.raises(RunError, match="closed"):
            flow.index(closing_source(), request_size=1)


def test_a_document_that_cannot_be_sent_fails_alone_in_map(load):
    failures = []
    with load("uses: own.py:Upper") as flow:
        docs = list(flow.map(texts("a", "\ud800", "c"), on_failure=failures.append))
    assert [doc.text for doc in docs] == ["A", "C"]
    assert [(failure.id, failure.pod) for failure in failures] == [("d1", "gateway")]
