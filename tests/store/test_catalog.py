import random

import pytest

from flowrt import Document, Flow, UsageError
from flowrt.store.catalog import Catalog


def test_counts_hold_with_saved_unsaved_dead_and_damaged_rows(project):
    chance, sentences = random.Random(5), {}

    def check():
        with Catalog(project.workspace) as catalog:
            status = catalog.status()
        assert (status["documents"], status["chunks"]) == (len(sentences), sum(sentences.values()))
        for shards in status["stores"].values():
            assert sum(shard["documents"] for shard in shards) == len(sentences)

    with Flow.load(project.index_flow, project.workspace) as flow:
        for round in range(6):
            if round == 3:
                # From here on, no run saves a segment or purges.
                flow.finish = lambda: None
            written = {str(id): chance.randint(1, 4) for id in chance.sample(range(60), 25)}
            flow.index(Document(id=id, text=f"Round {round}. " * n) for id, n in written.items())
            sentences |= written
            flow.delete(gone := chance.sample(sorted(sentences), 5))
            sentences = {id: n for id, n in sentences.items() if id not in gone}
            check()
    for path in sorted(project.workspace.glob("*/*.segment")):
        path.write_bytes(b"damaged")
        check()


def test_python_deletes_by_filter(project, caplog):
    keys = [(collection, str(n)) for collection in ("default", "other") for n in range(3)]
    with Flow.load(project.index_flow, project.workspace) as flow:
        flow.index(Document(collection=c, id=id, text="A.", tags={"n": int(id)}) for c, id in keys)
        assert flow.delete(filter={"n": 0}).deleted == 2
        assert flow.delete(filter={"n": 1}, collection="other").deleted == 1
        assert flow.delete(filter={"N": 2}).deleted == 0
        for wrong in (
            {"filter": {}},
            {"filter": {}, "collection": "default"},
            {"filter": {"N": {"$ne": 2}}},
            {"filter": {"$not": {"N": 2}}, "collection": "default"},
            {"filter": {"$and": [{}, {}]}},
            {"ids": ["1"], "filter": {"n": 1}},
            {"ids": [], "filter": {"n": 1}},
            {"collection": "other"},
        ):
            with pytest.raises(UsageError):
                flow.delete(**wrong)
        assert flow.delete(filter={"n": {"$ne": 7}}, collection="default").deleted == 2
    assert caplog.messages == ["note: no document has the tag `N`. Did you mean `n`?"]
    with Catalog(project.workspace) as catalog:
        assert [doc.key for doc in catalog.documents()] == [("other", "2")]


def test_a_delete_by_filter_is_refused_where_no_store_holds_tags(project):
    project.write("sink.py", "import flowrt\nclass Sink(flowrt.Executor):\n  def index(s, d): ...")
    path = project.write("sink.yml", "pods: [{uses: 'sink.py:Sink'}]")
    with Flow.load(path, project.workspace) as flow:
        flow.index([Document(id="a", tags={"n": 1})])
        with pytest.raises(UsageError, match="needs a built-in indexer"):
            flow.delete(filter={"n": 1})
