"""The keyword index of a segment: for each term, its documents, counts and positions."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowrt.store.arrays import Arrays, read_span
from flowrt.store.sorting import Block, in_order
from flowrt.store.spool import Rows, Scratch
from flowrt.store.timeline import Mask, Numbers

Terms = NDArray[np.uint64]
Positions = NDArray[np.uint32]


class Occurrences:
    """The documents that have a word or phrase, how often, and where among all tokens it starts."""

    def __init__(
        self, documents: NDArray[np.int32], counts: NDArray[np.float32], positions: Positions
    ) -> None:
        self.documents, self.counts, self.positions = documents, counts, positions
        self.holders = len(documents)


class _Word(Occurrences):
    """Each list is read if it is needed, and not mapped, so that none stays in memory."""

    def __init__(self, arrays: Arrays, postings: Sequence[int], places: Sequence[int]) -> None:
        self._arrays, self._postings, self._places = arrays, postings, places
        self.holders = postings[1] - postings[0]

    @cached_property
    def documents(self) -> NDArray[np.int32]:  # type: ignore[override]
        return read_span(self._arrays, "posting_documents", *self._postings)

    @cached_property
    def counts(self) -> NDArray[np.float32]:  # type: ignore[override]
        return read_span(self._arrays, "posting_counts", *self._postings)

    @cached_property
    def positions(self) -> Positions:  # type: ignore[override]
        return read_span(self._arrays, "positions", *self._places)


_NOWHERE = Occurrences(np.zeros(0, np.int32), np.zeros(0, np.float32), np.zeros(0, np.uint32))
_START_AND_END = np.arange(2)
_BUILT = {
    "terms": np.uint64,
    "posting_documents": np.int32,
    "posting_counts": np.float32,
    "posting_starts": np.int64,
    "positions": np.uint32,
    "position_starts": np.int64,
}


def _numbered(tokens: Iterable[tuple[Terms, Numbers]]) -> Iterator[Block]:
    """A row is a term, then its position and its document in 32 bits each."""
    done = 0
    for terms, documents in tokens:
        rows = np.empty((len(terms), 2), np.uint64)
        rows[:, 0] = terms
        rows[:, 1] = documents << 32 | np.arange(done, done := done + len(terms))
        yield rows


def _changes(values: NDArray[Any], before: NDArray[Any]) -> Mask:
    """Which values differ from the one before."""
    changes = np.empty(len(values), np.bool_)
    changes[0] = values[0] not in before
    np.not_equal(values[1:], values[:-1], out=changes[1:])
    return changes


class Postings:
    def __init__(self, arrays: Arrays) -> None:
        self._arrays, self.terms = arrays, arrays["terms"]
        self.lengths, self._ends = arrays["document_lengths"], arrays["document_ends"]
        self._posting_starts = arrays["posting_starts"]
        self._position_starts = arrays["position_starts"]

    @staticmethod
    def build(tokens: Iterable[tuple[Terms, Numbers]], scratch: Scratch) -> dict[str, Rows]:
        """`tokens` gives the terms of all documents in order, and the document of each."""
        made = {name: scratch.spool(kind) for name, kind in _BUILT.items()}
        terms, documents, counts, posting_starts, positions, position_starts = made.values()
        # A term or a posting may go on in the next block.
        before, open_start = np.zeros((0, 2), np.uint64), np.zeros(0, np.int64)
        for block in in_order(_numbered(tokens), scratch):
            hashes, owners, places = block[:, 0], block.view("<i4")[:, 3], block.view("<u4")[:, 2]
            new_term = _changes(hashes, before[:, 0])
            postings = np.flatnonzero(new_term | _changes(owners, before.view("<i4")[:, 3]))
            firsts = np.flatnonzero(new_term[postings])
            starts = np.concatenate([open_start, postings + len(positions)])
            terms.extend(hashes[postings[firsts]])
            posting_starts.extend(firsts + len(documents))
            position_starts.extend(postings[firsts] + len(positions))
            documents.extend(owners[postings])
            counts.extend(np.diff(starts))
            positions.extend(places)
            before, open_start = block[-1:], starts[-1:]
        counts.extend(len(positions) - open_start)
        posting_starts.extend([len(documents)])
        position_starts.extend([len(positions)])
        return {**made}

    def find(self, phrases: Sequence[tuple[int, ...]]) -> list[Occurrences]:
        if not len(self.terms):
            return [_NOWHERE] * len(phrases)
        terms = np.array(list({term for phrase in phrases for term in phrase}), np.uint64)
        slots = self.terms.searchsorted(terms)
        present = self.terms.take(slots, mode="clip") == terms
        edges = slots[present, None] + _START_AND_END
        spans = self._posting_starts[edges].tolist(), self._position_starts[edges].tolist()
        words = dict(zip(terms[present].tolist(), map(_Word, repeat(self._arrays), *spans)))
        return [self._phrase([words.get(term, _NOWHERE) for term in each]) for each in phrases]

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
