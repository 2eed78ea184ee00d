"""Search through real flows."""

import math
import os
import random
import time
from queue import SimpleQueue

import numpy as np
import pytest
from searching import find, ids, indexed, reading, writing

from flowrt import Context, Document, Flow, Query
from flowrt.errors import DocumentError
from flowrt.filters import in_order, matches, sort_value
from flowrt.store.compaction import SEAL_SIZE
from flowrt_executors.chunk_indexer import ChunkIndexer


def at_cosine(score):
    return [score, math.sqrt(1 - score**2)]


def test_empty_shards_answer_at_once(project):
    def search():
        with Flow.load(project.query_flow, project.workspace) as flow:
            return ids(flow, "lone pine", top_k=3)

    with Flow.load(project.index_flow, project.workspace, {"SHARDS": 4}) as flow:
        assert search() == []
        flow.index([Document(id="pine", text="lone pine")])
        assert search() == ["pine"]
    assert search() == ["pine"]


@pytest.mark.parametrize("shards", [1, 3])
def test_the_best_of_all_shards_are_merged_and_equal_scores_page_by_key(project, shards):
    scores = [0.9, 0.8, 0.75, 0.7, 0.6, 0.2]
    docs = [Document(id=str(each), collection="a", embedding=at_cosine(each)) for each in scores]
    docs += [Document(id=name, collection="b", embedding=[1, 1]) for name in "gcafbed"]
    with indexed(project, docs, shards) as flow:
        for top_k in (3, 10):
            found = find(flow, [1, 0], top_k=top_k, collection="a")
            assert [match.score for match in found] == pytest.approx(scores[:top_k])
        pages = [ids(flow, [1, 0], top_k=3, offset=at, collection="b") for at in (0, 3, 6, 9)]
        assert pages == [list("abc"), list("def"), ["g"], []]


@pytest.mark.parametrize(
    ("metric", "scores"),
    [("cosine", [1, 0.6, -1]), ("dot", [1, 0.6, -1]), ("euclidean", [1, 0.527864, 1 / 3])],
)
def test_higher_is_better_under_every_metric(project, metric, scores):
    vectors = {"a": [1, 0], "b": [0.6, 0.8], "c": [-1, 0]}
    docs = [Document(id=id, embedding=vector) for id, vector in vectors.items()]
    with indexed(project, docs, metric=metric) as flow:
        found = {match.id: match.score for match in find(flow, [1, 0])}
        assert list(found) == ["a", "b", "c"]
        assert list(found.values()) == pytest.approx(scores)
        assert ids(flow, [1, 0], min_score=0.5) == ["a", "b"]
        doubled = {"cosine": 1, "dot": 2, "euclidean": 0.5}[metric]
        assert find(flow, [2, 0])[0].score == pytest.approx(doubled)


def test_a_filter_applies_before_top_k(project):
    docs = [Document(id=n, text="river boat", tags={"lang": "en"}) for n in range(160)]
    docs += [Document(id=id, text="mountain hut by a river", tags={"lang": "fi"}) for id in "ab"]
    with Flow.load(project.index_flow, project.workspace) as flow:
        flow.index(docs)
    with Flow.load(project.query_flow, project.workspace) as flow:
        for retrieval in ("hybrid", "dense", "keyword"):
            options = {"filter": {"lang": "fi"}, "top_k": 2, "retrieval": retrieval}
            assert ids(flow, "river boat", **options) == ["a", "b"]


def test_zero_and_nan_vectors_are_refused_by_id(project):
    vectors = {"zero": [0, 0], "nan": [math.nan, 1], "good": [1, 1]}
    with writing(project) as flow:
        report = flow.index(Document(id=id, embedding=each) for id, each in vectors.items())
    assert (report.indexed, report.failed) == (1, 2)
    assert "NaN" in project.json("show", "nan")["error"]
    assert "zeros" in project.json("show", "zero")["error"]
    with reading(project) as flow:
        assert ids(flow, [1, 1]) == ["good"]
        for query, message in (([0, 0], "zeros"), ([1, 2, 3], "3 dimensions")):
            with pytest.raises(DocumentError, match=message) as raised:
                find(flow, query)
            assert raised.value.permanent


def test_mixed_types_filter_and_sort(project):
    tags = {"a": {"floor": "ground"}, "b": {"floor": 4}, "c": {"floor": None}, "d": {}}
    docs = [Document(id=id, text="room", embedding=[1], tags=each) for id, each in tags.items()]
    with indexed(project, docs) as flow:
        assert ids(flow, [1], filter={"floor": {"$ne": "roof"}}) == list("abcd")
        assert ids(flow, [1], filter={"floor": {"$gt": 1}}) == ["b"]
        assert ids(flow, [1], filter={"floor": None}) == ["c", "d"]
        for query in ("room", "", [1]):
            assert ids(flow, query, sort="floor") == list("bacd")
            assert ids(flow, query, sort="-floor") == list("abcd")
        assert ids(flow, "") == []


def test_fields_choose_what_a_match_carries(project):
    tags = {"title": "Tea", "by": {"name": "Li", "age": 0}, "size": 2}
    with indexed(project, [Document(id="a", text="green tea", uri="u", tags=tags)]) as flow:
        [whole] = find(flow, "tea")
        assert (whole.text, whole.uri, whole.tags) == ("green tea", "u", tags)
        assert whole.chunks[0].tags == {"start": 0, "end": 9}
        [match] = find(flow, "tea", fields=["uri", "tags.title", "tags.by.age", "tags.size.x"])
        assert (match.id, match.text, match.uri, match.chunks) == ("a", "", "u", [])
        assert match.tags == {"title": "Tea", "by": {"age": 0}}


def frames(id, *vectors, **tags):
    chunks = [Document(embedding=each, tags={"frame": n}) for n, each in enumerate(vectors)]
    return Document(id=id, chunks=chunks, tags=tags)


@pytest.mark.parametrize("shards", [1, 3])
def test_search_by_a_stored_document_stays_in_scope(project, shards):
    docs = [
        frames("source", [1, 0, 0], [0, 1, 0], team="red", kind="x"),
        frames("like its second", [0, 1, 0.1], team="red"),
        frames("unlike", [0, 0, 1], team="red"),
        frames("secret", [1, 0, 0], team="blue"),
    ]
    with indexed(project, docs, shards) as flow:
        red = {"scope": {"team": "red"}}
        assert ids(flow, Document(id="source")) == ["secret", "like its second", "unlike"]
        for retrieval in ("hybrid", "dense"):
            found = ids(
                flow, Document(id="source"), filter={"kind": None}, retrieval=retrieval, **red
            )
            assert found == ["like its second", "unlike"]
        for id in ("secret", "absent"):
            with pytest.raises(DocumentError, match="is not in the index") as raised:
                find(flow, Document(id=id), **red)
            assert raised.value.permanent


@pytest.mark.parametrize(
    ("aggregate", "expected"),
    [
        ("max", {"half": 1, "both": 0.8}),
        ("min", {"both": 0.6, "half": 0}),
        ("mean", {"both": 0.7, "half": 0.5}),
        ("sum", {"both": 2.8, "half": 1}),
        ("mean_best", {"both": 0.8, "half": 0.5}),
    ],
)
def test_aggregates_of_many_query_chunks(project, aggregate, expected):
    with writing(project) as flow:
        flow.index([frames("half", [1, 0]), frames("both", [0.6, 0.8], [0.8, 0.6])])
    with reading(project, aggregate=aggregate) as flow:
        found = {match.id: match for match in find(flow, frames("", [1, 0], [0, 1]))}
    assert list(found) == list(expected)
    assert {id: match.score for id, match in found.items()} == pytest.approx(expected)
    assert sorted(chunk.tags["frame"] for chunk in found["both"].chunks) == [0, 1]


WORDS = [f"w{chr(97 + n)}" for n in range(20)]


def random_document(rng, id):
    chunks = [
        Document(
            text=" ".join(rng.choices(WORDS, range(20, 0, -1), k=rng.randint(1, 6))),
            # Few distinct vectors, so that there are many ties.
            embedding=[rng.randint(-2, 2) for _ in range(4)],
        )
        for _ in range(rng.randint(1, 4))
    ]
    tags = {"n": rng.choice([*range(9), "text", None, [1, 8], "2020-01-01"])}
    return Document(id=id, collection="ab"[id % 2], chunks=chunks, tags=tags)


def bm25(docs, words):
    bags = {doc.key: " ".join(chunk.text for chunk in doc.chunks).split() for doc in docs}
    mean = np.mean([len(bag) for bag in bags.values()])
    scores = {}
    for word in set(words):
        holders = {key: bag for key, bag in bags.items() if word in bag}
        weight = math.log(1 + (len(bags) - len(holders) + 0.5) / (len(holders) + 0.5))
        for key, bag in holders.items():
            saturation = bag.count(word) + 1.2 * (0.25 + 0.75 * len(bag) / mean)
            scores[key] = scores.get(key, 0) + weight * 2.2 * bag.count(word) / saturation
    return scores


def test_filtered_paged_sharded_search_equals_brute_force(project):
    rng = random.Random(4)
    rounds = [[random_document(rng, rng.randrange(400)) for _ in range(n)] for n in (400, 90, 20)]
    live = {doc.key: doc for docs in rounds for doc in docs}
    gone = [id for collection, id in live if collection == "a"][::5]
    live = {key: doc for key, doc in live.items() if key[1] not in gone}
    with writing(project, 1, "fresh", metric="dot") as flow:
        flow.index(live.values())
    with writing(project, 3, metric="dot") as flow:
        for docs in rounds:
            flow.index(docs)
        flow.delete(gone, "a")
    nothing = project.write("nothing.py", "import flowrt\nclass Nothing(flowrt.Executor): ...")
    with (
        reading(project) as sharded,
        reading(project, "fresh") as fresh,
        reading(project, between=f"{nothing}:Nothing") as whole_matches,
    ):
        for _ in range(60):
            words, vector = rng.sample(WORDS, 2), [rng.randint(-2, 2) for _ in range(4)]
            query = Document(text=" ".join(words), embedding=vector)
            options = {
                "filter": rng.choice([None, {"n": {"$gte": rng.randrange(9)}}, {"n": {"$ne": 1}}]),
                "collection": rng.choice([None, None, "a"]),
                "retrieval": rng.choice(["dense", "keyword", "hybrid"]),
                "sort": rng.choice([None, None, None, "n", "-n"]),
            }
            start, size = rng.choice([0, 0, 7, 95, 150]), rng.randint(1, 30)
            everything = find(fresh, query, top_k=500, **options)
            expected = everything[start : start + size]
            for flow in (sharded, whole_matches):
                page = find(flow, query, offset=start, top_k=size, **options)
                assert [each.key for each in page] == [each.key for each in expected]
                for ours, theirs in zip(page, expected):
                    assert ours.score == pytest.approx(theirs.score, abs=1e-6)
                    assert [each.text for each in ours.chunks] == [c.text for c in theirs.chunks]
            if options["retrieval"] == "keyword":
                scores = bm25(live.values(), words)
            else:
                scores = {k: max(c.embedding @ vector for c in d.chunks) for k, d in live.items()}
            check_against(scores, live, everything, **options)


def check_against(scores, live, found, filter, collection, retrieval, sort):
    allowed = [
        key for key in scores if matches(filter, live[key].tags) and collection in (None, key[0])
    ]
    keys = [match.key for match in found]
    if retrieval == "hybrid":
        assert sort or sorted(keys) == sorted(allowed)
        return
    assert [match.score for match in found] == pytest.approx([scores[key] for key in keys])
    expected = sorted(allowed, key=lambda key: (-round(scores[key], 9), key))
    if sort:
        kept = sorted(expected if retrieval == "keyword" else expected[:100])
        expected = in_order(((sort_value(live[key].tags, sort), key) for key in kept), sort)
    assert keys == expected


REVERSE = """
import flowrt
class Reverse(flowrt.Executor):
    def search(self, docs):
        for doc in docs:
            doc.matches = doc.matches[::-1]
"""


def test_a_pod_behind_the_ranker_gets_the_earlier_pages_too(project):
    with writing(project) as flow:
        flow.index(Document(id=n, embedding=at_cosine(1 - n / 10)) for n in range(9))
    last = f"  - {{name: last, uses: '{project.write('reverse.py', REVERSE)}:Reverse'}}\n"
    with reading(project) as flow:
        assert ids(flow, [1, 0], offset=3, top_k=2) == ["3", "4"]
    path = project.folder / "plain_query.yml"
    path.write_text(f"{path.read_text()}\n{last}")
    with Flow.load(path, project.workspace) as flow:
        assert ids(flow, [1, 0], offset=3, top_k=2) == ["1", "0"]


ENCODERS = """
import flowrt
class Plain(flowrt.Encoder):
    @classmethod
    def search_traits(cls, arguments):
        return flowrt.executor.SearchTraits(only_adds_vectors=True)
    def encode(self, docs, queries):
        return [[1, len(doc.text)] for doc in docs]
class Expanding(Plain):
    def encode(self, docs, queries):
        for doc in docs:
            doc.text += " pine"
        return super().encode(docs, queries)
"""


def test_words_are_counted_beside_an_encoder_only_if_it_leaves_them_alone(project):
    texts = ["oak", "oak elm", "pine", "elm pine pine", "ash"]
    with writing(project, 3) as flow:
        flow.index(Document(id=text, text=text, embedding=[1, len(text)]) for text in texts)

    def scores(flow, query):
        return [(match.id, match.score) for match in find(flow, query)]

    with reading(project) as flow:
        plain = scores(flow, Document(text="oak", embedding=[1, 3]))
        expanded = scores(flow, Document(text="oak pine", embedding=[1, 8]))
        like = scores(flow, Document(id="ash"))
    text, module = (project.folder / "plain_query.yml").read_text(), project.write("e.py", ENCODERS)
    for name, expected in (("Plain", plain), ("Expanding", expanded)):
        first = f"pods:\n  - {{name: encode, uses: '{module}:{name}'}}"
        path = project.write("encoding.yml", text.replace("pods:", first))
        with Flow.load(path, project.workspace) as flow:
            assert scores(flow, "oak") == expected
            assert scores(flow, Document(id="ash")) == like


def test_a_writer_saves_small_segments_once_it_is_slow_or_has_a_reader(project):
    with writing(project, 1) as flow:
        flow.index([Document(id="a", text="oak")])
    indexer, context = ChunkIndexer(), Context(pod="chunk_idx", workspace=project.workspace)
    indexer.context = context

    def after(seconds):
        os.utime(context.folder, (time.time() - seconds,) * 2)
        return indexer.seal_size

    assert after(-60) > after(60) == SEAL_SIZE
    with reading(project) as flow:
        assert ids(flow, "oak") == ["a"]
        assert after(-60) == SEAL_SIZE


OWN_STORE = """
from flowrt_executors.document_indexer import DocumentIndexer
class Loud(DocumentIndexer):
    def search(self, docs):
        super().search(docs)
        for match in docs[0].matches:
            match.text = match.text.upper()
"""


@pytest.mark.parametrize(
    ("store", "text", "last_pod"),
    [("DocumentIndexer", "oak", "ranker"), ("own.py:Loud", "OAK", "doc_idx-tail")],
)
def test_the_ranker_reads_a_document_store_unless_that_has_a_search_of_its_own(
    project, store, text, last_pod
):
    project.write("own.py", OWN_STORE)
    pods = "{uses: ChunkIndexer, shards: 2}, {name: ranker, uses: Ranker}"
    flow = f"pods: [{pods}, {{name: doc_idx, uses: '{store}', shards: 3}}]"
    with Flow.load(project.write("both.yml", flow), project.workspace) as flow:
        flow.index(Document(id=id, text="oak", uri=f"u{id}") for id in "abcdefg")
        done = SimpleQueue()
        flow.submit_search([Document(text="oak")], Query(), done.put, trace=True)
        search = done.get()
        found = [(match.text, match.uri) for match in search.answers()[0].matches]
    assert found == [(text, f"u{id}") for id in "abcdefg"]
    assert search.request.routes[0][-1].name == last_pod
