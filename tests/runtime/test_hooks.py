"""A user's executor takes part in planning just as the built-in ones do."""

import pytest

from flowrt import Document, Encoder, Executor, Flow
from flowrt.executor import SearchTraits
from flowrt.runtime.planner import needs_behind
from flowrt.spec.loader import load_spec
from support import ROOT

OWN = """
from flowrt import Document, Encoder, Executor
from flowrt.executor import SearchTraits
from flowrt_executors.chunk_indexer import ChunkIndexer
from flowrt_executors.ranker import Ranker
from flowrt_executors.reranker import CrossEncoderReranker

class Lengths(Encoder):
    @classmethod
    def search_traits(cls, arguments):
        return SearchTraits(only_adds_vectors=True)
    def encode(self, docs, queries):
        return [[len(doc.text)] for doc in docs]

class Keeping(Encoder):
    def __init__(self):
        self._context = [7]
    def encode(self, docs, queries):
        return [self._context] * len(docs)

class Store(Executor):
    @classmethod
    def search_traits(cls, arguments):
        return SearchTraits(needs_every_vector=False)
    def open(self, context):
        self.shard, self.vectors = context.shard, {}
    def index(self, docs):
        self.vectors |= {doc.id: float(doc.embedding[0]) for doc in docs}
    def reuse_vectors(self, docs):
        for doc in docs:
            if doc.text == "known":
                doc.embedding = [-1]
    def prepare_search(self, docs):
        for doc in docs:
            doc.parameters[f"count:{self.shard}"] = len(self.vectors)
    def search(self, docs):
        for doc in docs:
            tags = {"of": sum(doc.parameters[f"count:{shard}"] for shard in range(3))}
            doc.matches += [Document(id=k, score=v, tags=tags) for k, v in self.vectors.items()]

class Picky(ChunkIndexer):
    def search(self, docs):
        super().search(docs)
        for doc in docs:
            doc.matches = [match for match in doc.matches if match.id != "b"]

class OwnRanker(Ranker): ...
class OwnReranker(CrossEncoderReranker): ...
class Plain(Executor): ...

class Reversing(Executor):
    @classmethod
    def search_traits(cls, arguments):
        return SearchTraits(needs_matches=5)
    def search(self, docs):
        for doc in docs:
            doc.matches = doc.matches[::-1]
"""


def flow_of(project, *uses):
    project.write("own.py", OWN)
    pods = "".join(f"\n  - {{uses: {each}}}" for each in uses)
    return project.write("own.yml", f"with: {{py_modules: [own.py]}}\npods:{pods}")


def test_a_users_store_reuses_vectors_and_prepares_searches(project):
    with Flow.load(flow_of(project, "Lengths", "Store, shards: 3"), project.workspace) as flow:
        flow.index([Document(id="a", text="new")])
        flow.index([Document(id="b", text="known"), Document(id="c", text="other")])
        [hybrid], [keyword] = flow.search("oak"), flow.search("oak", retrieval="keyword")
    found = [(match.id, match.score, match.tags["of"]) for match in hybrid.matches]
    assert found == [("c", 5, 3), ("a", 3, 3), ("b", -1, 3)]
    assert (list(hybrid.embedding), keyword.embedding) == ([3], None)


def test_an_encoder_may_have_a_context_of_its_own(project):
    with Flow.load(flow_of(project, "Keeping")) as flow:
        docs = [*flow.map([Document(text="oak")]), *flow.search("oak")]
    assert [list(doc.embedding) for doc in docs] == [[7], [7]]


def test_the_search_of_an_indexers_subclass_runs_ahead_of_a_ranker(project):
    with Flow.load(flow_of(project, "Picky", "Ranker"), project.workspace) as flow:
        flow.index(Document(id=id, text="oak") for id in "abc")
        assert [match.id for match in flow.search("oak")[0].matches] == ["a", "c"]


def test_the_pages_of_a_users_reranker_come_from_one_list(project):
    path = flow_of(project, "ChunkIndexer, shards: 2", "Ranker", "Reversing")
    with Flow.load(path, project.workspace) as flow:
        flow.index(Document(id=id, text="oak") for id in "abcdefg")
        pages = [flow.search("oak", top_k=2, offset=offset)[0].matches for offset in (0, 2)]
    assert [match.id for page in pages for match in page] == list("edcb")


@pytest.mark.parametrize(
    ("uses", "needs"),
    [
        (["ChunkIndexer", "Ranker"], SearchTraits(0, True, False, False)),
        (["ChunkIndexer", "OwnRanker"], SearchTraits()),
        (["Ranker"], SearchTraits(needs_earlier_pages=False)),
        (["Ranker", "DocumentIndexer"], SearchTraits(0, False, False)),
        (["OwnRanker"], SearchTraits()),
        (["Ranker", "Plain"], SearchTraits()),
        (["Ranker", "Plain", "OwnReranker, with: {depth: 30}"], SearchTraits(30)),
        (["Lengths", "Store", "Plain"], SearchTraits()),
        (
            ["Lengths", "Store", "Store, needs: gateway", "_merge, needs: [pod1, pod2]"],
            SearchTraits(),
        ),
    ],
)
def test_a_pod_leaves_out_only_what_no_later_one_needs(project, uses, needs):
    spec = load_spec(flow_of(project, *uses))
    assert needs_behind(spec, spec.pods[0], away=()) == needs


def test_the_manual_names_all_that_an_executor_may_override():
    page = (ROOT / "docs/executors.md").read_text()
    helpers = {"overrides", "is_async", "lacking_vectors"}
    names = {*vars(Executor), *vars(Encoder), *SearchTraits._fields} - helpers
    assert [name for name in names if name[0] != "_" and f"`{name}" not in page] == []
