"""Commands that save and rebuild a workspace: snapshot, restore, reindex, cutover."""

import os
import shlex
import sys
from functools import partial
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

import click

from flowrt.cli.options import (
    Section,
    command,
    json_option,
    ray_option,
    variables_option,
)
from flowrt.cli.output import (
    SOME_FAILED,
    note,
    plain,
    print_json,
)
from flowrt.errors import UsageError

if TYPE_CHECKING:
    from flowrt.spec.model import FlowSpec

_MAX_SHARDS = 256
_replace_option = click.option(
    "--replace", is_flag=True, help="Delete what the workspace holds, once the new one is whole."
)


@command("snapshot", Section.SNAPSHOTS)
@click.argument("dest")
@json_option
def snapshot(dest: str, as_json: bool, workspace: Path) -> None:
    """Save the workspace to DEST, a new folder or URL.

    Indexing and serving may go on meanwhile.
    """
    # Live searches come first.
    os.nice(10)
    from flowrt.snapshots.taking import take_snapshot

    started = monotonic()
    taken = take_snapshot(workspace, dest) | {"seconds": round(monotonic() - started, 3)}
    if as_json:
        print_json(taken)
    else:
        counts = ("documents", "chunks", "failed", "missing_files", "changed_files")
        held = [f"{taken[n]:,} {n.replace('_', ' ')}" for n in counts if taken[n] or n == counts[0]]
        size = f"{taken['bytes'] / 1e6:,.1f} MB in {taken['seconds']:.1f} s"
        click.echo(f"{taken['snapshot']}: {', '.join(held)}; {size}")
    sys.exit(SOME_FAILED if taken["missing_files"] else 0)


@command("restore", Section.SNAPSHOTS)
@click.argument("snapshot")
@click.option(
    "--shards", metavar="N", type=click.IntRange(1, _MAX_SHARDS), help="Another count of shards."
)
@_replace_option
@json_option
def restore(
    snapshot: str, shards: int | None, replace: bool, as_json: bool, workspace: Path
) -> None:
    """Make a working workspace from a snapshot, with no encoding."""
    from flowrt.cli import progress
    from flowrt.runtime.index_run import Report
    from flowrt.snapshots import restoring
    from flowrt.snapshots.archive import Snapshot
    from flowrt.spec.recorded import objection_to

    started, source = monotonic(), Snapshot(snapshot)
    documents, taken = source.contents.documents, source.contents.taken
    with progress.live(report := Report(), progress.Display(total=documents)):
        restoring.restore(source, workspace, shards, replace, report)
    seconds = monotonic() - started
    if as_json:
        print_json({"documents": documents, "taken": taken, "seconds": round(seconds, 3)})
    else:
        click.echo(f"{workspace}: {documents:,} documents as of {plain(taken)}, in {seconds:.1f} s")
        click.echo(f"flow: {plain(source.manifest.flow)}")
    if objection := objection_to(Path(source.manifest.flow), source.manifest, workspace):
        note(f"note: {objection}. Name a flow in each command.")


@command("reindex", Section.SNAPSHOTS, runs_flow=True)
@click.argument("snapshot")
@click.argument("flow")
@variables_option
@_replace_option
@click.option("--redo", is_flag=True, help="Reuse no stored chunk or vector.")
@ray_option
@json_option
def reindex(
    snapshot: str,
    flow: str,
    variables: dict[str, str],
    replace: bool,
    redo: bool,
    ray: str | None,
    as_json: bool,
    workspace: Path,
) -> None:
    """Run a snapshot's documents through FLOW, into a new workspace.

    Stored vectors are reused where they can be. After a crash, the same command goes on.
    """
    from flowrt.cli import progress
    from flowrt.runtime.index_run import Report
    from flowrt.snapshots import reindexing
    from flowrt.snapshots.archive import Snapshot
    from flowrt.spec.loader import load_spec

    spec, source, report = load_spec(flow, variables, ray=ray), Snapshot(snapshot), Report()
    display = progress.Display(total=source.contents.documents)

    def start(running: "FlowSpec") -> None:
        display.spec = running

    with progress.reported(report, as_json, display):
        reindexing.reindex(
            source, spec, workspace, report, replace=replace, redo=redo, on_start=start
        )
    sys.exit(SOME_FAILED if report.failed else 0)


@command("cutover", Section.SNAPSHOTS)
@click.argument("new", type=click.Path(file_okay=False, path_type=Path))
@click.option("--flow", metavar="FLOW", help="The index flow. By default the one that built NEW.")
@variables_option
@click.option("--no-switch", is_flag=True, help="Only catch up; the live writer may go on.")
@click.option("--allow-failed", is_flag=True, help="Switch even if live documents failed in NEW.")
@json_option
def cutover(
    new: Path,
    flow: str | None,
    variables: dict[str, str],
    no_switch: bool,
    allow_failed: bool,
    as_json: bool,
    workspace: Path,
) -> None:
    """Bring NEW level with the live workspace, and switch to it.

    Running searches move over, and the live workspace's path then stands for NEW. Its data stays:
    cut over to it to roll back.
    """
    from flowrt.cli import progress
    from flowrt.runtime.index_run import Report
    from flowrt.snapshots.cutover import catch_up, cut_over
    from flowrt.spec.recorded import index_spec
    from flowrt.store.manifest import Manifest

    # Before a lock creates its folder.
    Manifest.read(new)
    if new.resolve() == workspace.resolve():
        raise UsageError(f"{new} is the live workspace already")
    load_flow, report = partial(index_spec, flow, new, variables), Report()
    display = progress.Display(nothing=f"{new} is up to date")
    with progress.reported(report, as_json, display):
        if no_switch:
            catch_up(workspace, new, load_flow, report)
        else:
            cut_over(workspace, new, load_flow, report, allow_failed)
    if not no_switch:
        undo = shlex.join(["flowrt", "cutover", str(workspace), "-w", str(new)])
        note(f"{workspace} now stands for {new}. To roll back: {undo}")
    sys.exit(SOME_FAILED if report.failed else 0)
