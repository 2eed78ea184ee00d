"""An immutable index over a range of a shard's records. It is derived, so it can be rebuilt."""

from functools import cached_property

import numpy as np

from flowrt.store.arrays import Arrays, starts_of
from flowrt.store.postings import Postings
from flowrt.store.shard import CHUNK_BITS, Shard, chunk_range


class Segment:
    """Documents and chunks are numbered from 0 here, in the order of their rows."""

    def __init__(self, first: int, last: int, arrays: Arrays) -> None:
        self.first, self.last, self.arrays = first, last, arrays
        # Per document.
        self.positions = arrays["record_positions"]
        self.versions = arrays["versions"]
        self.chunk_starts = arrays["chunk_starts"]
        # Per chunk.
        self.token_starts = arrays["token_starts"]
        # Per vector.
        self.vectors = arrays["vectors"]
        self.vector_rowids = arrays["vector_rowids"]
        self.vector_documents = arrays["vector_documents"]

    @cached_property
    def postings(self) -> Postings:
        return Postings(self.arrays)

    @property
    def size(self) -> int:
        """A measure of the work to build it: its chunks, or its documents if there are more."""
        return max(len(self.versions), len(self.token_starts) - 1)

    @classmethod
    def build(cls, shard: Shard, first: int, last: int) -> "Segment":
        with shard.db.transaction(write=False):
            sql = "SELECT position, version, chunks FROM records WHERE position BETWEEN ? AND ?"
            records = np.array(shard.db.rows(sql, first, last), np.int64).reshape(-1, 3)
            tokens, vectors = bytearray(), bytearray()
            token_counts, rowids = [], []
            sql = "SELECT rowid, terms, vector FROM chunks WHERE rowid BETWEEN ? AND ?"
            for rowid, terms, vector in shard.db.stream(sql, *chunk_range(first, last)):
                tokens += terms
                token_counts.append(len(terms) // 8)
                if vector:
                    vectors += vector
                    rowids.append(rowid)
        positions, versions, chunk_counts = records.T.copy()
        chunk_starts, token_starts = starts_of(chunk_counts), starts_of(token_counts)
        vector_rowids = np.array(rowids, np.int64)
        width = len(vectors) // 4 // max(1, len(rowids))
        arrays: Arrays = {
            "record_positions": positions,
            "versions": versions,
            "chunk_starts": chunk_starts,
            "token_starts": token_starts,
            "vectors": np.frombuffer(vectors, np.float32).reshape(len(rowids), width),
            "vector_rowids": vector_rowids,
            "vector_documents": positions.searchsorted(vector_rowids >> CHUNK_BITS),
            **Postings.build(np.frombuffer(tokens, "<u8"), np.diff(token_starts[chunk_starts])),
        }
        return cls(first, last, arrays)
