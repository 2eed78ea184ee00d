"""A shard as it stands at one published commit."""

from typing import NamedTuple

from flowrt.store.compaction import (
    Saved,
    load_segment,
    saved_segments,
    segments_to_absorb,
    size_after,
)
from flowrt.store.segment import Segment
from flowrt.store.shard import Shard
from flowrt.store.timeline import Mask, Timeline

_CACHED_VIEWS = 2


class Slice(NamedTuple):
    """A segment, and which of its documents count."""

    segment: Segment
    mask: Mask


class Views:
    """Saved segments are mapped from disk, and newer rows are indexed in memory."""

    def __init__(self, shard: Shard, timeline: Timeline) -> None:
        self._shard, self._timeline = shard, timeline
        self._saved: dict[Saved, Segment] = {}
        self._recent: list[Segment] = []
        self._views: dict[int, list[Slice]] = {}

    def at(self, commit: int) -> list[Slice]:
        if commit not in self._views:
            # A version is in the shard before it is published, so this covers the commit.
            segments = self._catch_up()
            if len(self._views) >= _CACHED_VIEWS:
                del self._views[next(iter(self._views))]
            slices = (Slice(s, self._timeline.is_live(s.versions, commit)) for s in segments)
            self._views[commit] = [each for each in slices if each.mask.any()]
        return self._views[commit]

    def _catch_up(self) -> list[Segment]:
        shard = self._shard
        self._saved = {
            saved: self._saved.get(saved)
            or load_segment(shard, saved)
            or Segment.build(shard, saved.first, saved.last)
            for saved in saved_segments(shard)
        }
        covered = max((saved.last for saved in self._saved), default=0)
        recent = self._recent if self._recent and self._recent[0].first == covered + 1 else []
        covered = recent[-1].last if recent else covered
        if (last := shard.last_position()) > covered:
            count = segments_to_absorb([each.size for each in recent], size_after(shard, covered))
            first = recent[-count].first if count else covered + 1
            recent = [*recent[: len(recent) - count], Segment.build(shard, first, last)]
        self._recent = recent
        return [*self._saved.values(), *recent]
