"""BM25 over whole documents, with statistics that count live documents in all shards."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from flowrt.store.hits import MAX_PASSAGES, Hit, best_with_ties
from flowrt.store.postings import Terms
from flowrt.store.segment import Segment
from flowrt.store.shard import CHUNK_BITS
from flowrt.store.view import Slice

K1, B = 1.2, 0.75


def statistics(view: Sequence[Slice], terms: Terms) -> list[int]:
    """Documents, tokens, then each term's documents. Those of several shards add up."""
    counts = [0] * (2 + len(terms))
    for segment, mask in view:
        postings = segment.postings
        counts[0] += int(np.count_nonzero(mask))
        counts[1] += int(postings.lengths.sum(where=mask, dtype=np.float64))
        for index, slot in enumerate(postings.find(terms), 2):
            counts[index] += int(np.count_nonzero(mask[postings.postings(slot)[0]]))
    return counts


def best_matches(
    view: Sequence[Slice], terms: Terms, totals: Sequence[int], depth: int
) -> list[Hit]:
    documents, tokens, *frequencies = totals
    if not tokens:
        return []
    weights = np.log1p((documents - np.array(frequencies) + 0.5) / (np.array(frequencies) + 0.5))
    hits: list[Hit] = []
    for segment, mask in view:
        postings = segment.postings
        slots = postings.find(terms)
        scores = np.zeros(len(mask))
        for slot, weight in zip(slots, weights):
            rows, counts = postings.postings(slot)
            norm = K1 * (1 - B + B * documents / tokens * postings.lengths[rows])
            scores[rows] += weight * (K1 + 1) * counts / (counts + norm)
        found = np.flatnonzero((scores > 0) & mask)
        best = found[best_with_ties(scores[found], depth)]
        passages = _passages(segment, best, slots, weights)
        hits += map(Hit, segment.positions[best].tolist(), scores[best].tolist(), passages)
    return [hits[n] for n in best_with_ties(np.array([hit.score for hit in hits]), depth)]


def _passages(
    segment: Segment, documents: NDArray[np.intp], slots: list[int], weights: NDArray[np.float64]
) -> list[list[tuple[int, float]]]:
    """For each document, the chunks that hold most of the query's weight."""
    firsts = segment.chunk_starts[documents]
    counts = segment.chunk_starts[documents + 1] - firsts
    owners = np.repeat(np.arange(len(documents)), counts)
    ordinals = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    chunks = firsts[owners] + ordinals
    bounds = segment.token_starts[np.stack([chunks, chunks + 1])].astype(np.uint32)
    scores = np.zeros(len(chunks))
    for slot, weight in zip(slots, weights):
        start, end = segment.postings.positions(slot).searchsorted(bounds)
        scores += weight * (K1 + 1) * (end - start) / (end - start + K1)
    rowids = (segment.positions[documents][owners] << CHUNK_BITS) + ordinals
    order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores)]
    passages: list[list[tuple[int, float]]] = [[] for _ in documents]
    for owner, rowid, score in zip(*(each[order].tolist() for each in (owners, rowids, scores))):
        if len(passages[owner]) < MAX_PASSAGES:
            passages[owner].append((rowid, score))
    return passages
