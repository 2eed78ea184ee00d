"""A shard as it stands at one published commit."""

from collections.abc import Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from flowrt.document import Key
from flowrt.filters import Node
from flowrt.store.compaction import IDLE_GROWTH, Saved, load_segment, run_to_merge, saved_segments
from flowrt.store.segment import Segment, join_key
from flowrt.store.shard import Shard
from flowrt.store.timeline import Mask, Timeline

_CACHED_VIEWS = 2
# Queries wait while rows are indexed in memory, so no more than this many are indexed again.
_MAX_REBUILT = 4096


class Slice:
    """A segment, and which of its documents count."""

    def __init__(self, segment: Segment, mask: Mask) -> None:
        self.segment, self.mask = segment, mask
        self.documents = int(np.count_nonzero(mask))
        self.is_whole = self.documents == len(mask)

    @cached_property
    def tokens(self) -> int:
        return int(self.segment.postings.lengths.sum(where=self.mask, dtype=np.float64))

    @cached_property
    def vector_mask(self) -> Mask:
        segment = self.segment
        return self.mask if segment.has_one_vector_each else self.mask[segment.vector_documents]

    @cached_property
    def vectors(self) -> int:
        return int(np.count_nonzero(self.vector_mask))

    @cached_property
    def bitmap(self) -> NDArray[np.uint8] | None:
        return None if self.is_whole else np.packbits(self.vector_mask, bitorder="little")

    def under(self, key: Key) -> Mask:
        """The version of a key that counts, if it is here."""
        return self.among_keys(*self.segment.keys.span(join_key(key)))

    def among_keys(self, start: int, end: int) -> Mask:
        ranks = self.segment.key_ranks
        mask: Mask = self.mask & (ranks >= start) & (ranks < end)
        return mask


View = Sequence[Slice]


def narrowed(
    view: View, filters: Sequence[Node], collection: str | None = None, but: Key | None = None
) -> View:
    """The documents of a collection that pass every filter, except the one with the key `but`."""
    if not filters and collection is None and but is None:
        return view
    slices = []
    for each in view:
        segment, mask = each.segment, each.mask
        if collection is not None:
            mask = each.among_keys(*segment.keys.starting_with(join_key((collection, ""))))
        if but is not None:
            mask = mask & ~each.under(but)
        for node in filters:
            mask = mask & segment.columns.passing(node)
        slices.append(Slice(segment, mask))
    return [each for each in slices if each.documents]


class Views:
    """Saved segments are mapped from disk, and newer rows are indexed in memory."""

    def __init__(self, shard: Shard, timeline: Timeline) -> None:
        self._shard, self._timeline = shard, timeline
        self._saved: dict[Saved, Segment] = {}
        self._recent: list[Segment] = []
        self._views: dict[int, View] = {}
        # For a segment whose records have vectors of several widths, an index of each other width.
        self._twins: WeakKeyDictionary[Segment, dict[int, Segment]] = WeakKeyDictionary()

    def at(self, commit: int) -> View:
        if commit not in self._views:
            # A version is in the shard before it is published, so this covers the commit.
            segments = self._catch_up()
            if len(self._views) >= _CACHED_VIEWS:
                del self._views[next(iter(self._views))]
            slices = (Slice(s, self._timeline.is_live(s.versions, commit)) for s in segments)
            self._views[commit] = [each for each in slices if each.documents]
        return self._views[commit]

    def of_width(self, commit: int, width: int) -> View:
        """For a search by vector. It is `at(commit)` itself, unless there are other widths."""
        view, slices = self.at(commit), []
        if all(p.segment.width in (0, width) and not p.segment.other_widths for p in view):
            return view
        for part in view:
            segment = part.segment
            if segment.width == width:
                slices.append(part)
            elif width in segment.other_widths:
                twins = self._twins.setdefault(segment, {})
                if width not in twins:
                    twins[width] = Segment.build(self._shard, segment.first, segment.last, width)
                twin = twins[width]
                slices.append(Slice(twin, self._timeline.is_live(twin.versions, commit)))
        return slices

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
            sizes = [*(each.size for each in recent), shard.size_after(covered)]
            start = sum(sum(sizes[at:]) > _MAX_REBUILT for at in range(len(recent)))
            run = run_to_merge(sizes[start:], IDLE_GROWTH)
            kept = recent[: start + run.start] if run else recent
            first = recent[len(kept)].first if run else covered + 1
            recent = [*kept, Segment.build(shard, first, last)]
        self._recent = recent
        return [*self._saved.values(), *recent]
