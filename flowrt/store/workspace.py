"""Opening a workspace: the writer's lock, and whether a flow fits what is stored."""

import contextlib
import fcntl
import os
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from flowrt.errors import WorkspaceError
from flowrt.store import forks, leases, soundness
from flowrt.store.database import RESTORE, sync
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
    commands = (
        ["snapshot", snapshot, "-w", old],
        ["reindex", snapshot, os.path.relpath(wanted.flow), *settings, "-w", new],
        ["cutover", new, "-w", old],
    )
    return "".join(f"\n  flowrt {shlex.join(words)}" for words in commands)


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
        forks.keep_private(self._file)
        # Only for that message, so a full disk may leave it out.
        with contextlib.suppress(OSError):
            os.pwrite(self._file, b"%-20d" % os.getpid(), 0)

    def close(self) -> None:
        os.close(forks.release(self._file))


def prepare_for_writing(workspace: Path, wanted: Manifest, pods: Sequence[Identity]) -> Manifest:
    """Create the workspace, or check that a flow with these `pods` fits it. Hold the lock."""
    if not (workspace / MANIFEST_FILE).exists():
        _create(workspace, wanted)
        return wanted
    stored = Manifest.read(workspace)
    with contextlib.closing(Ledger(workspace)) as ledger:
        empty = ledger.is_empty()
    if empty and (stored.stores != wanted.stores or any(e not in pods for e in stored.encoders)):
        # Nothing is stored yet, so a first attempt with a wrong setting binds nobody.
        replace(stored, stores={}).write(workspace)
        _create_shards(workspace, wanted, replacing=stored)
        wanted.write(workspace)
        return wanted
    if stored.stores.keys() != wanted.stores.keys():
        raise WorkspaceError(
            f"{workspace} has the indexers {sorted(stored.stores)}, but this flow writes to "
            f"{sorted(wanted.stores)}. To change them:{_remedy(workspace, wanted)}"
        )
    manifest = replace(wanted, stores=stored.stores, encoders=list(stored.encoders))
    for name, store in wanted.stores.items():
        check_store(workspace, manifest, name, store)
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
    _create_shards(workspace, manifest, replacing=manifest)
    manifest.write(workspace)
    (workspace / _CREATING).unlink()
    sync(workspace.parent)


def _create_shards(workspace: Path, manifest: Manifest, replacing: Manifest) -> None:
    for name, store in [*replacing.stores.items(), *manifest.stores.items()]:
        for folder in shard_folders(workspace, name, store):
            if Shard.exists(folder):
                shutil.rmtree(folder)
    for name, store in manifest.stores.items():
        for folder in shard_folders(workspace, name, store):
            Shard.create(folder)
        soundness.stamp(workspace, shard_folders(workspace, name, store))


def check_store(workspace: Path, manifest: Manifest, name: str, wanted: StoreEntry) -> None:
    """`wanted.identity` need hold only the settings that the flow spells out."""
    stored = manifest.stores.get(name)
    if stored is None:
        raise WorkspaceError(
            f"{workspace} has no indexer named `{name}`, only {sorted(manifest.stores)}. "
            "Give the pod the name that it has in the index flow."
        )
    if stored.shards != wanted.shards:
        raise WorkspaceError(
            f"`{name}` has {stored.shards} shards in {workspace}, but the flow asks for "
            f"{wanted.shards}. Set its `shards` to {stored.shards}. "
            f"To change the count:{_remedy(workspace, manifest)}"
        )
    if stored.identity | wanted.identity != stored.identity:
        raise WorkspaceError(
            f"`{name}` in {workspace} is {spell(stored.identity)}, but the flow has "
            f"{spell(wanted.identity)}. Use the stored settings. "
            f"To change them:{_remedy(workspace, manifest)}"
        )
    soundness.check_shards(workspace, shard_folders(workspace, name, stored))


def check_encoder(workspace: Path, manifest: Manifest, encoder: Identity) -> None:
    if manifest.encoders and encoder not in manifest.encoders:
        advice = "Use the stored encoder."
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
