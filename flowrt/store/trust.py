"""Whose word a workspace's or a snapshot's files are."""

import os
from pathlib import Path


def is_trusted(user: int | None) -> bool:
    return user in (None, 0, os.geteuid())


def other_owner(path: Path) -> int | None:
    """The user who owns a file or the link to it, unless that is this one or root."""
    owners = (path.lstat().st_uid, path.stat().st_uid) if path.exists() else ()
    return next((user for user in owners if not is_trusted(user)), None)
