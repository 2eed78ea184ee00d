"""A workspace is built in a hidden folder of its target, and moved up once it is whole."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import xxhash

from flowrt.errors import WorkspaceError
from flowrt.snapshots.archive import Snapshot
from flowrt.store import leases
from flowrt.store.database import sync
from flowrt.store.manifest import MANIFEST_FILE, STAGES
from flowrt.store.shard import SHARD_FILE
from flowrt.store.timeline import LEDGER_FILE
from flowrt.store.workspace import WriteLock

# Any step can be taken up after a crash.
_BUILDING, _BUILT, _MOVING = STAGES
_LOCK = "writer.lock"
# While this file is in the hidden folder, nothing else there can be trusted.
_UNSYNCED = "unsynced"
_NO_DATA = {_LOCK, "lost+found"}


@contextlib.contextmanager
def staged(target: Path, snapshot: Snapshot, job: str, replace: bool) -> Iterator[Path | None]:
    """The folder to build in, with what an earlier try left there; None if that try was done.

    `job` says what is made of the snapshot. Another job's result is never taken for this one's.
    """
    refuse_inside(target, snapshot.folder)
    building = target / f"{_BUILDING}-{snapshot.contents.id}"
    mark = xxhash.xxh3_64_hexdigest(f"{snapshot.contents.id} {job}".encode())
    built, moving = target / f"{_BUILT}-{mark}", target / f"{_MOVING}-{mark}"
    is_built = built.exists() or moving.exists()
    if not is_built:
        _check(target, building, replace)
    with contextlib.closing(WriteLock(target)):
        if is_built:
            yield None
        else:
            _check(target, building, replace)
            building.mkdir(exist_ok=True)
            if (building / _UNSYNCED).exists():
                _clear(building, keep=_UNSYNCED)
                sync(building)
                (building / _UNSYNCED).unlink()
            yield building
            building.rename(built)
            sync(target)
        if built.exists():
            (target / MANIFEST_FILE).unlink(missing_ok=True)
            _clear(target, keep=built.name)
            built.rename(moving)
            sync(target)
        _move_up(moving, target)


@contextlib.contextmanager
def all_or_nothing(building: Path) -> Iterator[None]:
    """Empties the folder for work that no later try may go on with."""
    (building / _UNSYNCED).touch()
    _clear(building, keep=_UNSYNCED)
    sync(building)
    yield
    (building / _UNSYNCED).unlink()
    sync(building)


def refuse_inside(target: Path, needed: Path | None) -> None:
    if needed and needed.resolve().is_relative_to(target.resolve()):
        raise WorkspaceError(
            f"{needed} is inside {target}, and would be deleted with all that it holds. Move it "
            "out, or name another workspace with -w."
        )


def _check(target: Path, building: Path, replace: bool) -> None:
    names = {each.name for each in target.glob("*")} - _NO_DATA - {building.name}
    if not names:
        return
    is_ours = all(name.startswith(STAGES) for name in names)
    is_workspace = MANIFEST_FILE in names and any(target.glob(f"*-0/{SHARD_FILE}"))
    if not (is_ours or LEDGER_FILE in names or is_workspace):
        raise WorkspaceError(f"{target} is neither empty nor a workspace. Name a new one with -w.")
    if not replace:
        raise WorkspaceError(
            f"{target} is not empty. Name a new workspace with -w, or pass --replace to "
            "delete all that it holds."
        )
    # This removes the leases of readers that have gone.
    leases.oldest_held(target)
    if any(not lease.suffix for lease in target.glob("readers/*")):
        raise WorkspaceError(
            f"{target} is being searched. Build a new workspace with -w, and switch to it with "
            "`flowrt cutover`."
        )


def _clear(folder: Path, keep: str = "") -> None:
    for each in folder.iterdir():
        if each.name not in {keep, *_NO_DATA}:
            if each.is_dir() and not each.is_symlink():
                shutil.rmtree(each)
            else:
                each.unlink()


def _move_up(folder: Path, target: Path) -> None:
    """With a ledger and no manifest, the target is refused by every other command."""
    (folder / _LOCK).unlink(missing_ok=True)
    for each in sorted(folder.iterdir(), key=lambda path: path.name != LEDGER_FILE):
        if each.name != MANIFEST_FILE:
            each.rename(target / each.name)
    sync(target)
    with contextlib.suppress(FileNotFoundError):
        (folder / MANIFEST_FILE).rename(target / MANIFEST_FILE)
    folder.rmdir()
    sync(target)
    sync(target.absolute().parent)
