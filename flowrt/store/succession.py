"""After a cut-over, a workspace keeps its data and names the one that stands in for it."""

import os
from pathlib import Path

from flowrt.errors import WorkspaceError

SUCCESSOR_FILE = "successor"


def successor_of(workspace: Path) -> Path | None:
    try:
        relative = os.fsdecode((workspace / SUCCESSOR_FILE).read_bytes()).removesuffix("\n")
    except (FileNotFoundError, NotADirectoryError):
        return None
    return (workspace / relative).resolve()


def current(workspace: Path) -> Path:
    """The workspace that a path stands for now."""
    passed = {workspace.resolve()}
    while successor := successor_of(workspace):
        if successor in passed or not successor.is_dir():
            raise WorkspaceError(
                f"{workspace} was cut over to {successor}, which is gone or leads back to it. "
                f"Name another workspace with -w, or remove {workspace / SUCCESSOR_FILE} to use "
                "the old data."
            )
        passed.add(workspace := successor)
    return workspace


def refuse_if_replaced(workspace: Path) -> None:
    """For a writer that got the lock only after a cut-over."""
    if successor := successor_of(workspace):
        raise WorkspaceError(f"{workspace} was just cut over to {successor}. Run this again.")
