"""Opening a workspace: the writer's lock, and whether a flow fits what is stored."""

import contextlib
import fcntl
import os
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from flowrt.errors import RunError, WorkspaceError
from flowrt.store import forks, leases, read_only, soundness
from flowrt.store.database import RESTORE, sync
from flowrt.store.elsewhere import at_its_host
from flowrt.store.ledger import Ledger
from flowrt.store.manifest import MANIFEST_FILE, Identity, Manifest, StoreEntry, spell
from flowrt.store.shard import Shard
from flowrt.store.timeline import LEDGER_FILE

_CREATING = "creating"


def _remedy(workspace: Path, wanted: Manifest) -> str:
    """The commands that build a new workspace beside this one, and switch to it."""
    ends = ("", "-snapshot", "-new")
    old, snapshot, new = (os.path.relpath(workspace) + end for end in ends)
    settings = [word for pair in wanted.variables.items() for word in ("--set", "=".join(pair))]
    settings += [word for name in wanted.withheld for word in ("--set", f"{name}=...")]
    settings += ["--ray", wanted.pins.ray] if wanted.pins else []
    commands = (
        ["snapshot", snapshot, "-w", old],
        ["reindex", snapshot, os.path.relpath(wanted.flow), *settings, "-w", new],
        ["cutover", new, "-w", old],
    )
    return "".join(f"\n  flowrt {shlex.join(words)}" for words in commands)


def _as_built(workspace: Path, wanted: Manifest, otherwise: str) -> str:
    """How to fit the workspace. Often a `--set` was just left out."""
    stored = Manifest.read(workspace).variables
    lacking = [f"{name}={stored[name]}" for name in stored if name not in wanted.variables]
    if not lacking:
        return otherwise
    options = shlex.join(word for pair in lacking for word in ("--set", pair))
    return f"It was built with `{options}`, so pass that again."


def shard_folders(workspace: Path, name: str, store: StoreEntry) -> list[Path]:
    return [workspace / f"{name}-{shard}" for shard in range(store.shards)]


class WriteLock:
    """The operating system frees it when the process ends, however that happens."""

    def __init__(self, workspace: Path) -> None:
        try:
            workspace.mkdir(parents=True, exist_ok=True)
            self._file = os.open(workspace / "writer.lock", os.O_CREAT | os.O_RDWR, 0o666)
        except OSError as error:
            raise WorkspaceError(f"cannot write to {workspace}: {error.strerror}") from None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.pread(self._file, 20, 0).decode().strip()
            os.close(self._file)
            raise WorkspaceError(
                f"another writer (process {holder}) is using {workspace}. Wait for it to "
                "finish, or name another workspace with -w."
            ) from None
        try:
            self._folder = read_only.exclude_from(workspace)
        except (OSError, WorkspaceError):
            os.close(self._file)
            raise
        forks.keep_private(self._file)
        # Only for that message, so a full disk may leave it out.
        with contextlib.suppress(OSError):
            os.pwrite(self._file, b"%-20d" % os.getpid(), 0)

    def close(self) -> None:
        self._folder.close()
        os.close(forks.release(self._file))


def prepare_for_writing(workspace: Path, wanted: Manifest, pods: Sequence[Identity]) -> Manifest:
    """Create the workspace, or check that a flow with these `pods` fits it. Hold the lock."""
    if not (workspace / MANIFEST_FILE).exists():
        _create(workspace, wanted)
        return wanted
    stored = Manifest.read(workspace)
    with contextlib.closing(Ledger(workspace)) as ledger:
        empty = ledger.is_empty()
    differs = (stored.stores, stored.pins) != (wanted.stores, wanted.pins)
    if empty and (differs or any(encoder not in pods for encoder in stored.encoders)):
        # Nothing is stored yet, so a first attempt with a wrong setting binds nobody.
        _write_without_stores(workspace, stored)
        for name, store in stored.stores.items():
            for folder in shard_folders(workspace, name, store):
                # Its node may be gone, and an empty shard there harms nobody.
                with contextlib.suppress(RunError):
                    _remove_shard(folder)
        _write_without_stores(workspace, wanted)
        _create_shards(workspace, wanted)
        return wanted
    if stored.stores.keys() != wanted.stores.keys():
        raise WorkspaceError(
            f"{workspace} has the indexers {sorted(stored.stores)}, but this flow writes to "
            f"{sorted(wanted.stores)}. To change them:{_remedy(workspace, wanted)}"
        )
    manifest = replace(wanted, stores=stored.stores, encoders=list(stored.encoders))
    manifest.pins = wanted.pins
    for name, store in wanted.stores.items():
        check_store(workspace, manifest, name, store)
    if stored.pins != wanted.pins:
        raise WorkspaceError(
            f"the shards of {workspace} are not where this flow's `placement` puts them; "
            f"`flowrt status --json` says where they are. To move them:{_remedy(workspace, wanted)}"
        )
    manifest.stores = wanted.stores
    manifest.shape = wanted.shape if empty or stored.shape == wanted.shape else ""
    for encoder in wanted.encoders:
        admit_encoder(workspace, manifest, encoder, pods)
    manifest.write(workspace)
    return manifest


def _create(workspace: Path, manifest: Manifest) -> None:
    if (workspace / LEDGER_FILE).exists():
        # Either a creation was cut short, or somebody removed the manifest of real data.
        if not (workspace / _CREATING).exists():
            raise WorkspaceError(f"{workspace / MANIFEST_FILE} is missing. {RESTORE}")
        for leftover in workspace.glob(f"{LEDGER_FILE}*"):
            leftover.unlink()
    (workspace / _CREATING).touch()
    (workspace / leases.FOLDER).mkdir(exist_ok=True)
    Ledger.create(workspace)
    if manifest.pins:
        _write_without_stores(workspace, manifest)
    _create_shards(workspace, manifest)
    (workspace / _CREATING).unlink()
    sync(workspace.parent)


def _write_without_stores(workspace: Path, manifest: Manifest) -> None:
    """It still says where pinned shards are, for making or removing them."""
    bare = replace(manifest, stores={})
    bare.pins = manifest.pins
    bare.write(workspace)


def _create_shards(workspace: Path, manifest: Manifest) -> None:
    for name, store in manifest.stores.items():
        for folder in shard_folders(workspace, name, store):
            if manifest.pins and folder.name in manifest.pins.shards and folder.exists():
                # An earlier, local attempt's. It would be taken for the pinned one.
                _remove_shard(folder)
                with contextlib.suppress(FileNotFoundError):
                    folder.rmdir()
            _create_shard(folder)
        soundness.stamp(workspace, shard_folders(workspace, name, store))
    manifest.write(workspace)


@at_its_host
def _remove_shard(folder: Path) -> None:
    if Shard.exists(folder):
        shutil.rmtree(folder)


@at_its_host
def _create_shard(folder: Path) -> None:
    _remove_shard(folder)
    Shard.create(folder)
    sync(folder.parent)


def check_store(workspace: Path, manifest: Manifest, name: str, wanted: StoreEntry) -> None:
    """`wanted.identity` need hold only the settings that the flow spells out."""
    stored = manifest.stores.get(name)
    if stored is None:
        raise WorkspaceError(
            f"{workspace} has no indexer named `{name}`, only {sorted(manifest.stores)}. "
            "Give the pod the name that it has in the index flow."
        )
    if stored.shards != wanted.shards:
        advice = _as_built(workspace, manifest, f"Set its `shards` to {stored.shards}.")
        raise WorkspaceError(
            f"`{name}` has {stored.shards} shards in {workspace}, but the flow asks for "
            f"{wanted.shards}. {advice} To change the count:{_remedy(workspace, manifest)}"
        )
    if stored.identity | wanted.identity != stored.identity:
        advice = _as_built(workspace, manifest, "Use the stored settings.")
        raise WorkspaceError(
            f"`{name}` in {workspace} is {spell(stored.identity)}, but the flow has "
            f"{spell(wanted.identity)}. {advice} To change them:{_remedy(workspace, manifest)}"
        )
    soundness.check_shards(workspace, shard_folders(workspace, name, stored))


def check_encoder(workspace: Path, manifest: Manifest, encoder: Identity) -> None:
    if manifest.encoders and encoder not in manifest.encoders:
        advice = _as_built(workspace, manifest, "Use the stored encoder, or another -w.")
        for stored in manifest.encoders:
            if "version" in stored and stored == encoder | {"version": stored["version"]}:
                advice = (
                    f"If its vectors are the same, give its pod `version: {stored['version']}`."
                )
        raise WorkspaceError(
            f"the vectors in {workspace} come from {' and '.join(map(spell, manifest.encoders))}, "
            f"but this flow's encoder is {spell(encoder)}. {advice} "
            f"To change it:{_remedy(workspace, manifest)}"
        )


def admit_encoder(
    workspace: Path, manifest: Manifest, encoder: Identity, pods: Sequence[Identity]
) -> None:
    """Note a writer's encoder. It may join the stored ones, but never take the place of one."""
    if encoder not in manifest.encoders:
        if any(stored not in pods for stored in manifest.encoders):
            check_encoder(workspace, manifest, encoder)
        manifest.encoders.append(encoder)
        manifest.write(workspace)
