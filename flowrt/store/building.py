"""Build a segment's arrays from a shard's rows, a block at a time.

Vectors and tokens pass through spools. Memory holds a few numbers for each row, the keys, and the
distinct values of the tags.
"""

import contextlib
import gc
from array import array
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from flowrt import codec
from flowrt.store.arrays import Strings, starts_of
from flowrt.store.codes import Codes
from flowrt.store.columns import Columns
from flowrt.store.postings import Postings, Terms
from flowrt.store.shard import CHUNK_BITS, RECORD_SIZE, Shard, chunk_range
from flowrt.store.spool import Rows, Scratch, Spool
from flowrt.store.timeline import Numbers

# With fewer vectors than this, or narrower ones, an exact scan is as quick as one of codes.
MIN_CODED_VECTORS, MIN_CODED_WIDTH = 1024, 64
_BLOCK_RECORDS, _BLOCK_BYTES = 1024, 1 << 19


@contextlib.contextmanager
def without_cycle_collection() -> Iterator[None]:
    """Rows by the thousand form no cycles, and the collector would walk them over and over."""
    # A thread that finds it off leaves it alone, or it might turn it off for good.
    if was_on := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def build_arrays(
    shard: Shard, first: int, last: int, scratch: Scratch, width: int = 0
) -> dict[str, Rows]:
    """With the vectors of `width`, which by default is the commonest."""
    with shard.db.transaction(write=False), without_cycle_collection():
        arrays = _of_records(shard, first, last)
        chunks = _Chunks(arrays["record_positions"], scratch)
        postings = Postings.build(chunks.tokens(shard, first, last), scratch)
    token_starts = starts_of(chunks.token_counts)
    lengths = np.diff(token_starts[arrays["chunk_starts"]])
    return {
        **arrays,
        "token_starts": token_starts,
        **chunks.vectors(width),
        **postings,
        "document_lengths": lengths.astype(np.float32),
        "document_ends": lengths.cumsum().astype(np.uint32),
    }


def _of_records(shard: Shard, first: int, last: int) -> dict[str, Any]:
    sql = f"""
        SELECT position, version, chunks, {RECORD_SIZE},
            CAST(collection || char(0) || id AS BLOB), tags
        FROM records WHERE position BETWEEN ? AND ?
    """
    numbers = [np.zeros((4, 0), np.int64)]
    keys: list[bytes] = []

    def tags() -> Iterator[list[dict[Any, Any]]]:
        cursor = shard.db.connection.execute(sql, (first, last))
        while rows := cursor.fetchmany(_BLOCK_RECORDS):
            *counts, joined, packed = zip(*rows)
            numbers.append(np.array(counts, np.int64))
            keys.extend(joined)
            # The header of a MessagePack list, so that one call decodes all.
            yield codec.loads(b"".join([b"\xdd", len(rows).to_bytes(4), *packed]))

    columns = Columns.build(each for block in tags() for each in block)
    positions, versions, chunk_counts, sizes = np.concatenate(numbers, axis=1)
    unsorted = np.array(keys, object)
    ordered = unsorted[order := unsorted.argsort(kind="stable")]
    # Dead versions share their key with a live one.
    is_new = np.ones(len(keys), np.bool_)
    is_new[1:] = ordered[1:] != ordered[:-1]
    ranks = np.empty(len(keys), np.int32)
    ranks[order] = is_new.cumsum() - 1
    return {
        "size": sizes.sum(keepdims=True),
        "record_positions": positions,
        "versions": versions,
        "chunk_starts": starts_of(chunk_counts),
        "key_ranks": ranks,
        **Strings.pack("keys", ordered[is_new].tolist()),
        **columns,
    }


class _Chunks:
    """One pass over the rows gives their tokens, and sets their vectors aside."""

    def __init__(self, positions: Numbers, scratch: Scratch) -> None:
        self._positions, self._scratch = positions, scratch
        self.token_counts = array("q")
        self._by_width: dict[int, tuple[Spool, array[int]]] = {}

    def tokens(self, shard: Shard, first: int, last: int) -> Iterator[tuple[Terms, Numbers]]:
        """Blocks of terms, and the document of each."""
        sql = "SELECT rowid, terms, vector FROM chunks WHERE rowid BETWEEN ? AND ?"
        rows, size = [], 0
        for row in shard.db.connection.execute(sql, chunk_range(first, last)):
            rows.append(row)
            size += len(row[1]) + len(row[2] or b"") + 64
            if size >= _BLOCK_BYTES:
                yield self._taken(rows)
                rows, size = [], 0
        if rows:
            yield self._taken(rows)

    def _taken(self, rows: list[Any]) -> tuple[Terms, Numbers]:
        rowids, terms, vectors = zip(*rows)
        by_width = defaultdict(list)
        for at, vector in enumerate(vectors):
            if vector:
                by_width[len(vector) // 4].append(at)
        for width, places in by_width.items():
            spool, owners = self._of_width(width)
            raw = b"".join(map(vectors.__getitem__, places))
            spool.extend(np.frombuffer(raw, np.float32).reshape(-1, width))
            owners.extend(map(rowids.__getitem__, places))
        counts = np.fromiter(map(len, terms), np.int64, len(terms)) // 8
        self.token_counts.frombytes(counts.tobytes())
        return np.frombuffer(b"".join(terms), "<u8"), self._owners(np.array(rowids)).repeat(counts)

    def _of_width(self, width: int) -> tuple[Spool, "array[int]"]:
        if width not in self._by_width:
            self._by_width[width] = self._scratch.spool(np.float32, width), array("q")
        return self._by_width[width]

    def _owners(self, rowids: Numbers) -> Numbers:
        return self._positions.searchsorted(rowids >> CHUNK_BITS)

    def vectors(self, width: int) -> dict[str, Rows]:
        widths = list(self._by_width)
        width = width or max(widths, key=lambda each: len(self._by_width[each][0]), default=0)
        others = np.array([each for each in widths if each != width], np.int64)
        vectors, found = self._of_width(width)
        owners = self._owners(rowids := np.array(found, np.int64))
        is_coded = len(vectors) >= MIN_CODED_VECTORS and width >= MIN_CODED_WIDTH
        return {
            "vectors": vectors,
            "vector_rowids": rowids,
            "vector_documents": owners,
            "vector_starts": starts_of(np.bincount(owners, minlength=len(self._positions))),
            **({"other_widths": others} if len(others) else {}),
            **(Codes.build(vectors) if is_coded else {}),
        }
