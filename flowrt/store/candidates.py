"""Matches without their content, which is read only for the few that are kept."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any, NamedTuple, Protocol

import numpy as np

from flowrt import codec
from flowrt.document import Document
from flowrt.filters import Scalar
from flowrt.store.hits import Hits, first
from flowrt.store.passages import first_id, unpack
from flowrt.store.shard import CHUNK_BITS, Shard
from flowrt.store.view import View

# In a query's parameters: "found:POD:SHARD" holds that shard's lists of candidates.
FOUND = "found:"
# In a whole match's parameters: its candidate's `exactness`.
EXACTNESS = "exactness"

# Candidates as they travel: a list for each of their fields but the source.
Columns = list[list[Any]]


class Candidate(NamedTuple):
    """`cost` is minus the score, so candidates sort best first.

    `position` and the ids in `passages` mean something only to its `source`.
    """

    cost: float
    key: bytes
    position: int
    passages: bytes
    exactness: float
    sort_value: Scalar | None
    source: "Source"


class Source(Protocol):
    def matches(self, candidates: Sequence[Candidate]) -> list[Document]: ...

    def vectors(self, candidates: Sequence[Candidate]) -> list[bytes | None]:
        """The float32 vector of each candidate's first passage."""


def columns_of(found: Iterable[Hits], sort: str | None) -> Columns:
    columns: Columns = [[] for _ in Candidate._fields[:-1]]
    costs, keys, positions, packed, exact, values = columns
    for segment, documents, scores, passages, exactness in found:
        costs += (-scores).tolist()
        keys += segment.keys_of(documents)
        positions += segment.positions[documents].tolist()
        packed += passages(documents)
        exact += exactness(documents).tolist() if exactness else [0] * len(documents)
        if sort and (column := segment.columns.get(sort.removeprefix("-"))):
            codes = segment.columns.order(sort)[1][documents].tolist()
            values += [None if code < 0 else column.value(code) for code in codes]
        else:
            values += [None] * len(documents)
    return columns


def from_columns(columns: Iterable[Iterable[Any]], source: Source) -> list[Candidate]:
    # Without the named tuple's constructor, which is Python code.
    made: Iterable[Any] = map(tuple.__new__, repeat(Candidate), zip(*columns, repeat(source)))
    return list(made)


def everything(view: View) -> list[Hits]:
    """Every document, with no score and no passages."""
    return [
        Hits(part.segment, np.flatnonzero(part.mask), np.zeros(part.documents), _no_passages)
        for part in view
    ]


def _no_passages(documents: Any) -> list[bytes]:
    return [b""] * len(documents)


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
        passages = [unpack(each.passages) for each in candidates]
        rowids = [rowid for pairs in passages for rowid, _ in pairs]
        chunks = {row[0]: row for row in db.rows_in(sql, rowids)}
        matches = []
        for each, pairs in zip(candidates, passages):
            found = []
            for rowid, score in pairs:
                _, id, text, tags = chunks[rowid]
                found.append(Document(id=id, text=text, tags=codec.loads(tags), score=score))
            _, version, collection, id, tags = records[each.position]
            # Subtracting gives 0.0 where negating would give -0.0.
            match = Document(id=id, collection=collection, version=version, score=0.0 - each.cost)
            match.tags, match.chunks = codec.loads(tags), found
            matches.append(match)
        return matches

    def vectors(self, candidates: Sequence[Candidate]) -> list[bytes | None]:
        rowids = [first_id(each.passages, each.position << CHUNK_BITS) for each in candidates]
        sql = "SELECT rowid, vector FROM chunks WHERE rowid IN ({})"
        return list(map(dict(self.shard.db.rows_in(sql, rowids)).get, rowids))


def fill_in(matches: Sequence[Document], shard: Shard) -> None:
    """Give matches what a shard of a document store holds of them."""
    sql = "SELECT version, text, uri, mime_type, tags FROM records WHERE version IN ({})"
    rows = {row[0]: row for row in shard.db.rows_in(sql, [match.version for match in matches])}
    for match in matches:
        if row := rows.get(match.version):
            _, match.text, match.uri, match.mime_type, tags = row
            match.tags = codec.loads(tags) | match.tags
