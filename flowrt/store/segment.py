"""An immutable index over a range of a shard's records. It is derived, so it can be rebuilt."""

import contextlib
import gc
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowrt import codec
from flowrt.document import Key, Vector
from flowrt.store.arrays import Arrays, MappedArrays, Strings, starts_of
from flowrt.store.codes import Codes
from flowrt.store.columns import Columns
from flowrt.store.postings import Postings
from flowrt.store.shard import CHUNK_BITS, RECORD_SIZE, Shard, chunk_range
from flowrt.store.timeline import Numbers

# With fewer vectors than this, or narrower ones, an exact scan is as quick as one of codes.
MIN_CODED_VECTORS, MIN_CODED_WIDTH = 1024, 64


@contextlib.contextmanager
def without_cycle_collection() -> Iterator[None]:
    """Rows by the thousand form no cycles, and the collector would walk them over and over."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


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
        arrays = self.arrays
        if isinstance(arrays, MappedArrays):
            return Codes(arrays, arrays.read("codes", [0], [len(self.vectors)]))
        return Codes(arrays, arrays["codes"])

    @cached_property
    def has_one_vector_each(self) -> bool:
        return bool((np.diff(self.vector_starts) == 1).all())

    def keys_of(self, documents: NDArray[Any]) -> list[bytes]:
        return self.keys.take(self.key_ranks[documents].tolist())

    def read_vectors(self, rows: Numbers) -> Vector:
        """Without making them resident, if there are codes to scan in their place."""
        if self.has_codes and isinstance(self.arrays, MappedArrays):
            return self.arrays.read("vectors", rows.tolist(), [1] * len(rows))
        vectors: Vector = self.vectors[rows]
        return vectors

    @classmethod
    def build(cls, shard: Shard, first: int, last: int, width: int = 0) -> "Segment":
        """With the vectors of `width`, which by default is the commonest."""
        with shard.db.transaction(write=False), without_cycle_collection():
            arrays = _of_records(shard, first, last)
            arrays |= _of_chunks(shard, first, last, arrays, width)
        return cls(first, last, arrays)


def _of_records(shard: Shard, first: int, last: int) -> Arrays:
    sql = f"""
        SELECT position, version, chunks, {RECORD_SIZE},
            CAST(collection || char(0) || id AS BLOB), tags
        FROM records WHERE position BETWEEN ? AND ?
    """
    rows = shard.db.rows(sql, first, last)
    *numbers, keys, tags = ([row[n] for row in rows] for n in range(6))
    positions, versions, chunk_counts, sizes = np.array(numbers, np.int64)
    # Dead versions share their key with a live one.
    distinct = list(dict.fromkeys(sorted(keys)))
    ranks = dict(zip(distinct, range(len(distinct))))
    # The header of a MessagePack list, so that one call decodes all.
    header = b"\xdd" + len(tags).to_bytes(4)
    return {
        "size": sizes.sum(keepdims=True),
        "record_positions": positions,
        "versions": versions,
        "chunk_starts": starts_of(chunk_counts),
        "key_ranks": np.fromiter(map(ranks.__getitem__, keys), np.int32, len(keys)),
        **Strings.pack("keys", distinct),
        **Columns.build(codec.loads(header + b"".join(tags))),
    }


def _of_chunks(shard: Shard, first: int, last: int, records: Arrays, width: int) -> Arrays:
    tokens, token_counts = bytearray(), []
    by_width: dict[int, tuple[bytearray, list[int]]] = defaultdict(lambda: (bytearray(), []))
    sql = "SELECT rowid, terms, vector FROM chunks WHERE rowid BETWEEN ? AND ?"
    for rowid, terms, vector in shard.db.stream(sql, *chunk_range(first, last)):
        tokens += terms
        token_counts.append(len(terms) // 8)
        if vector:
            raw, rowids = by_width[len(vector) // 4]
            raw += vector
            rowids.append(rowid)
    width = width or max(by_width, key=lambda each: len(by_width[each][1]), default=0)
    raw, rowids = by_width.pop(width, (bytearray(), []))
    token_starts, vector_rowids = starts_of(token_counts), np.array(rowids, np.int64)
    vectors = np.frombuffer(raw, np.float32).reshape(len(rowids), width)
    positions = records["record_positions"]
    owners = positions.searchsorted(vector_rowids >> CHUNK_BITS)
    lengths = np.diff(token_starts[records["chunk_starts"]])
    is_coded = len(vectors) >= MIN_CODED_VECTORS and width >= MIN_CODED_WIDTH
    return {
        "token_starts": token_starts,
        "vectors": vectors,
        "vector_rowids": vector_rowids,
        "vector_documents": owners,
        "vector_starts": starts_of(np.bincount(owners, minlength=len(positions))),
        **({"other_widths": np.array(list(by_width), np.int64)} if by_width else {}),
        **(Codes.build(vectors) if is_coded else {}),
        **Postings.build(np.frombuffer(tokens, "<u8"), lengths),
    }
