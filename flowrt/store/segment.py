"""An immutable index over a range of a shard's records. It is derived, so it can be rebuilt."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowrt.document import Key, Vector
from flowrt.store.arrays import Arrays, MappedArrays, Strings, read_span
from flowrt.store.building import build_arrays
from flowrt.store.codes import Codes
from flowrt.store.columns import Columns
from flowrt.store.postings import Postings
from flowrt.store.shard import Shard
from flowrt.store.spool import Scratch
from flowrt.store.timeline import Numbers


def join_key(key: Key) -> bytes:
    """Joined keys sort as keys do."""
    return f"{key[0]}\0{key[1]}".encode()


def split_key(joined: bytes) -> Key:
    collection, _, id = joined.decode().partition("\0")
    return collection, id


class Segment:
    """Documents and chunks are numbered from 0 here, in the order of their rows."""

    def __init__(self, first: int, last: int, arrays: Arrays) -> None:
        self.first, self.last, self.arrays = first, last, arrays
        self.size = int(arrays["size"][0])
        self.keys = Strings.of(arrays, "keys")
        # Per document.
        self.positions = arrays["record_positions"]
        self.versions = arrays["versions"]
        self.key_ranks = arrays["key_ranks"]
        self.chunk_starts = arrays["chunk_starts"]
        self.vector_starts = arrays["vector_starts"]
        # Per chunk.
        self.token_starts = arrays["token_starts"]
        # Per vector.
        self.vectors = arrays["vectors"]
        self.vector_rowids = arrays["vector_rowids"]
        self.vector_documents = arrays["vector_documents"]
        # It indexes the vectors of one width, and names any others that its records have.
        self.width = int(self.vectors.shape[1])
        self.other_widths: list[int] = list(arrays.get("other_widths", ()))
        self.has_codes = "codes" in arrays

    @cached_property
    def postings(self) -> Postings:
        return Postings(self.arrays)

    @cached_property
    def columns(self) -> Columns:
        return Columns(self.arrays, len(self.versions))

    @cached_property
    def codes(self) -> Codes:
        return Codes(self.arrays, read_span(self.arrays, "codes", 0, len(self.vectors)))

    @cached_property
    def has_one_vector_each(self) -> bool:
        return bool((np.diff(self.vector_starts) == 1).all())

    def keys_of(self, documents: NDArray[Any]) -> list[bytes]:
        return self.keys.take(self.key_ranks[documents])

    def read_vectors(self, rows: Numbers, resident: bool) -> Vector:
        """They need not stay in memory if there are codes to scan in their place."""
        if not resident and self.has_codes and isinstance(self.arrays, MappedArrays):
            return self.arrays.read("vectors", rows.tolist(), 1)
        vectors: Vector = self.vectors.take(rows, 0)
        return vectors

    @classmethod
    def build(cls, shard: Shard, first: int, last: int, width: int = 0) -> "Segment":
        """In memory, with the vectors of `width`, which by default is the commonest."""
        with Scratch() as scratch:
            built = build_arrays(shard, first, last, scratch, width)
            return cls(first, last, {name: rows[:] for name, rows in built.items()})
