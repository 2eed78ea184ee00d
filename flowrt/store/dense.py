"""The documents whose chunks lie nearest to a vector. A document scores as its best chunk.

In a large index, a scan of codes bounds each chunk's score from above. Chunks are then scored
exactly until no bound that is left could reach the results. So data that codes fit badly costs
time, and not recall.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from flowrt.document import Vector
from flowrt.store import passages
from flowrt.store.arrays import ranges
from flowrt.store.codes import Probe
from flowrt.store.hits import Hits, Scores, best, floor_of, share
from flowrt.store.timeline import Numbers
from flowrt.store.view import Slice, View

Metric = Literal["cosine", "dot", "euclidean"]

# Up to this many vectors in all shards, every search is exact.
EXACT_VECTORS = 20_000
# Up to this many bytes of them, they may stay in memory. Beyond it, only their codes do.
RESIDENT_BYTES = 256 << 20

# Vectors are scored this many at a time, so that their copy stays in the cache. A scan of all
# of them copies none, and takes longer runs.
_BLOCK, _IN_PLACE = 256, 2048
# Reading a vector from disk costs as much as scanning this many in place.
_READ_COST = 16
# Covers the rounding of float32, where codes have nearly no error of their own.
_ROUNDING = 1e-6
_NO_ROWS, _NO_SCORES = np.zeros(0, np.int64), np.zeros(0, np.float32)


class _Scan:
    """One slice's part in a search. `rows` have been scored, and `scores` are theirs."""

    rows: Numbers = _NO_ROWS
    scores: Scores = _NO_SCORES
    # The rows that the codes propose and that are yet to be scored, best first.
    proposed: Numbers = _NO_ROWS
    bounds: Scores = _NO_SCORES
    # Whether the codes could propose further rows.
    has_more = False
    all_scores: Scores | None = None

    def __init__(self, part: Slice, probe: Probe, metric: Metric, resident: bool) -> None:
        self.part, self.segment, self.probe = part, part.segment, probe
        self.metric, self.resident = metric, resident

    def score(self, vectors: Vector) -> Scores:
        """Not by BLAS, whose last bits depend on a row's place in the matrix."""
        if self.metric == "euclidean":
            gaps = vectors - self.probe.query
            distances = np.sqrt(np.einsum("ij,ij->i", gaps, gaps), dtype=np.float64)
            return np.asarray(1 / (1 + distances))
        scores: Scores = np.einsum("ij,j->i", vectors, self.probe.query)
        return scores

    def score_rows(self, rows: Numbers) -> Scores:
        if self.all_scores is not None:
            return self.all_scores[rows]
        if len(rows) <= _BLOCK:
            return self.score(self.segment.read_vectors(rows, self.resident))
        blocks = range(0, len(rows), _BLOCK)
        return np.concatenate([self.score_rows(rows[at : at + _BLOCK]) for at in blocks])

    def score_all(self) -> None:
        vectors = self.segment.vectors
        if self.part.vectors * _READ_COST >= len(vectors):
            blocks = range(0, len(vectors), _IN_PLACE)
            scores = [self.score(vectors[at : at + _IN_PLACE]) for at in blocks]
            self.all_scores = np.concatenate(scores)
        self.rows = self.part.vector_mask.nonzero()[0]
        self.scores = self.score_rows(self.rows)
        self.proposed, self.bounds, self.has_more = _NO_ROWS, _NO_SCORES, False

    def propose(self, count: int) -> None:
        part, found = self.part, None
        if len(self.rows) * _READ_COST <= len(self.segment.vectors) and part.vectors > 64:
            found = self.segment.codes.scan(self.probe, min(count, part.vectors), part.bitmap)
        if found is None:
            self.score_all()
            return
        self.proposed, self.bounds = found
        self.has_more = count < part.vectors
        if len(self.rows):
            is_new = np.ones(len(self.segment.vectors), np.bool_)
            is_new[self.rows] = False
            fresh = is_new[self.proposed]
            self.proposed, self.bounds = self.proposed[fresh], self.bounds[fresh]

    def advance(self, least: float) -> bool:
        """Score the proposed rows that may be this close. True if it had to propose more."""
        if end := np.count_nonzero(self.bounds >= least):
            rows = self.proposed[:end]
            self.proposed, self.bounds = self.proposed[end:], self.bounds[end:]
            scores = self.score_rows(rows)
            if len(self.rows):
                rows = np.concatenate([self.rows, rows])
                scores = np.concatenate([self.scores, scores])
            self.rows, self.scores = rows, scores
        if len(self.bounds) or not self.has_more:
            return False
        self.propose(4 * len(self.rows))
        return True

    def by_document(self) -> tuple[Numbers, Scores]:
        if self.segment.has_one_vector_each or not len(self.rows):
            return self.rows, self.scores
        order = self.rows.argsort()
        owners = self.segment.vector_documents[self.rows[order]]
        is_first = np.ones(len(owners), np.bool_)
        is_first[1:] = owners[1:] != owners[:-1]
        starts = is_first.nonzero()[0]
        return owners[starts], np.maximum.reduceat(self.scores[order], starts)

    def passages(self, documents: Numbers) -> Sequence[bytes]:
        segment = self.segment
        if segment.has_one_vector_each:
            order = self.rows.argsort()
            scores = self.scores[order[self.rows.searchsorted(documents, sorter=order)]]
            return passages.one_each(segment.vector_rowids[documents], scores)
        starts = segment.vector_starts[documents]
        counts = segment.vector_starts[documents + 1] - starts
        rows = ranges(starts, counts)
        return passages.best_of(counts, segment.vector_rowids[rows], self.score_rows(rows), -np.inf)


def _closeness(score: float, metric: Metric) -> float:
    """The least that the codes may say of a chunk with this score."""
    score -= _ROUNDING
    if metric == "euclidean":
        return -((1 / score - 1) ** 2) / 2 if score > 0 else -math.inf
    return score - 1 if metric == "cosine" else score


def _in_all_shards(view: View, shards: int) -> int:
    return shards * sum([len(part.segment.vectors) for part in view])


def warm_up(view: View, shards: int = 1) -> None:
    """Load the codes now, so that the first query does not wait for them."""
    for part in view:
        if part.segment.has_codes and _in_all_shards(view, shards) > EXACT_VECTORS:
            _ = part.segment.codes


def nearest(
    view: View, query: Vector, metric: Metric, depth: int, shards: int = 1, whole: View = ()
) -> list[Hits]:
    """Under `cosine`, all vectors have unit length. Scores do not depend on the layout.

    `whole` is the view before any filter, whose size says whether vectors may stay in memory.
    """
    is_exact = _in_all_shards(view, shards) <= EXACT_VECTORS
    resident = _in_all_shards(whole or view, shards) * query.nbytes <= RESIDENT_BYTES
    depth = depth if is_exact else share(depth, shards)
    probe = Probe(query, by_distance=metric != "dot")
    scans = [_Scan(part, probe, metric, resident) for part in view if part.vectors]
    passing = sum([part.vectors for part in view])
    for scan in scans:
        if is_exact or not scan.segment.has_codes:
            scan.score_all()
        else:
            # Too few would mean a second scan, which costs as much as thousands more.
            scan.propose(128 + int(16 * depth * min(1, 1.25 * scan.part.vectors / passing)))

    def floor() -> float:
        return floor_of([scan.by_document()[1] for scan in scans], depth)

    # Score the most promising chunks until there are enough documents to set a floor.
    lowest, step = -math.inf, 2 * depth
    while lowest == -math.inf and (pending := [scan for scan in scans if len(scan.bounds)]):
        cut = floor_of([scan.bounds[:step] for scan in pending], step)
        for scan in pending:
            scan.advance(cut)
        lowest, step = floor(), 4 * step
    while sum([scan.advance(_closeness(lowest, metric)) for scan in scans]):
        lowest = floor()
    return best([Hits(scan.segment, *scan.by_document(), scan.passages) for scan in scans], depth)
