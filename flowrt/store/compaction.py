"""The writer's upkeep of a shard: purge dead versions, and keep its segments few and fresh."""

import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flowrt.store.arrays import MappedArrays, save_arrays
from flowrt.store.building import build_arrays
from flowrt.store.segment import Segment
from flowrt.store.shard import Shard
from flowrt.store.spool import Scratch
from flowrt.store.timeline import Timeline

# Readers index rows in memory until this many have gathered and the writer saves a segment.
SEAL_SIZE = 8192
# This bounds the time that building one segment takes.
MAX_SEGMENT_SIZE = 65_536
# Segments are merged if that makes the largest this many times as large. A busy writer waits
# for more of them, so that it builds a row only twice.
BUSY_GROWTH, IDLE_GROWTH = 5.0, 1.5
# A segment is rebuilt once this share of its records has been purged.
STALE_SHARE = 0.2


class Saved(NamedTuple):
    name: str
    first: int
    last: int
    records: int
    size: int


def saved_segments(shard: Shard) -> list[Saved]:
    return [Saved(*row) for row in shard.db.rows("SELECT * FROM segments ORDER BY first")]


def load_segment(shard: Shard, saved: Saved, verify: bool = False) -> Segment | None:
    """None if its file is missing or damaged."""
    try:
        return Segment(saved.first, saved.last, MappedArrays(shard.folder / saved.name, verify))
    except (OSError, ValueError, KeyError):
        return None


def run_to_merge(sizes: Sequence[int], growth: float) -> slice | None:
    """The first of the runs of neighbours that are worth merging, made as long as it can be."""
    for start in range(len(sizes)):
        total = largest = 0
        found = None
        for end, size in enumerate(sizes[start:], start + 1):
            total, largest = total + size, max(largest, size)
            if total > MAX_SEGMENT_SIZE:
                break
            if end - start > 1 and total >= growth * largest:
                found = slice(start, end)
        if found:
            return found
    return None


class Compactor:
    def __init__(self, shard: Shard, timeline: Timeline, alive: Callable[[], None]) -> None:
        self._shard, self._timeline, self._alive = shard, timeline, alive
        # The last position that has been weighed, and the size of the unsaved rows up to it.
        self._weighed = self._unsaved = 0
        # The rows as of the last purge, by position, so that the next reads only those added.
        self._versions = self._positions = np.zeros(0, np.int64)

    def seal(self, at_least: int, growth: float = IDLE_GROWTH) -> None:
        """Save the rows that no segment covers, if there are enough, and merge segments."""
        shard = self._shard
        saved = saved_segments(shard)
        covered = saved[-1].last if saved else 0
        self._unsaved += shard.size_after(max(covered, self._weighed))
        self._weighed = shard.last_position()
        if self._unsaved >= at_least:
            saved.append(Saved("", covered + 1, self._weighed, 0, self._unsaved))
        while run := run_to_merge([each.size for each in saved], growth):
            size = sum(each.size for each in saved[run])
            saved[run] = [Saved("", saved[run][0].first, saved[run][-1].last, 0, size)]
        for each in saved:
            if not each.name:
                self._save(each.first, each.last)
        if self._unsaved >= at_least:
            self._unsaved = 0

    def purge(self) -> None:
        versions, positions = self._shard.versions(after=int(self._positions[-1:].sum()))
        order = np.argsort(positions, kind="stable")
        versions = np.concatenate([self._versions, versions[order]])
        positions = np.concatenate([self._positions, positions[order]])
        garbage = self._timeline.is_garbage(versions)
        if garbage.any():
            self._shard.remove(positions[garbage].tolist())
            versions, positions = versions[~garbage], positions[~garbage]
        self._versions, self._positions = versions, positions
        for saved in saved_segments(self._shard):
            start, end = np.searchsorted(positions, [saved.first, saved.last + 1])
            if end - start < saved.records * (1 - STALE_SHARE):
                self._save(saved.first, saved.last)

    def repair(self, verify: bool = False) -> list[Path]:
        """Rebuild the segments that do not load, and return their old paths."""
        shard = self._shard
        broken = [each for each in saved_segments(shard) if not load_segment(shard, each, verify)]
        for saved in broken:
            self._save(saved.first, saved.last)
        return [shard.folder / saved.name for saved in broken]

    def _save(self, first: int, last: int) -> None:
        self._alive()
        shard, name = self._shard, f"{first}-{last}-{uuid.uuid4().hex[:8]}.segment"
        with Scratch(shard.folder) as scratch:
            arrays = build_arrays(shard, first, last, scratch)
            if records := len(arrays["versions"]):
                save_arrays(shard.folder / name, arrays)
            size = int(arrays["size"][:][0])
        with shard.db.transaction() as db:
            db.execute("DELETE FROM segments WHERE first BETWEEN ? AND ?", (first, last))
            if records:
                row = Saved(name, first, last, records, size)
                db.execute("INSERT INTO segments VALUES (?,?,?,?,?)", row)
        # A reader that has a file mapped keeps it until it lets go.
        current = {saved.name for saved in saved_segments(shard)}
        for path in shard.folder.glob("*.segment"):
            if path.name not in current:
                path.unlink()
