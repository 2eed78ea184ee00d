"""The widths of vector that a store has taken, agreed between its shards in one small file.

A store has one width. Only if documents brought another before the flow's encoder made its first
vector does it have both, and a query then meets the vectors of its own width.
"""

import contextlib
import fcntl
from collections.abc import Sequence
from pathlib import Path

from flowrt.executor import Context
from flowrt.store.database import sync
from flowrt.store.elsewhere import at_its_host
from flowrt.store.shard import Shard
from flowrt.store.timeline import Timeline

WIDTHS_FILE = "dimensions"


def save_widths(folder: Path, widths: Sequence[int], claimant: int = 0) -> None:
    """The last width is the one for new vectors. `claimant` is the version that set it."""
    draft = folder / f"{WIDTHS_FILE}.new"
    draft.write_text(f"{' '.join(map(str, widths))}\n{claimant}")
    sync(draft)
    draft.replace(folder / WIDTHS_FILE)
    sync(folder)


class Widths:
    def __init__(self, context: Context, timeline: Timeline) -> None:
        self._first, self._shards = context.workspace / f"{context.pod}-0", context.shards
        self._timeline = timeline
        self.refresh()

    def refresh(self) -> None:
        """Call it before each batch, since another shard may have changed them."""
        self.known, self._claimant = _load(self._first)
        self._is_held = False

    def admit(self, width: int, version: int, is_encoded: bool) -> bool:
        """Whether a new vector may be stored. One from the flow's encoder always may."""
        if self.known[-1:] == [width]:
            return True
        if self._is_held and not is_encoded:
            return False
        self.known, self._claimant = _claim(self._first, self._shards, width, version, is_encoded)
        self._is_held = self.known[-1] != width or len(self.known) > 1
        return self.known[-1] == width

    def are_held(self) -> bool:
        """Whether any shard has a vector that is live, or on its way to be."""
        if self.known and not self._is_held:
            self._is_held = _are_held(self._first, self._shards, self._timeline, self._claimant)
        return self._is_held


@at_its_host
def _load(first: Path) -> tuple[list[int], int]:
    path = first / WIDTHS_FILE
    widths, _, claimant = (path.read_text() if path.exists() else "").partition("\n")
    return [int(each) for each in widths.split()], int(claimant or 0)


@at_its_host
def _claim(
    first: Path, shards: int, width: int, version: int, is_encoded: bool
) -> tuple[list[int], int]:
    """Make a width the one for new vectors, if it may be. Returns what holds afterwards."""
    with (first / f"{WIDTHS_FILE}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        known, claimant = _load(first)
        if known[-1:] != [width]:
            with contextlib.closing(Timeline(first.parent)) as timeline:
                kept = known if known and _are_held(first, shards, timeline, claimant) else []
            if is_encoded or not kept:
                save_widths(first, [*(each for each in kept if each != width), width], version)
        return _load(first)


def _are_held(first: Path, shards: int, timeline: Timeline, claimant: int) -> bool:
    commit = timeline.latest()
    folders = (first.with_name(f"{first.name.removesuffix('0')}{n}") for n in range(shards))
    return claimant > timeline.settled(commit) or any(_has_vector(f, commit) for f in folders)


@at_its_host
def _has_vector(folder: Path, commit: int) -> bool:
    with (
        contextlib.closing(Timeline(folder.parent)) as timeline,
        contextlib.closing(Shard(folder)) as shard,
    ):
        settled, live = timeline.settled(commit), timeline.live_at(commit)
        return any(
            version > settled or (version < len(live) and bool(live[version]))
            for version in shard.versions_with_vectors()
        )
