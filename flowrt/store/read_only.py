"""Reading a workspace that this process cannot write to: a read-only mount, or another user's.

Such a reader can tell neither SQLite nor the writer what it reads. So it shares a lock on the
folder, which needs no write access, and every writer must hold that lock alone.
"""

import fcntl
import os
from pathlib import Path

from flowrt.errors import WorkspaceError
from flowrt.store import forks


class FolderLock:
    """Raises BlockingIOError if it is taken. It ends with the process, however that ends."""

    def __init__(self, folder: Path, mode: int) -> None:
        self._file: int | None = forks.keep_private(os.open(folder, os.O_RDONLY))
        try:
            fcntl.flock(self._file, mode | fcntl.LOCK_NB)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        if self._file is not None:
            os.close(forks.release(self._file))
            self._file = None


def freeze_unless_writable(folder: Path, entry: str) -> FolderLock | None:
    """Keep writers out of a folder, unless this process may write to it and to that entry."""
    if all(os.access(path, os.W_OK) for path in (folder, folder / entry) if path.exists()):
        return None
    try:
        return FolderLock(folder, fcntl.LOCK_SH)
    except BlockingIOError:
        raise WorkspaceError(
            f"a writer is using {folder}, and reading beside it needs write access there. "
            "Wait for it to finish, or search through its server."
        ) from None


def exclude_from(workspace: Path) -> FolderLock:
    """For a writer: no reader without write access is there, and none can come."""
    try:
        return FolderLock(workspace, fcntl.LOCK_EX)
    except BlockingIOError:
        raise WorkspaceError(
            f"a process that has no write access to {workspace} is reading it, and a write would "
            "falsify its results. Stop it, or give it write access and start it again."
        ) from None


def sqlite_mode(path: Path) -> str:
    """How to open a database in a frozen folder.

    `immutable` needs no file beside it, but would miss the commits that are still in a log.
    """
    try:
        has_log = path.with_name(f"{path.name}-wal").stat().st_size > 0
    except FileNotFoundError:
        has_log = False
    return "ro" if has_log else "ro&immutable=1"
