"""The keyword index of a segment: for each term, its documents, counts and positions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flowrt.store.arrays import Arrays
from flowrt.store.timeline import Numbers

Terms = NDArray[np.uint64]


class Occurrences(NamedTuple):
    """The documents that have a word or phrase, how often, and where among all tokens it starts."""

    documents: NDArray[np.int32]
    counts: NDArray[np.float32]
    positions: NDArray[np.uint32]


_NOWHERE = Occurrences(np.zeros(0, np.int32), np.zeros(0, np.float32), np.zeros(0, np.uint32))


class Postings:
    def __init__(self, arrays: Arrays) -> None:
        self.terms = arrays["terms"]
        self.lengths, self._ends = arrays["document_lengths"], arrays["document_ends"]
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
            "document_ends": lengths.cumsum().astype(np.uint32),
            "posting_documents": documents[postings],
            "posting_counts": np.diff(postings, append=len(tokens)).astype(np.float32),
            "posting_starts": np.append(np.flatnonzero(new_term[postings]), len(postings)),
            "positions": positions.astype(np.uint32),
            "position_starts": np.append(np.flatnonzero(new_term), len(tokens)),
        }

    def find(self, phrases: Sequence[tuple[int, ...]]) -> list[Occurrences]:
        if not len(self.terms):
            return [_NOWHERE] * len(phrases)
        terms = np.array(list({term for phrase in phrases for term in phrase}), np.uint64)
        slots = self.terms.searchsorted(terms)
        present = self.terms.take(slots, mode="clip") == terms
        words = dict(zip(terms[present].tolist(), map(self._word, slots[present].tolist())))
        return [self._phrase([words.get(term, _NOWHERE) for term in each]) for each in phrases]

    def _word(self, slot: int) -> Occurrences:
        postings = slice(*self._posting_starts[slot : slot + 2].tolist())
        positions = slice(*self._position_starts[slot : slot + 2].tolist())
        return Occurrences(
            self._documents[postings], self._counts[postings], self._positions[positions]
        )

    def _phrase(self, words: list[Occurrences]) -> Occurrences:
        if len(words) == 1:
            return words[0]
        rarest, *others = sorted(range(len(words)), key=lambda n: len(words[n].positions))
        positions = words[rarest].positions
        starts = positions[positions >= rarest] - np.uint32(rarest)
        for offset in others:
            if not len(starts):
                return _NOWHERE
            positions, wanted = words[offset].positions, starts + np.uint32(offset)
            starts = starts[positions.take(positions.searchsorted(wanted), mode="clip") == wanted]
        owners = self._ends.searchsorted(starts, "right")
        within = starts + len(words) <= self._ends[owners]
        documents, counts = np.unique(owners[within], return_counts=True)
        return Occurrences(documents.astype(np.int32), counts.astype(np.float32), starts[within])
