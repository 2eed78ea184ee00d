"""The writer's upkeep of a shard: purge dead versions, and keep its segments few and fresh."""

import contextlib
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flowrt.store.arrays import MappedArrays, save_arrays
from flowrt.store.building import build_arrays
from flowrt.store.segment import Segment
from flowrt.store.shard import Shard
from flowrt.store.spool import Scratch
from flowrt.store.timeline import Mask, Numbers, Timeline

# Readers index rows in memory until this many have gathered and the writer saves a segment.
SEAL_SIZE = 8192
# This bounds the time that building one segment takes.
MAX_SEGMENT_SIZE = 65_536
# Segments are merged if that makes the largest this many times as large. A busy writer waits
# for more of them, so that it builds a row only twice.
BUSY_GROWTH, IDLE_GROWTH = 5.0, 1.5
# A segment is rebuilt once this share of its records has been purged.
STALE_SHARE = 0.2
_REMOVED_AT_ONCE = 65_536
_DAY_IN_MS = 86_400_000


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


def _set_bits(bits: NDArray[np.uint8]) -> Numbers:
    """Their places. Only the bytes that have any are unpacked."""
    used = np.flatnonzero(bits != 0)
    places = np.flatnonzero(np.unpackbits(bits[used]))
    return used[places // 8] * 8 + places % 8


def _is_stale(segment: Segment, garbage: Mask) -> bool:
    versions = segment.versions
    return bool(garbage[versions[versions < len(garbage)]].sum() > len(versions) * STALE_SHARE)


class Compactor:
    def __init__(self, shard: Shard, timeline: Timeline, alive: Callable[[], None]) -> None:
        self._shard, self._timeline, self._alive = shard, timeline, alive
        # The last position that has been weighed, and the size of the unsaved rows up to it.
        self._weighed = self._unsaved = 0
        self._building: Future[None] | None = None
        # An earlier writer may have ended between removing rows and rebuilding their segment.
        self._may_be_stale = True

    def seal(self, at_least: int, growth: float = IDLE_GROWTH) -> None:
        """Save the rows that no segment covers, if there are enough, and merge segments."""
        self.wait()
        self._weigh()
        for first, last in self._plan(at_least, growth):
            self._save(first, last)

    def start_sealing(self, at_least: int) -> None:
        """The same in a thread, while writes go on. They wait only if it falls a segment behind."""
        self._weigh()
        if self._building and not self._building.done() and self._unsaved < at_least:
            return
        self.wait()
        if ranges := self._plan(at_least, BUSY_GROWTH):
            builder = ThreadPoolExecutor(1, "flowrt-sealing")
            self._building = builder.submit(_save_apart, self._shard.folder, ranges)
            builder.shutdown(wait=False)

    def wait(self) -> None:
        """For the sealing that has been started. Raises what that raised."""
        building, self._building = self._building, None
        if building:
            building.result()

    def _weigh(self) -> None:
        shard = self._shard
        self._weighed = self._weighed or _covered(saved_segments(shard))
        self._unsaved += shard.size_after(self._weighed)
        self._weighed = shard.last_position()

    def _plan(self, at_least: int, growth: float) -> list[tuple[int, int]]:
        """The first and last position of each segment to build."""
        saved = saved_segments(self._shard)
        if self._unsaved >= at_least:
            saved.append(Saved("", _covered(saved) + 1, self._weighed, 0, self._unsaved))
            self._unsaved = 0
        while run := run_to_merge([each.size for each in saved], growth):
            size = sum(each.size for each in saved[run])
            saved[run] = [Saved("", saved[run][0].first, saved[run][-1].last, 0, size)]
        return [(each.first, each.last) for each in saved if not each.name]

    def purge(self) -> None:
        """Remove the versions that have become garbage since the last purge."""
        self.wait()
        if (garbage := self._timeline.garbage()) is None:
            return
        shard, bits = self._shard, np.packbits(garbage)
        noted = shard.purged()[: len(bits)].ljust(len(bits), b"\0")
        if bits.tobytes() == noted:
            return
        versions, positions = _set_bits(bits & ~np.frombuffer(noted, np.uint8)), []
        for start in range(0, len(versions), _REMOVED_AT_ONCE):
            self._alive()
            positions += shard.remove(versions[start : start + _REMOVED_AT_ONCE].tolist())
        self._rebuild_stale(positions, garbage)
        # Last, so that the next purge takes up one that was cut short.
        shard.note_purged(bits.tobytes())

    def _rebuild_stale(self, removed: Sequence[int], garbage: Mask) -> None:
        """Among the segments that held some positions, or at first among all."""
        saved = saved_segments(self._shard)
        touched = set(np.searchsorted([each.last for each in saved], removed).tolist())
        suspects = [each for at, each in enumerate(saved) if at in touched or self._may_be_stale]
        for each in suspects:
            segment = load_segment(self._shard, each)
            if segment is None or _is_stale(segment, garbage):
                self._save(each.first, each.last)
        self._may_be_stale = False

    def repair(self, verify: bool = False) -> list[Path]:
        """Rebuild the segments that do not load, and return their old paths."""
        self.wait()
        shard = self._shard
        broken = [each for each in saved_segments(shard) if not load_segment(shard, each, verify)]
        for saved in broken:
            self._save(saved.first, saved.last)
        return [shard.folder / saved.name for saved in broken]

    def _save(self, first: int, last: int) -> None:
        self._alive()
        _save_segment(self._shard, first, last)


def _covered(saved: Sequence[Saved]) -> int:
    return saved[-1].last if saved else 0


def _save_apart(folder: Path, ranges: Sequence[tuple[int, int]]) -> None:
    """With a connection of its own."""
    with contextlib.closing(Shard(folder, write=True)) as shard:
        # It waits only for this worker's own writes, and those have the pod's `timeout`.
        shard.db.rows(f"PRAGMA busy_timeout={_DAY_IN_MS}")
        for first, last in ranges:
            _save_segment(shard, first, last)


def _save_segment(shard: Shard, first: int, last: int) -> None:
    name = f"{first}-{last}-{uuid.uuid4().hex[:8]}.segment"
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
