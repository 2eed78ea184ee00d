"""The documents whose chunks lie nearest to a vector. A document scores as its best chunk.

In a large index, a scan of codes bounds each chunk's score from above. Chunks are then scored
exactly until no bound that is left could reach the results. So data that codes fit badly costs
time, and not recall.
"""

from typing import Literal

import numpy as np

from flowrt.document import Vector
from flowrt.store.arrays import ranges
from flowrt.store.hits import Hits, Passages, Scores, best, best_passages, floor_of
from flowrt.store.timeline import Numbers
from flowrt.store.view import Slice, View

Metric = Literal["cosine", "dot", "euclidean"]

# Up to this many vectors in all shards, every search is exact.
EXACT_VECTORS = 20_000
# Up to this many bytes of them, they may stay in memory. Beyond it, only their codes do.
RESIDENT_BYTES = 256 << 20

_BLOCK = 2048
# Reading a vector from disk costs as much as scanning this many in place.
_READ_COST = 16
# Covers the rounding of float32, where codes have nearly no error of their own.
_ROUNDING = 1e-6


class _Scan:
    """One slice's part in a search. `rows` have been scored, and `scores` are theirs."""

    def __init__(self, part: Slice, query: Vector, metric: Metric, resident: bool) -> None:
        self.part, self.segment, self.query, self.metric = part, part.segment, query, metric
        self.read = part.segment.vectors.__getitem__ if resident else part.segment.read_vectors
        self.rows: Numbers = np.zeros(0, np.int64)
        self.scores: Scores = np.zeros(0, np.float32)
        # The rows that the codes propose, best first, of which the first `taken` are scored.
        self.proposed: Numbers = self.rows
        self.bounds: Scores = self.scores
        self.taken, self.has_more = 0, False
        self.all_scores: Scores | None = None

    def score(self, vectors: Vector) -> Scores:
        """Not by BLAS, whose last bits depend on a row's place in the matrix."""
        if self.metric == "euclidean":
            gaps = vectors - self.query
            distances = np.sqrt(np.einsum("ij,ij->i", gaps, gaps), dtype=np.float64)
            return np.asarray(1 / (1 + distances))
        return np.asarray(np.einsum("ij,j->i", vectors, self.query))

    def score_rows(self, rows: Numbers) -> Scores:
        if self.all_scores is not None:
            return self.all_scores[rows]
        if len(rows) <= _BLOCK:
            return self.score(self.read(rows))
        blocks = range(0, len(rows), _BLOCK)
        return np.concatenate([self.score_rows(rows[at : at + _BLOCK]) for at in blocks])

    def score_all(self) -> None:
        vectors = self.segment.vectors
        if self.part.vectors * _READ_COST >= len(vectors):
            blocks = range(0, len(vectors), _BLOCK)
            scores = [self.score(vectors[at : at + _BLOCK]) for at in blocks]
            self.all_scores = np.concatenate(scores)
        self.rows = np.flatnonzero(self.part.vector_mask)
        self.scores = self.score_rows(self.rows)
        self.bounds, self.taken = self.bounds[:0], 0

    def propose(self, count: int) -> None:
        if self.taken * _READ_COST > len(self.segment.vectors) or self.part.vectors <= 64:
            self.score_all()
            return
        codes, count = self.segment.codes, min(count, self.part.vectors)
        rows, bounds = codes.scan(self.query, self.metric != "dot", count, self.part.bitmap)
        if self.metric == "cosine":
            bounds += 1
        elif self.metric == "euclidean":
            bounds = 1 / (1 + np.sqrt(np.maximum(-2 * bounds, 0)))
        self.has_more = count < self.part.vectors
        if self.taken:
            fresh = ~np.isin(rows, self.rows)
            rows, bounds = rows[fresh], bounds[fresh]
        self.proposed, self.bounds, self.taken = rows, bounds + _ROUNDING, 0

    def advance(self, floor: float) -> bool:
        """Score the proposed rows that may reach `floor`. False if that leaves none."""
        if not len(self.bounds):
            return False
        end = int(np.count_nonzero(self.bounds >= floor))
        if end > self.taken:
            rows, self.taken = self.proposed[self.taken : end], end
            self.rows = np.concatenate([self.rows, rows])
            self.scores = np.concatenate([self.scores, self.score_rows(rows)])
        if end < len(self.bounds) or not self.has_more:
            return False
        self.taken = len(self.rows)
        self.propose(4 * len(self.rows))
        return True

    def hits(self) -> Hits:
        if self.segment.has_one_vector_each or not len(self.rows):
            return Hits(self.segment, self.rows, self.scores, self.passages)
        order = self.rows.argsort(kind="stable")
        owners = self.segment.vector_documents[self.rows[order]]
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        scores = np.maximum.reduceat(self.scores[order], starts)
        return Hits(self.segment, owners[starts], scores, self.passages)

    def passages(self, documents: Numbers) -> Passages:
        segment = self.segment
        if segment.has_one_vector_each:
            order = self.rows.argsort(kind="stable")
            scores = self.scores[order[self.rows.searchsorted(documents, sorter=order)]]
            pairs = zip(segment.vector_rowids[documents].tolist(), scores.tolist())
            return [[pair] for pair in pairs]
        starts = segment.vector_starts[documents]
        counts = segment.vector_starts[documents + 1] - starts
        rows = ranges(starts, counts)
        return best_passages(counts, segment.vector_rowids[rows], self.score_rows(rows), -np.inf)


def _in_all_shards(view: View, shards: int) -> int:
    return shards * sum([len(part.segment.vectors) for part in view])


def warm_up(view: View, shards: int = 1) -> None:
    """Load the codes now, so that the first query does not wait for them."""
    for part in view:
        if part.segment.has_codes and _in_all_shards(view, shards) > EXACT_VECTORS:
            _ = part.segment.codes


def nearest(view: View, query: Vector, metric: Metric, depth: int, shards: int = 1) -> list[Hits]:
    """Under `cosine`, all vectors have unit length. Scores do not depend on the layout."""
    total = _in_all_shards(view, shards)
    resident = total * query.nbytes <= RESIDENT_BYTES
    scans = [_Scan(part, query, metric, resident) for part in view if part.vectors]
    for scan in scans:
        if total <= EXACT_VECTORS or not scan.segment.has_codes:
            scan.score_all()
        else:
            scan.propose(192 + 8 * depth)
    # Score the most promising chunks until there are enough documents to set a floor.
    floor, step = -np.inf, 2 * depth
    while floor == -np.inf and any(scan.taken < len(scan.bounds) for scan in scans):
        cut = floor_of([scan.bounds[scan.taken : scan.taken + step] for scan in scans], step)
        for scan in scans:
            scan.advance(cut)
        floor, step = floor_of([scan.hits().scores for scan in scans], depth), 4 * step
    while sum([scan.advance(floor) for scan in scans]):
        floor = floor_of([scan.hits().scores for scan in scans], depth)
    return best([scan.hits() for scan in scans], depth)
