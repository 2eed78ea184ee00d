"""BM25 over whole documents, with statistics that count live documents in all shards."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flowrt.store import passages
from flowrt.store.arrays import ranges
from flowrt.store.hits import Hits, Scores
from flowrt.store.shard import CHUNK_BITS
from flowrt.store.terms import Clause
from flowrt.store.timeline import Numbers
from flowrt.store.view import Slice, View

K1, B = 1.2, 0.75
# In how many documents a code, or a query's only word, may stand and still count as rare.
_RARE = {"": 0, "word": 10, "code": 100, "quoted": math.inf}


class Statistics(NamedTuple):
    """Counts over live documents. `holders` has those of each clause of a query."""

    documents: int
    tokens: int
    holders: list[int]


def statistics(view: View, clauses: Sequence[Clause]) -> Statistics:
    phrases = [clause.terms for clause in clauses]
    return total([(0, 0, [0] * len(clauses)), *[_counts(part, phrases) for part in view]])


def total(parts: Sequence[Sequence[Any]]) -> Statistics:
    """Of the statistics of segments or shards."""
    documents, tokens, holders = zip(*parts)
    return Statistics(sum(documents), sum(tokens), list(map(sum, zip(*holders))))


def _counts(part: Slice, phrases: Sequence[tuple[int, ...]]) -> Statistics:
    found = part.segment.postings.find(phrases)
    if part.is_whole:
        holders = [each.holders for each in found]
    else:
        holders = [int(np.count_nonzero(part.mask[each.documents])) for each in found]
    return Statistics(part.documents, part.tokens, holders)


def matching(view: View, clauses: Sequence[Clause], totals: Statistics) -> list[Hits]:
    """Every document that has all quoted clauses, and any clause at all."""
    documents, tokens, holders = totals
    if not any(holders):
        return []
    weights = [math.log1p((documents - n + 0.5) / (n + 0.5)) if n else 0.0 for n in holders]
    shares = _literal_shares(clauses, holders, weights)
    return [_Match(part, clauses, weights, shares).hits(tokens / documents) for part in view]


def _literal_shares(
    clauses: Sequence[Clause], frequencies: Sequence[int], weights: Sequence[float]
) -> dict[int, float]:
    """How far each rare, literal clause stands for the whole query.

    With half of the query's weight it does fully. One among many words hardly does.
    """
    shares = {}
    for index, (clause, frequency) in enumerate(zip(clauses, frequencies)):
        if 0 < frequency <= _RARE[clause.literal]:
            own = set(clause.terms)
            held = sum(w for each, w in zip(clauses, weights) if own.issuperset(each.terms))
            shares[index] = 1.0 if clause.literal == "quoted" else (2 * held / sum(weights)) ** 3
    return shares


class _Match:
    def __init__(
        self, part: Slice, clauses: Sequence[Clause], weights: list[float], shares: dict[int, float]
    ) -> None:
        self.part, self.segment, self.weights, self.shares = part, part.segment, weights, shares
        self.found = part.segment.postings.find([clause.terms for clause in clauses])
        self.required = [n for n, clause in enumerate(clauses) if clause.literal == "quoted"]
        # A posting is one clause in one document.
        self.rows = np.concatenate([each.documents for each in self.found], dtype=np.intp)
        self.counts = np.concatenate([each.counts for each in self.found])
        self.posting_weights = np.array(weights).repeat([each.holders for each in self.found])

    def hits(self, mean_length: float) -> Hits:
        rows, counts, weights = self.rows, self.counts, self.posting_weights
        lengths = self.segment.postings.lengths.take(rows)
        norms = lengths * np.float32(K1 * B / mean_length) + np.float32(K1 * (1 - B))
        size = len(self.part.mask)
        scores = np.bincount(rows, weights * (counts / (counts + norms)), size)
        allowed = (scores > 0) & self.part.mask
        for index in self.required:
            allowed &= np.bincount(self.found[index].documents, minlength=size) > 0
        documents = allowed.nonzero()[0]
        exactness = self.exactness if self.shares else None
        return Hits(self.segment, documents, scores[documents] * (K1 + 1), self.passages, exactness)

    def exactness(self, documents: Numbers) -> Scores:
        held = np.zeros(len(documents))
        for index, share in self.shares.items():
            if len(holders := self.found[index].documents):
                near = holders.take(holders.searchsorted(documents), mode="clip")
                held += share * (near == documents)
        return np.minimum(held, 1.0)

    def passages(self, documents: Numbers) -> Sequence[bytes]:
        """The chunks that hold most of the query's weight."""
        segment = self.segment
        firsts = segment.chunk_starts[documents]
        counts = segment.chunk_starts[documents + 1] - firsts
        first_rowids = segment.positions[documents] << CHUNK_BITS
        if (counts == 1).all():
            return passages.one_each(first_rowids, self._weight_in_documents(documents))
        scores = self._weight_in_chunks(ranges(firsts, counts))
        return passages.best_of(counts, ranges(first_rowids, counts), scores, 0.0)

    def _weight_in_documents(self, documents: Numbers) -> Scores:
        """Needs no positions, which are the longest lists."""
        is_wanted = np.zeros(len(self.part.mask), np.bool_)
        is_wanted[documents] = True
        kept = is_wanted.take(self.rows).nonzero()[0]
        held = _saturated(self.posting_weights[kept], self.counts[kept].astype(np.int64))
        order = documents.argsort()
        places = order[documents.searchsorted(self.rows[kept], sorter=order)]
        return np.asarray(np.bincount(places, held, len(documents)), np.float64)

    def _weight_in_chunks(self, chunks: Numbers) -> Scores:
        bounds = self.segment.token_starts[np.array([chunks, chunks + 1])].astype(np.uint32)
        scores = np.zeros(len(chunks))
        for each, weight in zip(self.found, self.weights):
            if each.holders:
                places = each.positions.searchsorted(bounds)
                scores += _saturated(weight, places[1] - places[0])
        return scores


def _saturated(weight: float | Scores, times: Numbers) -> Scores:
    return weight * (K1 + 1) * times / (times + K1)
