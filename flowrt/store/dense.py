"""The documents whose chunks lie nearest to a vector."""

import heapq
from collections.abc import Sequence

import numpy as np

from flowrt.document import Vector
from flowrt.store.hits import MAX_PASSAGES, Hit, best_with_ties
from flowrt.store.view import Slice

# Covers the rounding of float32 products, whose last bits depend on a row's place in memory.
_MARGIN = 1e-5


def nearest(view: Sequence[Slice], query: Vector, depth: int) -> list[Hit]:
    """A document scores as its best chunk. Scores do not depend on segments or shards."""
    hits = []
    for segment, mask in view:
        if not len(segment.vectors):
            continue
        owners = segment.vector_documents
        rough = np.full(len(mask), -np.inf, np.float32)
        np.maximum.at(rough, owners, segment.vectors @ query)
        allowed = np.flatnonzero(mask & (rough > -np.inf))
        for document in allowed[best_with_ties(rough[allowed], depth, _MARGIN)].tolist():
            rows = slice(*owners.searchsorted([document, document + 1]))
            exact = (segment.vectors[rows].astype(np.float64) * query).sum(1).astype(np.float32)
            scored = zip(segment.vector_rowids[rows].tolist(), exact.tolist())
            passages = heapq.nlargest(MAX_PASSAGES, scored, key=lambda pair: pair[1])
            hits.append(Hit(int(segment.positions[document]), passages[0][1], passages))
    return [hits[n] for n in best_with_ties(np.array([hit.score for hit in hits]), depth)]
