"""The writer's upkeep of a shard: purge dead versions, and keep its segments few and fresh."""

import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from flowrt.store.arrays import load_arrays, save_arrays
from flowrt.store.segment import Segment
from flowrt.store.shard import Shard
from flowrt.store.timeline import Timeline

# Readers index rows in memory until this many have gathered and the writer saves a segment.
SEAL_SIZE = 8192
# This bounds the time and memory that building one segment takes.
MAX_SEGMENT_SIZE = 131_072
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
        return Segment(saved.first, saved.last, load_arrays(shard.folder / saved.name, verify))
    except (OSError, ValueError, KeyError):
        return None


def segments_to_absorb(sizes: Sequence[int], new_size: int) -> int:
    """How many of the last segments to rebuild with new rows. Sizes then fall geometrically."""
    count = 0
    for size in reversed(sizes):
        if size > 2 * new_size or size + new_size > MAX_SEGMENT_SIZE:
            break
        count, new_size = count + 1, new_size + size
    return count


def size_after(shard: Shard, position: int) -> int:
    sql = "SELECT total(max(chunks, 1)) FROM records WHERE position > ?"
    return int(shard.db.value(sql, position))


class Compactor:
    def __init__(self, shard: Shard, timeline: Timeline, alive: Callable[[], None]) -> None:
        self._shard, self._timeline, self._alive = shard, timeline, alive

    def seal(self, at_least: int) -> None:
        """Save the rows that no segment covers, if there are enough."""
        saved = saved_segments(self._shard)
        covered = saved[-1].last if saved else 0
        if (size := size_after(self._shard, covered)) >= at_least:
            count = segments_to_absorb([each.size for each in saved], size)
            first = saved[-count].first if count else covered + 1
            self._save(first, self._shard.last_position())

    def purge(self) -> None:
        versions, positions = self._shard.versions()
        garbage = self._timeline.is_garbage(versions)
        if garbage.any():
            self._shard.remove(positions[garbage].tolist())
        kept = positions[~garbage]
        for saved in saved_segments(self._shard):
            left = ((kept >= saved.first) & (kept <= saved.last)).sum()
            if left < saved.records * (1 - STALE_SHARE):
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
        segment = Segment.build(shard, first, last)
        if records := len(segment.versions):
            save_arrays(shard.folder / name, segment.arrays)
        with shard.db.transaction() as db:
            db.execute("DELETE FROM segments WHERE first BETWEEN ? AND ?", (first, last))
            if records:
                row = Saved(name, first, last, records, segment.size)
                db.execute("INSERT INTO segments VALUES (?,?,?,?,?)", row)
        # A reader that has a file mapped keeps it until it lets go.
        current = {saved.name for saved in saved_segments(shard)}
        for path in shard.folder.glob("*.segment"):
            if path.name not in current:
                path.unlink()
