"""Stores chunks, and finds documents by their vectors and their words."""

import contextlib
import os
from collections.abc import Sequence

import numpy as np

from flowrt import Context, Document, PermanentError, Query, codec
from flowrt.document import Vector
from flowrt.executor import content_digest, leaves
from flowrt.filters import matches
from flowrt.merge import best_first
from flowrt.query import FUSION_DEPTH
from flowrt.store import dense, keyword
from flowrt.store.hits import Hit
from flowrt.store.indexer import Indexer
from flowrt.store.shard import Chunk, Record
from flowrt.store.terms import Analyzer
from flowrt.store.view import Slice


class ChunkIndexer(Indexer):
    """Dense matches go to each chunk of a query, and keyword matches to the query itself.

    Args:
        language: The language whose stemmer and stop words keyword search uses.
    """

    holds = "chunks"

    def __init__(self, language: str = "english") -> None:
        self.language = language

    def open(self, context: Context) -> None:
        super().open(context)
        self.analyzer = Analyzer(self.language)
        self._width = 0
        if context.read_only:
            self.views.at(self.timeline.latest())

    def record(self, doc: Document) -> Record:
        chunks = [
            Chunk(
                chunk.id,
                codec.dumps({} if chunk is doc else chunk.tags),
                chunk.digest or None,
                None if chunk.embedding is None else self._unit(chunk.embedding).tobytes(),
                chunk.text,
                self.analyzer.terms(chunk.text).tobytes(),
            )
            for chunk in leaves(doc)
            if chunk.text or chunk.embedding is not None
        ]
        return Record(doc.version, doc.collection, doc.id, chunks, codec.dumps(doc.tags))

    def _unit(self, vector: Vector, claim: bool = True) -> Vector:
        norm = float(np.linalg.norm(vector.astype(np.float64)))
        if not 0 < norm < np.inf:
            raise PermanentError("its vector is all zeros, or holds NaN or infinity")
        self._width = self._width or self._agreed_width(len(vector) if claim else 0)
        if self._width and len(vector) != self._width:
            raise PermanentError(
                f"its vector has {len(vector)} dimensions, but the index has {self._width}"
            )
        return vector if abs(norm - 1) < 1e-6 else vector / np.float32(norm)

    def _agreed_width(self, width: int) -> int:
        """The first vector in any shard sets the width. A link is made whole or not at all."""
        link = self.context.workspace / f"{self.context.pod}-0" / "dimensions"
        if width:
            with contextlib.suppress(FileExistsError):
                os.symlink(str(width), link)
        return int(os.readlink(link)) if link.is_symlink() else 0

    def recall(self, docs: list[Document]) -> None:
        """Fill in the vectors of chunks that the encoder ahead has seen before."""
        chunks = [chunk for doc in docs for chunk in leaves(doc) if chunk.embedding is None]
        digests = [content_digest(chunk, self.context.upstream) for chunk in chunks]
        known = self.shard.vectors_by_digest(digests)
        for chunk, digest in zip(chunks, digests):
            if digest in known:
                chunk.embedding, chunk.digest = known[digest], digest

    def survey(self, docs: list[Document]) -> None:
        """Note this shard's term statistics, for `search` to add up."""
        for doc in docs:
            view = self.views.at(doc.parameters["commit"])
            counts = keyword.statistics(view, self.analyzer.query_terms(doc.text))
            doc.parameters[self._survey_key(self.context.shard)] = counts

    def _survey_key(self, shard: int) -> str:
        return f"terms:{self.context.pod}:{shard}"

    def search(self, docs: list[Document]) -> None:
        for doc in docs:
            try:
                self._search(doc, Query.of(doc))
            except PermanentError as error:
                doc.fail(error)

    def _search(self, doc: Document, query: Query) -> None:
        view = self.views.at(doc.parameters["commit"])
        whole = view
        if query.filter or query.scope or query.collection:
            passing = [
                each.version
                for each in self.shard.scan()
                if matches(query.filter, each.tags) and matches(query.scope, each.tags)
                if query.collection in (None, each.collection)
            ]
            view = [Slice(s, mask & np.isin(s.versions, passing)) for s, mask in view]
        if doc.embedding is not None and not doc.chunks:
            doc.chunks = [Document(embedding=doc.embedding)]
        fused = query.retrieval == "hybrid" or len(doc.chunks) > 1
        depth = doc.parameters["depth"] = max(query.end, FUSION_DEPTH if fused else 0)
        if query.retrieval != "keyword":
            for chunk in doc.chunks:
                if chunk.embedding is not None:
                    hits = dense.nearest(view, self._unit(chunk.embedding, claim=False), depth)
                    chunk.matches = self._matches(hits, depth, vectors=fused)
        if query.retrieval != "dense":
            terms = self.analyzer.query_terms(doc.text)
            if self.context.shards == 1:
                totals = keyword.statistics(whole, terms)
            else:
                parts = [doc.parameters[self._survey_key(n)] for n in range(self.context.shards)]
                totals = [sum(column) for column in zip(*parts)]
            hits = keyword.best_matches(view, terms, totals, depth)
            doc.matches = self._matches(hits, depth, vectors=fused)

    def _matches(self, hits: Sequence[Hit], depth: int, vectors: bool) -> list[Document]:
        db = self.shard.db
        sql = "SELECT position, version, collection, id, tags FROM records WHERE position IN ({})"
        records = {row[0]: row[1:] for row in db.rows_in(sql, [hit.position for hit in hits])}
        sql = "SELECT rowid, id, text, tags, vector FROM chunks WHERE rowid IN ({})"
        rowids = [rowid for hit in hits for rowid, _ in hit.passages]
        chunks = {row[0]: row[1:] for row in db.rows_in(sql, rowids)}
        matches = []
        for position, score, passages in hits:
            version, collection, id, tags = records[position]
            match = Document(
                id=id, collection=collection, version=version, score=score, tags=codec.loads(tags)
            )
            for rowid, passage_score in passages:
                chunk_id, text, tags, vector = chunks[rowid]
                match.chunks.append(
                    Document(id=chunk_id, text=text, tags=codec.loads(tags), score=passage_score)
                )
                if vectors and vector and match.embedding is None:
                    match.embedding = np.frombuffer(vector, np.float32)
            matches.append(match)
        return best_first(matches)[:depth]
