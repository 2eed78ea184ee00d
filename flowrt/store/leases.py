"""Readers say which commit they still need, so that the writer purges nothing under them.

A lease is a file that its reader keeps locked. The lock ends with the process, so a reader
that is killed holds nothing back.
"""

import contextlib
import fcntl
import os
import sys
import uuid
from pathlib import Path

NOTHING = sys.maxsize


class Lease:
    def __init__(self, workspace: Path) -> None:
        self._path = workspace / "readers" / uuid.uuid4().hex
        self._path.parent.mkdir(exist_ok=True)
        # It gets its real name only once it is locked, or it would pass for a dead reader's.
        draft = self._path.with_suffix(".new")
        self._file = os.open(draft, os.O_CREAT | os.O_RDWR, 0o666)
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self.hold(NOTHING)
        draft.rename(self._path)

    def hold(self, commit: int) -> None:
        os.pwrite(self._file, commit.to_bytes(8), 0)

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        os.close(self._file)


def oldest_held(workspace: Path) -> int:
    oldest = NOTHING
    for path in workspace.glob("readers/*"):
        if path.suffix:
            continue
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()
            except BlockingIOError:
                oldest = min(oldest, int.from_bytes(file.read(8)))
    return oldest
