"""A stable sort of more rows than memory should hold, by a first column of 64-bit hashes."""

import contextlib
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from flowrt.store.spool import Scratch, blocks_of

Block = NDArray[np.uint64]

# This many rows are held at once.
BLOCK_ROWS = 1 << 16


def in_order(pieces: Iterable[Block], scratch: Scratch, byte: int = 7) -> Iterator[Block]:
    """Rows are dealt by one byte of their hash, until a pile is small or has only one hash."""
    blocks = _regrouped(pieces)
    if (first := next(blocks, None)) is None:
        return
    if len(first) < BLOCK_ROWS:
        yield _sorted(first)
        return
    with contextlib.closing(scratch.spool(np.uint64, first.shape[1])) as spool:
        some_hash, is_mixed, bounds = first[0, 0], False, []
        for block in chain([first], blocks):
            piles = block.view(np.uint8)[:, byte].copy()
            is_mixed = is_mixed or (block[:, 0] != some_hash).any()
            bounds.append(np.append(len(spool), np.bincount(piles, minlength=256)).cumsum())
            spool.extend(block.take(piles.argsort(kind="stable"), axis=0))
        if not is_mixed:
            yield from blocks_of(spool)
            return
        table, start = np.array(bounds), 0
        totals = table.sum(axis=0)
        while start < 256:
            end = max(start + 1, int(totals.searchsorted(totals[start] + BLOCK_ROWS)) - 1)
            runs = (spool[a:b] for a, b in table[:, [start, end]].tolist())
            yield from in_order(runs, scratch, byte - 1)
            start = end


def _regrouped(pieces: Iterable[Block]) -> Iterator[Block]:
    """Only the last block is short, and none is empty."""
    held: list[Block] = []
    room = BLOCK_ROWS
    for piece in pieces:
        while len(piece) >= room:
            yield np.concatenate([*held, piece[:room]])
            held, piece, room = [], piece[room:], BLOCK_ROWS
        held.append(piece)
        room -= len(piece)
    if room < BLOCK_ROWS:
        yield np.concatenate(held)


def _sorted(block: Block) -> Block:
    # Numpy sorts numbers several times as fast as it finds their order, so a row's number takes
    # the place of its hash's low bits. The second sort then has almost nothing to move.
    low = np.uint64(BLOCK_ROWS - 1)
    marked = block[:, 0] & ~low | np.arange(len(block), dtype=np.uint64)
    marked.sort()
    order = (marked & low).view(np.int64)
    ordered: Block = block.take(order[block[order, 0].argsort(kind="stable")], axis=0)
    return ordered
