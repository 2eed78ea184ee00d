"""Matches without their content, which is read only for the few that are kept."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any, NamedTuple, Protocol

import numpy as np

from flowrt import codec
from flowrt.document import Document, Vector
from flowrt.filters import Scalar
from flowrt.store.hits import Hits, first
from flowrt.store.shard import CHUNK_BITS, Shard
from flowrt.store.view import View

# In a query's parameters: "found:POD:SHARD" holds that shard's lists of candidates.
FOUND = "found:"


class Candidate(NamedTuple):
    """Candidates sort best first. `position` and the passages' ids mean something to `source`."""

    cost: float
    key: bytes
    position: int
    passages: Sequence[tuple[Any, float]]
    exactness: float
    sort_value: Scalar | None
    source: "Source"


class Source(Protocol):
    def matches(self, candidates: Sequence[Candidate]) -> list[Document]: ...

    def vectors(self, candidates: Sequence[Candidate]) -> list[Vector | None]:
        """The vector of each candidate's first passage."""


def rows_of(found: Iterable[Hits], sort: str | None) -> list[Any]:
    """Each candidate's fields but for its source, ready to be packed."""
    rows: list[Any] = []
    for segment, documents, scores, passages, exactness in found:
        values: Iterable[Scalar | None] = repeat(None)
        if sort and (column := segment.columns.get(sort.removeprefix("-"))):
            codes = segment.columns.order(sort)[1][documents].tolist()
            values = [None if code < 0 else column.value(code) for code in codes]
        rows += zip(
            (-scores).tolist(),
            segment.keys_of(documents),
            segment.positions[documents].tolist(),
            passages(documents),
            exactness(documents).tolist() if exactness else repeat(0.0),
            values,
        )
    return rows


def from_rows(rows: Iterable[Sequence[Any]], source: Source) -> list[Candidate]:
    return [tuple.__new__(Candidate, (*row, source)) for row in rows]


def everything(view: View) -> list[Hits]:
    """Every document, with no score and no passages."""
    return [
        Hits(part.segment, np.flatnonzero(part.mask), np.zeros(part.documents), _no_passages)
        for part in view
    ]


def _no_passages(documents: Any) -> list[list[tuple[int, float]]]:
    return [[] for _ in documents]


def first_in_order(found: Iterable[Hits], sort: str, depth: int) -> list[Hits]:
    return [
        first(hits, hits.segment.columns.order(sort)[0][hits.documents], depth) for hits in found
    ]


class Stored:
    """Reads a shard's candidates. They are not purged while their search pins its commit."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard

    def matches(self, candidates: Sequence[Candidate]) -> list[Document]:
        db = self.shard.db
        sql = "SELECT position, version, collection, id, tags FROM records WHERE position IN ({})"
        records = {row[0]: row for row in db.rows_in(sql, [each.position for each in candidates])}
        sql = "SELECT rowid, id, text, tags FROM chunks WHERE rowid IN ({})"
        rowids = [rowid for each in candidates for rowid, _ in each.passages]
        chunks = {row[0]: row for row in db.rows_in(sql, rowids)}
        matches = []
        for each in candidates:
            _, version, collection, id, tags = records[each.position]
            # Subtracting gives 0.0 where negating would give -0.0.
            match = Document(id=id, collection=collection, version=version, score=0.0 - each.cost)
            match.tags = codec.loads(tags)
            for rowid, score in each.passages:
                _, id, text, tags = chunks[rowid]
                match.chunks.append(Document(id=id, text=text, tags=codec.loads(tags), score=score))
            matches.append(match)
        return matches

    def vectors(self, candidates: Sequence[Candidate]) -> list[Vector | None]:
        rowids = [
            each.passages[0][0] if each.passages else each.position << CHUNK_BITS
            for each in candidates
        ]
        sql = "SELECT rowid, vector FROM chunks WHERE rowid IN ({}) AND vector IS NOT NULL"
        found = dict(self.shard.db.rows_in(sql, rowids))
        return [np.frombuffer(found[at], np.float32) if at in found else None for at in rowids]
