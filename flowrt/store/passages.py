"""A document's best chunks, as a few bytes. Most candidates are cut, and are never unpacked."""

import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowrt.store.timeline import Numbers

MAX_PASSAGES = 3

# A chunk's id and its score.
Passage = tuple[int, float]

_PAIR = struct.Struct("<qd")
_PAIRS = np.dtype([("id", "<i8"), ("score", "<f8")])
_UNUSED = -1


def pack(passages: Iterable[Passage]) -> bytes:
    return b"".join([_PAIR.pack(*each) for each in passages])


def unpack(packed: bytes) -> list[Passage]:
    return [each for each in _PAIR.iter_unpack(packed) if each[0] != _UNUSED]


def first_id(packed: bytes, default: int) -> int:
    id: int = _PAIR.unpack_from(packed)[0] if packed else _UNUSED
    return default if id == _UNUSED else id


def best_of(counts: Numbers, ids: Numbers, scores: NDArray[Any], floor: float) -> Sequence[bytes]:
    """Each document has a run of `counts` chunks. Those at or under the floor are left out."""
    owners = np.arange(len(counts)).repeat(counts)
    order = np.lexsort((-scores, owners))
    places = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
    kept = (places < MAX_PASSAGES) & (scores[order] > floor)
    table = np.zeros((len(counts), MAX_PASSAGES), _PAIRS)
    table["id"] = _UNUSED
    cells, order = (owners[kept], places[kept]), order[kept]
    table["id"][cells], table["score"][cells] = ids[order], scores[order]
    return _rows(table)


def one_each(ids: Numbers, scores: NDArray[Any]) -> Sequence[bytes]:
    table = np.empty((len(ids), 1), _PAIRS)
    table["id"][:, 0], table["score"][:, 0] = ids, scores
    return _rows(table)


def _rows(table: NDArray[Any]) -> Sequence[bytes]:
    rows: list[bytes] = table.view(f"V{table.shape[1] * _PAIR.size}")[:, 0].tolist()
    return rows
