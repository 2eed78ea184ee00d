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
        self._folders = [context.workspace / f"{context.pod}-{n}" for n in range(context.shards)]
        self._timeline = timeline
        self.refresh()

    def refresh(self) -> None:
        """Call it before each batch, since another shard may have changed them."""
        path = self._folders[0] / WIDTHS_FILE
        widths, _, claimant = (path.read_text() if path.exists() else "").partition("\n")
        self.known, self._claimant = [int(each) for each in widths.split()], int(claimant or 0)
        self._is_held = False

    def admit(self, width: int, version: int, is_encoded: bool) -> bool:
        """Whether a new vector may be stored. One from the flow's encoder always may."""
        if self.known[-1:] == [width]:
            return True
        if self._is_held and not is_encoded:
            return False
        with (self._folders[0] / f"{WIDTHS_FILE}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.refresh()
            if self.known[-1:] != [width]:
                kept = self.known if self.are_held() else []
                if kept and not is_encoded:
                    return False
                self.known = [*(each for each in kept if each != width), width]
                self._claimant = version
                save_widths(self._folders[0], self.known, version)
        return True

    def are_held(self) -> bool:
        """Whether any shard has a vector that is live, or on its way to be."""
        if self.known and not self._is_held:
            commit = self._timeline.latest()
            settled, live = self._timeline.settled(commit), self._timeline.live_at(commit)
            self._is_held = self._claimant > settled
            for folder in self._folders:
                with contextlib.closing(Shard(folder)) as shard:
                    self._is_held = self._is_held or any(
                        version > settled or (version < len(live) and bool(live[version]))
                        for version in shard.versions_with_vectors()
                    )
        return self._is_held
