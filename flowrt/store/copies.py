"""SQLite keeps no checksums of rows, so damage inside one is found by comparing it with a copy.

A vector has a copy in its segment, which has a checksum. A chunk's text has one in its document,
unless the flow changed it, and its words have one in its terms.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from flowrt import codec
from flowrt.document import owners
from flowrt.errors import WorkspaceError, describe
from flowrt.store.compaction import load_segment, saved_segments
from flowrt.store.segment import Segment
from flowrt.store.shard import CHUNK_BITS, Shard, chunk_range
from flowrt.store.terms import Analyzer

_CHUNKS = f"""
    SELECT chunks.rowid, version, collection, records.id, chunks.tags, chunks.text, vector
    FROM chunks CROSS JOIN records ON position = chunks.rowid >> {CHUNK_BITS}
    WHERE chunks.rowid BETWEEN ? AND ?
"""
_BLOCK_BYTES = 1 << 20
_MOST_DOUBTS = 1000


class Doubt(NamedTuple):
    """A chunk has `character` at this offset of a document's text, and the document has another."""

    collection: str
    id: str
    version: int
    offset: int
    character: str


class Comparison:
    """`documents` are the shards of the whole documents, if the workspace keeps them."""

    def __init__(self, shard: Shard, documents: Sequence[Shard], analyzer: Analyzer) -> None:
        self._shard, self._documents, self._analyzer = shard, documents, analyzer
        self._texts: dict[int, str] = {}
        self._span_of = lru_cache(4096)(_span_of)
        self._doubts: list[Doubt] = []

    def run(self) -> list[Doubt]:
        """Raises at the first damaged chunk. Only the ledger can tell of a document."""
        shard, covered = self._shard, 0
        try:
            for saved in saved_segments(shard):
                self._compare(covered + 1, saved.last, load_segment(shard, saved))
                covered = saved.last
            self._compare(covered + 1, shard.last_position(), None)
        except (ValueError, TypeError, AttributeError) as error:
            message = f"{shard.db.path} is damaged: a chunk is unreadable ({describe(error)})."
            raise WorkspaceError(message) from error
        return self._doubts

    def _compare(self, first: int, last: int, segment: Segment | None) -> None:
        for rows in self._blocks(first, last):
            rowids, versions, collections, ids, tags, texts, vectors = zip(*rows)
            if segment and (at := _first_unlike(segment, rowids, vectors)) is not None:
                raise self._damaged("vector", ids[at])
            self._read_texts(versions, collections, ids)
            for row, version, span, text in zip(rows, versions, map(self._span_of, tags), texts):
                if (original := self._texts.get(version, "")[span]) != text:
                    self._explain(row, original, span.start)

    def _blocks(self, first: int, last: int) -> Iterator[list[Any]]:
        rows, size = [], 0
        for row in self._shard.db.stream(_CHUNKS, *chunk_range(first, last)):
            rows.append(row)
            size += len(row[5]) + len(row[6] or b"") + 512
            if size >= _BLOCK_BYTES:
                yield rows
                rows, size = [], 0
        if rows:
            yield rows

    def _read_texts(
        self, versions: Sequence[int], collections: Sequence[str], ids: Sequence[str]
    ) -> None:
        if not self._documents:
            return
        # A long document goes on from the block before.
        first = versions[0]
        self._texts = {first: self._texts[first]} if first in self._texts else {}
        wanted: dict[int, set[int]] = {}
        for version, owner in zip(versions, owners(collections, ids, len(self._documents))):
            wanted.setdefault(owner, set()).add(version)
        sql = "SELECT version, text FROM records WHERE version IN ({})"
        for owner, own in wanted.items():
            self._texts.update(self._documents[owner].db.rows_in(sql, [*own - self._texts.keys()]))

    def _explain(self, row: Sequence[Any], original: str, start: int) -> None:
        """Why a chunk's text is not its document's."""
        rowid, version, collection, id, _, text, _ = row
        terms = self._shard.db.value("SELECT terms FROM chunks WHERE rowid = ?", rowid)
        if self._analyzer.terms(text).tobytes() != terms:
            raise self._damaged("text", id)
        if len(original) != len(text) or len(self._doubts) == _MOST_DOUBTS:
            return
        # A step of the flow may have changed more than that, or only case and punctuation.
        unlike = [at for at, (one, other) in enumerate(zip(original, text)) if one != other]
        if len(unlike) == 1 and self._analyzer.terms(original).tobytes() != terms:
            self._doubts.append(Doubt(collection, id, version, start + unlike[0], text[unlike[0]]))

    def _damaged(self, part: str, id: str) -> WorkspaceError:
        return WorkspaceError(f"{self._shard.db.path} is damaged: a {part} of {id!r} has changed.")


def _span_of(tags: bytes) -> slice:
    """Where in its document a chunk says that it lies."""
    fields = codec.loads(tags)
    start, end = fields.get("start"), fields.get("end")
    return slice(start, end) if type(start) is type(end) is int and start >= 0 else slice(0, 0)


def _first_unlike(
    segment: Segment, rowids: Sequence[int], vectors: Sequence[bytes | None]
) -> int | None:
    """Among the vectors that the segment has."""
    start, end = segment.vector_rowids.searchsorted([rowids[0], rowids[-1] + 1])
    # Its other rows have been purged.
    _, here, there = np.intersect1d(rowids, segment.vector_rowids[start:end], True, True)
    copies = segment.vectors[start + there]
    pairs = zip(here.tolist(), map(np.ndarray.tobytes, copies))
    return next((at for at, copy in pairs if vectors[at] != copy), None)
