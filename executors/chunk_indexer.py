"""Stores chunks, and finds documents by their vectors and their words."""

from collections.abc import Mapping
from functools import lru_cache, partial
from time import time
from typing import Any

import numpy as np

from flowrt import Context, Document, PermanentError, Query, codec
from flowrt.analytics.indexer import TableIndexer
from flowrt.document import Vector
from flowrt.executor import SearchTraits, content_digest, leaves
from flowrt.merge import keep_best
from flowrt.query import DEPTH, FUSES, FUSION_DEPTH, names_stored_document
from flowrt.store import candidates, dense, keyword, leases
from flowrt.store.candidates import EXACTNESS, FOUND, Columns, columns_of
from flowrt.store.compaction import MAX_SEGMENT_SIZE, SEAL_SIZE
from flowrt.store.hits import Hits, best, share
from flowrt.store.shard import Chunk, Record
from flowrt.store.terms import Analyzer, Language
from flowrt.store.view import View, narrowed
from flowrt.store.widths import Widths

# A search by a stored document uses at most this many of its vectors, evenly spaced.
MAX_QUERY_VECTORS = 64
# Squares of longer vectors would overflow a float32.
_MAX_NORM = 1e15
# A writer is quick for this long after its folder last got a segment.
_QUICK_SECONDS = 10.0
_NO_TAGS = codec.dumps({})
# In a query's parameters: the document that it names has been found.
_IS_STORED = "is_stored"


class ChunkIndexer(TableIndexer):
    """Dense matches go to each chunk of a query, and keyword matches to the query itself.

    Args:
        language: The language whose stemmer and stop words keyword search uses, or `none`.
        metric: How vectors are compared. A Euclidean distance d scores 1 / (1 + d).
    """

    holds = "chunks"

    def __init__(self, language: Language = "english", metric: dense.Metric = "cosine") -> None:
        self.language, self.metric = language, metric

    @classmethod
    def search_traits(cls, arguments: Mapping[str, Any]) -> SearchTraits:
        return SearchTraits(needs_every_vector=False)

    def open(self, context: Context) -> None:
        super().open(context)
        self.analyzer = Analyzer(self.language)
        # A query is read twice: for its statistics, then for its matches.
        self._clauses = lru_cache(64)(self.analyzer.clauses)
        self._stored = candidates.Stored(self.shard)
        self._widths = Widths(context, self.timeline)
        self._commit = -1
        if context.read_only:
            dense.warm_up(self.views.at(self.timeline.latest()), context.shards)

    @property
    def seal_size(self) -> int:  # type: ignore[override]
        """Small segments serve only readers. Without any, a quick writer builds each row once."""
        context = self.context
        is_quick = time() - context.folder.stat().st_mtime < _QUICK_SECONDS
        is_read = any(context.workspace.glob(f"{leases.FOLDER}/*"))
        return MAX_SEGMENT_SIZE * 7 // 8 if is_quick and not is_read else SEAL_SIZE

    def index(self, docs: list[Document]) -> None:
        self._widths.refresh()
        super().index(docs)

    def record(self, doc: Document) -> Record:
        chunks = []
        for number, chunk in enumerate(leaves(doc)):
            if (vector := self._admitted(chunk, doc.version)) or chunk.has_text:
                text, tags = chunk.text, _whole(doc) if chunk is doc else chunk.tags
                terms = self.analyzer.terms(text).tobytes() if text else b""
                id = chunk.id or f"{doc.id}#{number}"
                chunks.append(Chunk(id, _packed(tags), chunk.digest or None, vector, text, terms))
        return Record(doc.version, doc.collection, doc.id, chunks, _packed(doc.tags))

    def _checked(self, vector: Vector) -> Vector:
        """A vector as the index holds it."""
        # Most encoders give unit vectors.
        if abs(float(np.vdot(vector, vector)) - 1) < 1e-6:
            return vector
        wide = vector.astype(np.float64)
        norm = float(wide.dot(wide)) ** 0.5
        if not norm < (np.inf if self.metric == "cosine" else _MAX_NORM):
            raise PermanentError("its `embedding` holds NaN, infinity or a huge number")
        if not norm and self.metric == "cosine":
            raise PermanentError("its `embedding` is all zeros, which has no cosine")
        if self.metric != "cosine" or abs(norm - 1) < 1e-6:
            return vector
        return np.asarray(wide / norm, np.float32)

    def _admitted(self, chunk: Document, version: int) -> bytes | None:
        if chunk.embedding is None:
            return None
        vector = self._checked(chunk.embedding)
        if not self._widths.admit(len(vector), version, is_encoded=bool(chunk.digest)):
            raise self._misfit(vector)
        return vector.tobytes()

    def _misfit(self, vector: Vector) -> PermanentError:
        width = self._widths.known[-1]
        return PermanentError(
            f"its `embedding` has {len(vector)} dimensions, but the index has {width}"
        )

    def reuse_vectors(self, docs: list[Document]) -> None:
        """Fill in the vectors of chunks that the encoder ahead has seen before."""
        chunks = [chunk for doc in docs for chunk in leaves(doc) if chunk.embedding is None]
        digests = [content_digest(chunk, self.context.upstream) for chunk in chunks]
        known = self.shard.vectors_by_digest(digests)
        for chunk, digest in zip(chunks, digests):
            if digest in known:
                chunk.embedding, chunk.digest = known[digest], digest

    def prepare_search(self, docs: list[Document]) -> None:
        """Note what other shards need: term statistics, or the document that a query names."""
        for doc in docs:
            if names_stored_document(doc):
                self._look_up(doc)
            elif doc.parameters.get("retrieval") != "dense":
                counts = keyword.statistics(self._view(doc), self._clauses(doc.text))
                doc.parameters[f"terms:{self.context.pod}:{self.context.shard}"] = counts

    def search(self, docs: list[Document]) -> None:
        """Note bare candidates for a Ranker. Any other pod gets whole matches."""
        context = self.context
        if context.shards == 1:
            self.prepare_search(docs)
        for doc in docs:
            try:
                lists = self._find(doc, Query.of(doc))
            except PermanentError as error:
                doc.fail(error)
                continue
            if context.later.needs_whole_matches:
                self._attach(doc, lists)
            else:
                doc.parameters[f"{FOUND}{context.pod}:{context.shard}"] = codec.dumps(lists)

    def _find(self, doc: Document, query: Query) -> list[Columns]:
        """The candidates for a query's words, then those for each of its vectors."""
        if names_stored_document(doc):
            lack = "has no vector" if _IS_STORED in doc.parameters else "is not in the index"
            raise PermanentError(f"the document that `id` names {lack}")
        but = doc.key if _IS_STORED in doc.parameters else None
        narrow = partial(narrowed, filters=query.filters, collection=query.collection, but=but)
        view = narrow(self._view(doc))
        depth = doc.parameters[DEPTH] = self._depth(doc, query)
        found = [self._by_words(doc, query, view, depth)]
        for chunk in leaves(doc) if query.retrieval != "keyword" else ():
            if chunk.embedding is not None:
                # A text still has its words, if the encoder has made none of the vectors yet.
                may_miss = query.retrieval == "hybrid" and doc.has_text and bool(chunk.digest)
                vector = self._query_vector(chunk.embedding, may_miss)
                whole, fitting = self._view(doc), self.views.of_width(self._commit, len(vector))
                allowed, shards = view if fitting is whole else narrow(fitting), self.context.shards
                found.append(dense.nearest(allowed, vector, self.metric, depth, shards, whole))
            elif chunk is not doc:
                found.append([])
        return [columns_of(hits, query.sort) for hits in found]

    def _depth(self, doc: Document, query: Query) -> int:
        """A page that may be reordered is cut from a list whose length does not depend on it."""
        later = self.context.later
        fuses = query.retrieval == "hybrid" and doc.has_text
        sorts_best = query.sort and not query.sorts_all(doc)
        is_reordered = fuses or sorts_best or later.needs_whole_matches or later.needs_matches
        return max(query.end, FUSION_DEPTH if is_reordered else 0)

    def _by_words(self, doc: Document, query: Query, view: View, depth: int) -> list[Hits]:
        """The best hits of a query's words, or of a listing."""
        if query.lists(doc):
            found = candidates.everything(view)
        elif query.retrieval != "dense" and doc.has_text:
            pod, shards = self.context.pod, self.context.shards
            totals = keyword.total([doc.parameters[f"terms:{pod}:{n}"] for n in range(shards)])
            found = keyword.matching(view, self._clauses(doc.text), totals)
            has_vector = any(each.embedding is not None for each in leaves(doc))
            # An index with no words, as of images, keeps the scores of its one retriever.
            if query.retrieval == "hybrid" and has_vector and totals.tokens:
                doc.parameters[FUSES] = True
                # A Ranker fuses only the best keyword matches, however deep the page is.
                depth = depth if self.context.later.needs_whole_matches else FUSION_DEPTH
            depth = depth if totals.documents <= dense.EXACT_VECTORS else share(depth, shards)
        else:
            return []
        if not (query.sort and query.sorts_all(doc)):
            return best(found, depth)
        if query.min_score is not None:
            found = [hits.take(hits.scores >= query.min_score) for hits in found]
        return candidates.first_in_order(found, query.sort, depth)

    def _query_vector(self, given: Vector, may_miss: bool) -> Vector:
        vector = self._checked(given)
        if len(vector) not in self._widths.known and not may_miss and self._widths.are_held():
            raise self._misfit(vector)
        return vector

    def _view(self, doc: Document) -> View:
        if (commit := doc.parameters["commit"]) != self._commit:
            self._commit = commit
            self._widths.refresh()
        return self.views.at(commit)

    def _look_up(self, doc: Document) -> None:
        """Give a query the vectors of the stored document that it names."""
        self._view(doc)
        scope = Query(scope=doc.parameters.get("scope")).filters
        for width in self._widths.known:
            for part in narrowed(self.views.of_width(self._commit, width), scope):
                for row in np.flatnonzero(part.under(doc.key)):
                    start, end = part.segment.vector_starts[row : row + 2]
                    count = min(end - start, MAX_QUERY_VECTORS)
                    vectors = part.segment.vectors[np.linspace(start, end - 1, count, dtype=int)]
                    doc.chunks += [Document(embedding=vector) for vector in vectors]
                    doc.parameters[_IS_STORED] = True

    def _attach(self, doc: Document, lists: list[Columns]) -> None:
        if len(lists) > 1 and not doc.chunks:
            doc.chunks = [Document(embedding=doc.embedding)]
        for target, columns in zip((doc, *doc.chunks), lists):
            found = candidates.from_columns(columns, self._stored)
            target.matches = self._stored.matches(found)
            for match, each, raw in zip(target.matches, found, self._stored.vectors(found)):
                match.embedding = np.frombuffer(raw, np.float32) if raw else None
                match.parameters[EXACTNESS] = each.exactness
        keep_best(doc)


def _packed(tags: dict[str, Any]) -> bytes:
    return codec.dumps(tags) if tags else _NO_TAGS


def _whole(doc: Document) -> dict[str, int]:
    """The offsets of a document that is its own only chunk."""
    return {"start": 0, "end": len(doc.text)} if doc.has_text else {}
