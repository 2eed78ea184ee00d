"""What a retriever finds in a shard, and how the best of it is chosen."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flowrt.store.segment import Segment
from flowrt.store.timeline import Numbers

MAX_PASSAGES = 3

Scores = NDArray[np.floating[Any]]
# For each of some documents, the row id and score of each of its best chunks.
Passages = list[list[tuple[int, float]]]


class Hits(NamedTuple):
    """Documents of one segment. `passages` finds the best chunks of any of them."""

    segment: Segment
    documents: Numbers
    scores: Scores
    passages: Callable[[Numbers], Passages]
    # How much of the query each document holds word for word, from 0 to 1.
    exactness: Callable[[Numbers], Scores] | None = None

    def take(self, chosen: NDArray[Any]) -> "Hits":
        return self._replace(documents=self.documents[chosen], scores=self.scores[chosen])


def floor_of(scores: Sequence[Scores], count: int) -> float:
    """The lowest of the `count` highest scores, or minus infinity if there are fewer."""
    if sum(map(len, scores)) < count:
        return -np.inf
    joined = scores[0] if len(scores) == 1 else np.concatenate(scores)
    return float(np.partition(joined, -count)[-count])


def best(found: Sequence[Hits], depth: int) -> list[Hits]:
    """At least the best `depth`. Ties break by key, which is settled here only within segments."""
    floor = floor_of([hits.scores for hits in found], depth)
    kept = [hits.take((hits.scores >= floor).nonzero()[0]) for hits in found]
    return [first(hits, -hits.scores, depth) for hits in kept if len(hits.documents)]


def first(hits: Hits, order: NDArray[Any], depth: int) -> Hits:
    """Those that are lowest in `order`, and then in key."""
    if len(order) <= depth:
        return hits
    near = np.flatnonzero(order <= np.partition(order, depth)[depth])
    ranks = hits.segment.key_ranks[hits.documents[near]]
    return hits.take(near[np.lexsort((ranks, order[near]))[:depth]])


def best_passages(counts: Numbers, rowids: Numbers, scores: Scores, floor: float) -> Passages:
    """Each document has a run of `counts` chunks. Those at or under the floor are left out."""
    owners = np.repeat(np.arange(len(counts)), counts)
    order = np.lexsort((-scores, owners))
    places = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
    order = order[(places < MAX_PASSAGES) & (scores[order] > floor)]
    passages: Passages = [[] for _ in range(len(counts))]
    pairs = zip(rowids[order].tolist(), scores[order].tolist())
    for owner, pair in zip(owners[order].tolist(), pairs):
        passages[owner].append(pair)
    return passages
