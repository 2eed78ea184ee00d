"""Run a snapshot's documents through a flow."""

from collections.abc import Callable, Iterator
from pathlib import Path
from time import monotonic

from flowrt.errors import UsageError, WorkspaceError
from flowrt.runtime.binding import Binding
from flowrt.runtime.contents import Hasher
from flowrt.runtime.index_run import Report
from flowrt.runtime.planner import is_indexer
from flowrt.runtime.writes import Write
from flowrt.snapshots import origin, staging
from flowrt.snapshots.archive import Snapshot
from flowrt.snapshots.media import with_safe_links
from flowrt.snapshots.rebuilding import (
    Rebuild,
    carry_books,
    document_of,
    document_store,
    writes_of,
)
from flowrt.snapshots.restoring import copy_rows
from flowrt.spec.model import FlowSpec
from flowrt.store.manifest import Manifest


def reindex(
    snapshot: Snapshot,
    spec: FlowSpec,
    target: Path,
    report: Report,
    *,
    replace: bool = False,
    redo: bool = False,
    on_start: Callable[[FlowSpec], None] = lambda spec: None,
) -> None:
    """After a crash it goes on where it was: the writer skips what is in place already."""
    started, store = monotonic(), document_store(snapshot.manifest, snapshot.name)
    if not any(pod.stateful and not pod.options.read_only for pod in spec.pods):
        raise UsageError(f"{spec.path} stores nothing. Name an index flow.")
    staging.refuse_inside(target, spec.path)
    job = f"reindex {spec.path} {sorted(spec.variables.items())} {redo}"
    with staging.staged(target, snapshot, job, replace) as folder:
        if folder is None:
            report.unchanged = snapshot.contents.documents
        elif not redo and _changes_only_layout(snapshot, store, Binding(spec, folder)):
            _copy(snapshot, spec, folder, report)
        else:
            with Rebuild(spec, folder, snapshot.manifest, reuse=not redo) as flow:
                _open(flow, target)
                on_start(flow.spec)
                flow.write(_writes(snapshot, store, flow.reused), report=report)
            carry_books(folder, snapshot.rows("failures"), snapshot.rows("inputs"))
            origin.note_snapshot(folder, snapshot)
    report.seconds = monotonic() - started


def _copy(snapshot: Snapshot, spec: FlowSpec, folder: Path, report: Report) -> None:
    with staging.all_or_nothing(folder):
        with Binding(spec, folder) as binding:
            binding.open_for_writing()
        manifest = Manifest.read(folder)
        manifest.encoders = snapshot.manifest.encoders
        manifest.write(folder)
        copy_rows(snapshot, folder, manifest, report)
    report.indexed = report.received


def _open(flow: Rebuild, target: Path) -> None:
    try:
        # This checks the flow against what an earlier try has stored.
        _ = flow.writer
    except WorkspaceError as error:
        raise WorkspaceError(
            f"this flow cannot go on with the unfinished reindex in {target}. Use the flow that "
            f"began it, or delete {flow.workspace} to start anew."
        ) from error


def _writes(snapshot: Snapshot, store: str, reused: list[str]) -> Iterator[Write]:
    for piece in snapshot.slices([store, *reused]):
        yield from writes_of(with_safe_links(piece), store, reused)


def _changes_only_layout(snapshot: Snapshot, store: str, binding: Binding) -> bool:
    """Whether this flow would call every document unchanged, so that its rows can be copied."""
    if binding.pins:
        # Only its own worker writes to a shard on another host.
        return False
    if not (snapshot.contents.documents and all(map(is_indexer, binding.writers))):
        return False
    if binding.shape == snapshot.manifest.shape:
        return True
    # Several flows have written to the workspace, and this may be the one that wrote last.
    hash_of = Hasher(binding.shape).hash_of
    return all(
        content == hash_of(doc)
        # A media file was indexed by reference, and got its bytes from a snapshot.
        or (doc.uri and content == hash_of(doc.copy(blob=None)))
        for piece in snapshot.slices([store])
        for (content,), doc in zip(piece.live("content"), map(document_of, piece.records[store]))
    )
