"""What a retriever finds in a shard, and how the best of it is chosen."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flowrt.store.segment import Segment
from flowrt.store.timeline import Numbers

Scores = NDArray[np.floating[Any]]


class Hits(NamedTuple):
    """Documents of one segment. `passages` finds and packs the best chunks of any of them."""

    segment: Segment
    documents: Numbers
    scores: Scores
    passages: Callable[[Numbers], Sequence[bytes]]
    # How much of the query each document holds word for word, from 0 to 1.
    exactness: Callable[[Numbers], Scores] | None = None

    def take(self, chosen: NDArray[Any]) -> "Hits":
        segment, documents, scores, passages, exactness = self
        return Hits(segment, documents[chosen], scores[chosen], passages, exactness)


def share(depth: int, shards: int) -> int:
    """The most of the best `depth` that one shard holds, but for once in a million searches.

    Keys are spread by a hash, so the number is binomial.
    """
    mean = depth / shards
    return min(depth, math.ceil(mean + 4.5 * math.sqrt(mean * (1 - 1 / shards)) + 3))


def floor_of(scores: Sequence[Scores], count: int) -> float:
    """The lowest of the `count` highest scores, or minus infinity if there are fewer."""
    if sum(map(len, scores)) < count:
        return -np.inf
    joined = np.concatenate(scores)
    joined.partition(-count)
    return float(joined[-count])


def best(found: Sequence[Hits], depth: int) -> list[Hits]:
    """The best `depth`, and perhaps more: only within a segment are ties cut here, by key."""
    floor, kept = floor_of([hits.scores for hits in found], depth), []
    for hits in found:
        if len(chosen := (hits.scores >= floor).nonzero()[0]):
            hits = hits.take(chosen)
            kept.append(first(hits, -hits.scores, depth))
    return kept


def first(hits: Hits, order: NDArray[Any], depth: int) -> Hits:
    """Those that are lowest in `order`, and then in key."""
    if len(order) <= depth:
        return hits
    near = np.flatnonzero(order <= np.partition(order, depth)[depth])
    ranks = hits.segment.key_ranks[hits.documents[near]]
    return hits.take(near[np.lexsort((ranks, order[near]))[:depth]])
