"""Waiting until some inputs may have changed."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import monotonic, sleep

from flowrt.errors import UsageError
from flowrt.sources.formats import RECORD_TYPES, type_of
from flowrt.sources.inputs import Input
from flowrt.sources.places import Feed, is_hidden

# Remote inputs and network mounts send no events, so they are looked at this often.
RESCAN_SECONDS = 60.0
_TURN_MILLISECONDS = 250


def rounds(inputs: Sequence[Input], workspace: Path) -> Iterator[frozenset[str]]:
    """Yields at once, and then whenever a sync is due. Changes during a sync are not missed.

    It gives the files that have changed, or none if the sync must look at everything.
    """
    import watchfiles

    if any(isinstance(each.place, Feed) for each in inputs):
        raise UsageError("--watch follows files and folders, not a pipe or an index")
    folders = {each.place.watched for each in inputs if each.place.watched}
    trees = tuple(f"{each.place.watched}/" for each in inputs if not each.place.is_single)
    files = {each.place.address for each in inputs if each.place.is_single}
    has_waves = any(each.spec.needs for each in inputs)

    def matters(change: object, path: str) -> bool:
        if Path(path).is_relative_to(workspace):
            return False
        below = (path.removeprefix(tree) for tree in trees if path.startswith(tree))
        return path in files or any(not any(map(is_hidden, each.split("/"))) for each in below)

    while True:
        watched = _identities(folders)
        events = watchfiles.watch(
            *watched,
            watch_filter=matters,
            rust_timeout=_TURN_MILLISECONDS,
            yield_on_timeout=True,
            recursive=bool(trees),
            ignore_permission_denied=True,
        )
        # The first turn only shows that the watch is in place.
        due = 0.0
        for changed in events if watched else iter(lambda: sleep(1), 0):
            paths = frozenset(path for _, path in changed or ())
            if monotonic() >= due or not all(map(_stands_alone, paths)) or (paths and has_waves):
                yield frozenset()
                due = monotonic() + RESCAN_SECONDS
            elif paths:
                yield paths
            if _identities(folders) != watched:
                # A folder that was replaced needs a new watch.
                break


def _stands_alone(path: str) -> bool:
    """A deletion is judged by all that remains, and a table's ids or tags bear on other files."""
    return os.path.isfile(path) and type_of(path) not in RECORD_TYPES


def _identities(folders: set[str]) -> dict[str, tuple[int, int]]:
    found = {}
    for folder in sorted(folders):
        try:
            status = os.stat(folder)
        except OSError:
            continue
        found[folder] = status.st_dev, status.st_ino
    return found
