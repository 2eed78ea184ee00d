"""The keyword index of a segment: for each term, its documents, counts and positions."""

import numpy as np
from numpy.typing import NDArray

from flowrt.store.arrays import Arrays
from flowrt.store.timeline import Numbers

Terms = NDArray[np.uint64]


class Postings:
    def __init__(self, arrays: Arrays) -> None:
        self.terms = arrays["terms"]
        self.lengths = arrays["document_lengths"]
        self._documents, self._counts = arrays["posting_documents"], arrays["posting_counts"]
        self._posting_starts = arrays["posting_starts"]
        self._positions, self._position_starts = arrays["positions"], arrays["position_starts"]

    @staticmethod
    def build(tokens: Terms, lengths: Numbers) -> Arrays:
        """`tokens` holds the terms of all documents in order, and `lengths` how many each has."""
        positions = np.argsort(tokens, kind="stable")
        ordered = tokens[positions]
        documents = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)[positions]
        new_term = np.ones(len(tokens), np.bool_)
        new_term[1:] = ordered[1:] != ordered[:-1]
        new_posting = new_term.copy()
        new_posting[1:] |= documents[1:] != documents[:-1]
        postings = np.flatnonzero(new_posting)
        return {
            "terms": ordered[new_term],
            "document_lengths": lengths.astype(np.float32),
            "posting_documents": documents[postings],
            "posting_counts": np.diff(postings, append=len(tokens)).astype(np.float32),
            "posting_starts": np.append(np.flatnonzero(new_term[postings]), len(postings)),
            "positions": positions.astype(np.uint32),
            "position_starts": np.append(np.flatnonzero(new_term), len(tokens)),
        }

    def find(self, terms: Terms) -> list[int]:
        """Each term's slot, or -1."""
        if not len(self.terms):
            return [-1] * len(terms)
        slots = self.terms.searchsorted(terms)
        found: list[int] = np.where(
            self.terms.take(slots, mode="clip") == terms, slots, -1
        ).tolist()
        return found

    def postings(self, slot: int) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """The documents that have a term, in order, and how often each has it."""
        start, end = self._posting_starts[slot : slot + 2] if slot >= 0 else (0, 0)
        return self._documents[start:end], self._counts[start:end]

    def positions(self, slot: int) -> NDArray[np.uint32]:
        """Where a term stands among all tokens of the segment, in order."""
        start, end = self._position_starts[slot : slot + 2] if slot >= 0 else (0, 0)
        return self._positions[start:end]
