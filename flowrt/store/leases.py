"""Readers say which commit they still need, so that the writer purges nothing under them.

A lease is a file that its reader keeps locked. The lock ends with the process, so a reader
that is killed holds nothing back. The commit is the file's length, which takes no room on a full
disk and cannot be read half-written. A reader that can make no file keeps writers out instead.
"""

import contextlib
import fcntl
import os
import sys
import uuid
from pathlib import Path

from flowrt.errors import WorkspaceError
from flowrt.store import forks, read_only
from flowrt.store.elsewhere import at_its_host

NOTHING = sys.maxsize
FOLDER = "readers"


class Lease:
    def __init__(self, workspace: Path) -> None:
        self._frozen = read_only.freeze_unless_writable(workspace, FOLDER)
        if self._frozen:
            return
        self._path = workspace / FOLDER / uuid.uuid4().hex
        # It gets its real name only once it is locked, or it would pass for a dead reader's.
        draft = self._path.with_suffix(".new")
        try:
            draft.parent.mkdir(exist_ok=True)
            self._file = forks.keep_private(os.open(draft, os.O_CREAT | os.O_RDWR, 0o666))
        except OSError as error:
            raise WorkspaceError(f"cannot write to {draft.parent}: {error.strerror}") from None
        fcntl.flock(self._file, fcntl.LOCK_EX)
        draft.rename(self._path)

    def hold(self, commit: int) -> None:
        if not self._frozen:
            os.ftruncate(self._file, 0 if commit == NOTHING else commit + 1)

    def close(self) -> None:
        if self._frozen:
            self._frozen.close()
        else:
            self._path.unlink(missing_ok=True)
            os.close(forks.release(self._file))


def oldest_held(workspace: Path) -> int:
    return _oldest_in(workspace / FOLDER)


@at_its_host
def _oldest_in(folder: Path) -> int:
    oldest = NOTHING
    for path in folder.glob("*"):
        if path.suffix:
            continue
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()
            except BlockingIOError:
                if length := os.fstat(file.fileno()).st_size:
                    oldest = min(oldest, length - 1)
    return oldest
