"""Joins: a column that one branch changed is taken whole, and the rest merge by document."""

from flowrt import Document
from flowrt.batch import Batch
from flowrt.merge import merge


def branch(base, **changes):
    docs = base.documents()
    for name, value in changes.items():
        setattr(docs[0], name, value)
    return Batch.of(docs)


def test_each_branchs_changes_reach_the_join():
    base = Batch.of([Document(text="a", uri="u", tags={"old": 1}, parameters={"k": 1})])
    first = branch(base, embedding=[1, 2], uri="", tags={"a": 1}, parameters={"k": 1, "x": 2})
    second = branch(base, chunks=[Document(text="c")], tags={"old": 1, "b": 2}, parameters={"k": 3})
    joined = merge(base, [first, base, second], cut=False)
    assert joined.columns["embedding"] is first.columns["embedding"]
    [doc] = joined.documents()
    assert doc.parameters == {"k": 3, "x": 2}
    assert doc.to_dict() == {
        "id": "",
        "text": "a",
        "tags": {"a": 1, "b": 2},
        "embedding": [1, 2],
        "chunks": [{"id": "", "text": "c"}],
    }


def test_matches_from_a_single_shard_are_still_sorted_and_cut():
    base = Batch.of([Document(parameters={"top_k": 2})])
    found = branch(base, matches=[Document(id=score, score=score) for score in (1, 3, 2)])
    [doc] = merge(base, [base, found], cut=True).documents()
    assert [match.id for match in doc.matches] == ["3", "2"]


def test_a_branchs_order_of_chunks_holds_whatever_else_is_in_the_batch():
    def joined(count):
        chunks = [Document(id="a"), Document(id="b")]
        base = Batch.of([Document(id=number, chunks=chunks) for number in range(count)])
        titled, tagged = base.documents(), base.documents()
        titled[0].chunks = [Document(id="title"), *reversed(titled[0].chunks)]
        for doc in tagged[1:]:
            doc.chunks[0].tags["seen"] = True
        merged = merge(base, [Batch.of(titled), Batch.of(tagged)], cut=False)
        return [chunk.id for chunk in merged.documents()[0].chunks]

    assert joined(1) == joined(2) == ["title", "b", "a"]
