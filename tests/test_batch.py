import copy
import datetime
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowrt import Document
from flowrt.batch import Batch
from flowrt.transport import frames

values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)
vectors = st.none() | st.lists(st.floats(-9, 9, width=32), min_size=1, max_size=3)


def documents(children):
    return st.builds(
        Document,
        id=st.text(max_size=4),
        text=st.text(max_size=9) | st.just("long " * 9000),
        blob=st.none() | st.binary(max_size=5) | st.just(np.arange(6, dtype="u1").reshape(2, 3)),
        tags=st.dictionaries(st.text(max_size=3), values, max_size=2),
        embedding=vectors,
        score=st.floats(-1, 1),
        chunks=children,
        matches=children,
    )


batches = st.lists(documents(st.lists(documents(st.none()), max_size=2)), max_size=4)


def plain(docs):
    return [doc.to_dict() for doc in docs]


def sent(batch):
    wire = [memoryview(frame) for frame in frames.encode([frames.TASK], [batch])]
    return frames.decode(wire)[1][0]


@given(batches)
def test_documents_survive_the_wire(docs):
    assert plain(sent(Batch.of(docs)).documents()) == plain(docs)


@given(batches, st.data())
def test_any_choice_of_rows_keeps_every_field(docs, data):
    rows = data.draw(st.lists(st.sampled_from(range(len(docs))))) if docs else []
    assert plain(sent(Batch.of(docs)).take(rows).documents()) == plain(docs[row] for row in rows)


def test_an_untouched_column_is_passed_on_without_a_copy():
    batch = Batch.of([Document(text="a", embedding=[1, 2], chunks=[Document(blob=b"pixels")])])
    (doc,) = batch.documents()
    doc.text = "b"
    doc.chunks[0].text = "caption"
    changed = Batch.of([doc])
    assert changed.columns["embedding"] is batch.columns["embedding"]
    assert changed.children["chunks"].columns["blob"] is batch.children["chunks"].columns["blob"]
    assert changed.documents()[0].text == "b"


def test_changes_in_place_are_packed_and_leave_the_batch_alone():
    batch = Batch.of([Document(embedding=[1, 2]), Document(embedding=[3, 4])])
    docs = batch.documents()
    docs[1].embedding *= 2
    docs[0].tags["seen"] = True
    assert plain(Batch.of(docs).documents()) == [
        {"id": "", "tags": {"seen": True}, "embedding": [1, 2]},
        {"id": "", "embedding": [6, 8]},
    ]
    assert batch.documents()[1].embedding.tolist() == [3, 4]


def test_dates_and_numpy_scalars_become_plain_values():
    tags = {"day": datetime.date(2024, 2, 1), "count": np.int64(3)}
    assert Batch.of([Document(tags=tags)]).column("tags") == [{"day": "2024-02-01", "count": 3}]


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("txet", "a", "no field `txet`. Did you mean `text`"),
        ("text", b"a", "`text` must be a str, but it holds a bytes"),
        ("tags", {"a": {1}}, "a value of type set cannot be stored"),
        ("tags", {"a": 2**70}, "does not fit in 64 bits"),
        ("chunks", ["a"], "`chunks` must be a list of Documents"),
        ("embedding", [[1.0], [2.0]], "must be a flat vector"),
    ],
)
def test_a_wrong_field_is_named(field, value, message):
    doc = Document()
    setattr(doc, field, value)
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        Batch.of([doc])


@given(batches, st.sampled_from(["text", "tags", "chunk text", "no chunks", "reversed", "read"]))
def test_a_reply_holds_only_what_changed_and_restores_the_rest(docs, change):
    base = sent(Batch.of(docs))
    docs = base.documents()
    for doc in docs:
        if change == "text":
            doc.text += "!"
        elif change == "tags":
            doc.tags["new"] = 1
        elif change == "chunk text":
            for chunk in doc.chunks:
                chunk.text += "!"
        elif change == "no chunks":
            doc.chunks = []
        else:
            doc.to_dict()
    docs = docs[::-1] if change == "reversed" else docs
    reply = Batch.of(docs).changes_from(base)
    if reply and change != "reversed":
        assert not reply.columns.get("embedding")
    restored = sent(reply).applied_to(base) if reply and docs else base
    assert plain(restored.documents()) == plain(docs)


def test_a_received_document_can_be_pickled_and_copied():
    (doc,) = sent(Batch.of([Document(id="a", text="long " * 9000, tags={"n": 1})])).documents()
    assert plain([pickle.loads(pickle.dumps(doc)), copy.deepcopy(doc)]) == plain([doc, doc])
