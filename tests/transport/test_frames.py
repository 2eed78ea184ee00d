"""Damaged frames give an error: never a hang, a huge allocation or another count of documents."""

import random
import tracemalloc

import numpy as np
import pytest

from flowrt import Document, codec
from flowrt.batch import Batch
from flowrt.transport import frames

DOCS = [
    Document(
        id=number,
        text="word " * 400,
        blob=np.arange(6).reshape(2, 3),
        tags={"n": number, "deep": [{"a": None}]},
        embedding=[number, 1],
        chunks=[Document(embedding=[1] * (row + 1)) for row in range(number)],
        matches=[Document(), Document()],
    )
    for number in range(3)
]
WRONG = [None, -1, 0, 1, 4, 2**31, 2**63, 1.5, "x", b"", b"\1", b"\xdd\x7f\xff\xff\xff", [], {}]


def in_order(batch):
    children = {name: in_order(child) for name, child in sorted(batch.children.items())}
    return Batch(batch.size, dict(sorted(batch.columns.items())), children)


def read_all(wire):
    for batch in filter(None, frames.decode(wire)[1]):
        assert len([doc.copy() for doc in everyone(batch.documents())]) >= batch.size
        assert batch.take(range(batch.size // 2)).size == batch.size // 2


def everyone(docs):
    for doc in docs:
        yield doc
        yield from everyone(doc.chunks + doc.matches)


def with_wrong_bytes(rng, frame):
    at = rng.randrange(len(frame))
    filler = rng.choice([rng.randbytes(1), b"\xdd\xff\xff\xff\xff", b"\x91" * 3000, b""])
    return frame[:at] + filler + frame[at + rng.choice([len(filler), 1, len(frame)]) :]


def with_a_wrong_value(rng, value):
    if type(value) not in (list, dict) or not value or rng.random() < 0.1:
        return rng.choice(WRONG)
    key = rng.choice(list(value) if type(value) is dict else range(len(value)))
    value[key] = with_a_wrong_value(rng, value[key])
    return value


def test_damage_is_refused_in_little_memory():
    whole, refused = frames.encode([frames.TASK], [in_order(Batch.of(DOCS))]), 0
    read_all(whole)
    tracemalloc.start()
    try:
        for seed in range(3000):
            rng, wire = random.Random(seed), list(whole)
            if seed % 2:
                wire[0] = codec.dumps(with_a_wrong_value(rng, codec.loads(wire[0])))
            else:
                at = rng.choice([0, 0, 0, 1])
                wire[at] = with_wrong_bytes(rng, wire[at])
            try:
                read_all(wire)
            except (ValueError, TypeError, AttributeError):
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
    assert refused > 1500


@pytest.mark.parametrize("columns", [{}, {"id": codec.dumps(["a"])}])
def test_a_huge_size_is_not_believed(columns):
    with pytest.raises(ValueError, match="damaged"):
        read_all([codec.dumps([[frames.TASK], [[2**40, columns, {}]]])])


def test_documents_with_no_field_at_all_are_not_taken_for_damage():
    wire = frames.encode([frames.TASK], [Batch.of([Document() for _ in range(500)])])
    assert len(frames.decode(wire)[1][0].documents()) == 500
