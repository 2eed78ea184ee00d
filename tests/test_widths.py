"""The width of an index's vectors, and the scale of its scores."""

import pytest
from searching import find, ids, indexed, reading, writing

from flowrt import Document, Flow
from flowrt.errors import DocumentError


def test_the_width_goes_with_the_last_vector(project):
    wide = [Document(id=n, embedding=[1, n, 0]) for n in range(6)]
    with writing(project) as flow:
        flow.index([Document(id="stray", embedding=[1, 2])])
        assert flow.index(wide).failed == 6
        flow.delete("stray")
        with reading(project) as queries:
            assert ids(queries, [1, 0, 0]) == []
            assert flow.index(wide, redo=True).indexed == 6
            assert ids(queries, [1, 0, 0]) == list("012345")
            with pytest.raises(DocumentError, match="the index has 3"):
                find(queries, [1, 2])


def test_a_brought_vector_does_not_shut_out_the_encoder(project):
    texts = [Document(id=n, text=f"oil w{n}") for n in range(6)]
    with Flow.load(project.index_flow, project.workspace) as flow:
        flow.index(Document(id=id, embedding=[1, 2, 3]) for id in "ab")
        with Flow.load(project.query_flow, project.workspace) as queries:
            assert ids(queries, "oil") == []
            assert flow.index(texts).indexed == 6
            assert flow.index([Document(id="late", embedding=[1, 2, 3])]).failed == 1
            assert sorted(ids(queries, "oil", retrieval="dense")) == list("012345")
            assert ids(queries, [1, 2, 3]) == ["a", "b"]
            assert ids(queries, Document(id="a")) == ["b"]


@pytest.mark.parametrize(("text", "scores"), [("oil", [0.5, 0.0]), ("", [0.8, -0.6])])
def test_hybrid_scores_keep_their_scale_with_no_keyword_hit(project, text, scores):
    docs = [Document(id=n, text=text, embedding=v) for n, v in enumerate([[4, 3], [-3, 4]])]
    with indexed(project, docs) as flow:
        found = find(flow, Document(text="petroleum", embedding=[1, 0]))
    assert [match.score for match in found] == pytest.approx(scores)
