"""The arithmetic of ranking: from lists of candidates, each best first, to one."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter, itemgetter
from statistics import fmean
from typing import Literal, TypeVar

import numpy as np

from flowrt.query import FUSION_DEPTH
from flowrt.store.candidates import Candidate, Source
from flowrt.store.passages import MAX_PASSAGES, pack, unpack

Aggregate = Literal["max", "min", "mean", "sum", "mean_best"]
Ranking = list[Candidate]
Read = TypeVar("Read")

_OVER_PASSAGES: dict[str, Callable[[list[float]], float]] = {"min": min, "mean": fmean, "sum": sum}
# Among the best fused matches, each score is blended with that of its nearest neighbours.
_BLENDED, _NEIGHBOURS, _NEIGHBOUR_WEIGHT = 50, 5, 0.3
_KEY, _ORDER = attrgetter("key"), attrgetter("cost", "key")


def ranked(candidates: Iterable[Candidate]) -> Ranking:
    return sorted(candidates, key=_ORDER)


def read(
    candidates: Sequence[Candidate], how: Callable[[Source, list[Candidate]], list[Read]]
) -> list[Read]:
    """Ask each source once, for all its candidates."""
    groups: dict[Source, list[Candidate]] = {}
    for each in candidates:
        groups.setdefault(each.source, []).append(each)
    answers = {source: iter(how(source, group)) for source, group in groups.items()}
    return [next(answers[each.source]) for each in candidates]


def aggregate(lists: list[Ranking], how: Aggregate, depth: int) -> Ranking:
    """One score for each document, from its matches with each chunk of the query."""
    if how == "max":
        if len(lists) == 1:
            return lists[0]
        groups = _by_key(each for found in lists for each in found).values()
        return ranked(_folded(group, min(each.cost for each in group)) for group in groups)[:depth]
    tops = [found[:FUSION_DEPTH] for found in lists]
    # A chunk whose list lacks a document counts as the last of that list, which is a near bound.
    unlisted = sum(top[-1].cost for top in tops)
    gains: dict[bytes, float] = {}
    for top in tops:
        for each in top:
            gains[each.key] = gains.get(each.key, 0.0) + each.cost - top[-1].cost
    head = []
    for key, group in _by_key(each for top in tops for each in top).items():
        if how == "mean_best":
            cost = (unlisted + gains[key]) / len(tops)
        else:
            pairs = [pair for each in group for pair in unpack(each.passages) or [(0, -each.cost)]]
            cost = -_OVER_PASSAGES[how]([score for _, score in pairs])
        head.append(_folded(group, cost))
    return _followed_by(ranked(head), aggregate(lists, "max", depth))


def _by_key(candidates: Iterable[Candidate]) -> dict[bytes, list[Candidate]]:
    groups: dict[bytes, list[Candidate]] = {}
    for each in candidates:
        groups.setdefault(each.key, []).append(each)
    return groups


def _folded(group: list[Candidate], cost: float) -> Candidate:
    """One document's candidates as one, with the best passages of them all."""
    best: dict[int, float] = {}
    pairs = unpack(b"".join([each.passages for each in group if each.source is group[0].source]))
    for passage, score in sorted(pairs, key=itemgetter(1), reverse=True):
        best.setdefault(passage, score)
    return _rescored(group[0], cost, pack(list(best.items())[:MAX_PASSAGES]))


def _rescored(candidate: Candidate, cost: float, passages: bytes) -> Candidate:
    return tuple.__new__(Candidate, (cost, *candidate[1:3], passages, *candidate[4:]))


def _followed_by(head: Ranking, others: Ranking) -> Ranking:
    """Deeper matches keep their order and their gaps, and score under all of the head."""
    known = {each.key for each in head}
    tail = [each for each in others if each.key not in known]
    shift = head[-1].cost - tail[0].cost + 1e-6 if tail else 0.0
    return head + [_rescored(each, each.cost + shift, each.passages) for each in tail]


def fuse(dense: Ranking, words: Ranking, keyword_weight: float, count: int) -> Ranking:
    """The first `count` by both scores, each scaled to 0..1. A literal match goes ahead."""
    tops = [dense[:FUSION_DEPTH], words[:FUSION_DEPTH]]
    by_meaning, by_words = (dict(zip(map(_KEY, top), top)) for top in tops)
    found = by_words | by_meaning
    costs = dict.fromkeys(found, 0.0)
    for top, weight in zip(tops, (1 - keyword_weight, keyword_weight)):
        if not top:
            continue
        # A keyword list that ends early holds every match there is, so what it lacks scores 0.
        worst = top[-1].cost if len(top) == FUSION_DEPTH or top is tops[0] else 0.0
        span = worst - top[0].cost
        for cost, key in map(_ORDER, top):
            costs[key] -= weight * ((worst - cost) / span if span else 1.0)
    leaders = sorted(zip(costs.values(), costs))[:_BLENDED]
    _blend_with_neighbours([found[key] for _, key in leaders], costs)
    # A document that holds a rare literal gains up to 1, and scores are scaled back to 0..1.
    if most := max(map(attrgetter("exactness"), tops[1]), default=0.0):
        for key, cost in costs.items():
            costs[key] = (cost - (by_words[key].exactness if key in by_words else 0)) / (1 + most)
    head = []
    for cost, key in sorted(zip(costs.values(), costs))[:count]:
        sides = (by_words.get(key), keyword_weight), (by_meaning.get(key), 1 - keyword_weight)
        head.append(_fused(found[key], sides, cost))
    return head if len(head) == count else _followed_by(head, dense)[:count]


def _fused(
    candidate: Candidate, sides: Iterable[tuple[Candidate | None, float]], cost: float
) -> Candidate:
    """Passages are scored by their ranks. On a tie, that of the earlier side goes first."""
    scores: dict[int, float] = {}
    for side, weight in sides:
        if side and side.source is candidate.source:
            for rank, (passage, _) in enumerate(unpack(side.passages), 1):
                scores[passage] = scores.get(passage, 0.0) + weight / rank
    passages = sorted(scores.items(), key=itemgetter(1), reverse=True)[:MAX_PASSAGES]
    return _rescored(candidate, cost, pack(passages))


def _blend_with_neighbours(leaders: Ranking, costs: dict[bytes, float]) -> None:
    """Relevant documents resemble each other, so a lone high score is less to be trusted."""
    if len(leaders) < _BLENDED:
        return
    stored = read(leaders, lambda source, group: source.vectors(group))
    found = list(filter(None, stored))
    if len(found) < len(stored) or len(set(map(len, found))) > 1:
        return
    vectors = np.ndarray((len(found), len(found[0]) // 4), np.float32, b"".join(found))
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    vectors = vectors / (lengths[:, None] + np.float32(1e-30))
    own = np.array([costs[each.key] for each in leaders])
    similarity = vectors @ vectors.T
    rows = nearest = np.arange(len(own))
    around = np.zeros(len(own))
    # Each turn rules out the last one found, which at first is the document itself.
    for _ in range(_NEIGHBOURS):
        similarity[rows, nearest] = -np.inf
        nearest = similarity.argmax(1)
        around += own[nearest]
    blended = (1 - _NEIGHBOUR_WEIGHT) * own + _NEIGHBOUR_WEIGHT / _NEIGHBOURS * around
    costs.update(zip((each.key for each in leaders), blended.tolist()))
