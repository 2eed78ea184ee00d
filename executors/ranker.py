"""Folds a query's dense and keyword matches into one ranked list of documents."""

import numpy as np

from flowrt import Document, Executor, Query
from flowrt.document import Key
from flowrt.merge import best_first
from flowrt.query import FUSION_DEPTH

# Among the best fused matches, each score is blended with that of its nearest neighbours.
_BLENDED, _NEIGHBOURS, _NEIGHBOUR_WEIGHT = 50, 5, 0.3


class Ranker(Executor):
    """One retriever's scores pass as they are. Two are scaled to 0..1 and averaged.

    Args:
        keyword_weight: The share of the keyword score in a hybrid score.
    """

    heavy = False

    def __init__(self, keyword_weight: float = 0.5) -> None:
        self.keyword_weight = keyword_weight

    def search(self, docs: list[Document]) -> None:
        for doc in docs:
            query = Query.of(doc)
            dense, keyword = _best_per_document(doc.chunks), doc.matches
            both = query.retrieval == "hybrid" and dense and keyword
            ranked = self._fuse(dense, keyword) if both else dense or keyword
            doc.matches = ranked[: query.end]
            for match in doc.matches:
                match.embedding = None
            for chunk in doc.chunks:
                chunk.matches = []

    def _fuse(self, dense: list[Document], keyword: list[Document]) -> list[Document]:
        floor = dense[:FUSION_DEPTH][-1].score
        fused: dict[Key, Document] = {}
        for matches, weight in ((dense, 1 - self.keyword_weight), (keyword, self.keyword_weight)):
            top = matches[:FUSION_DEPTH]
            # A list that ends early holds every match there is, so what it lacks scores 0.
            low = top[-1].score if len(top) == FUSION_DEPTH or matches is dense else 0.0
            span = top[0].score - low
            for match in top:
                share = weight * ((match.score - low) / span if span else 1.0)
                if first := fused.get(match.key):
                    first.score += share
                else:
                    match.score = share
                    fused[match.key] = match
        ranked = best_first(list(fused.values()))
        _blend_with_neighbours(ranked[:_BLENDED])
        # Deeper matches follow in dense order, with scores below 0.
        deeper = [match for match in dense[FUSION_DEPTH:] if match.key not in fused]
        for match in deeper:
            match.score -= floor + 1e-6
        return best_first(ranked) + deeper


def _best_per_document(chunks: list[Document]) -> list[Document]:
    if len(chunks) == 1:
        return chunks[0].matches
    best: dict[Key, Document] = {}
    for match in best_first([match for chunk in chunks for match in chunk.matches]):
        best.setdefault(match.key, match)
    return list(best.values())


def _blend_with_neighbours(matches: list[Document]) -> None:
    """Relevant documents resemble each other, so a lone high score is less to be trusted."""
    matches = [match for match in matches if match.embedding is not None]
    if len(matches) < _BLENDED:
        return
    vectors = np.array([match.embedding for match in matches])
    scores = np.array([match.score for match in matches])
    similarity = vectors @ vectors.T
    np.fill_diagonal(similarity, -np.inf)
    nearest = np.argsort(-similarity, axis=1, kind="stable")[:, :_NEIGHBOURS]
    blended = (1 - _NEIGHBOUR_WEIGHT) * scores + _NEIGHBOUR_WEIGHT * scores[nearest].mean(1)
    for match, score in zip(matches, blended.tolist()):
        match.score = score
