"""Commands that push documents through a flow: index, run."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from flowrt.cli.options import (
    Section,
    command,
    json_option,
    needless_json_option,
    parse_pairs,
    ray_option,
    together,
    variables_option,
)
from flowrt.cli.output import (
    SOME_FAILED,
    note,
    plain,
    print_json,
)
from flowrt.errors import FlowrtError, UsageError, WorkspaceError

if TYPE_CHECKING:
    from flowrt.flow import Flow


def _names(ctx: click.Context, param: click.Parameter, names: str | None) -> list[str]:
    return names.split(",") if names else []


def _delimiter(ctx: click.Context, param: click.Parameter, written: str | None) -> str | None:
    return "\t" if written in ("\\t", "tab") else written


def _patterns(name: str, help: str) -> Any:
    return click.option(name, metavar="PATTERN", multiple=True, help=f"{help} Repeatable.")


# FLOW, the inputs, and the options that are keys of an input.
_input_options = together(
    click.argument("flow"),
    click.argument("inputs", metavar="[INPUT]...", nargs=-1),
    variables_option,
    click.option(
        "--limit", metavar="N", type=click.IntRange(0), help="Read only this many documents."
    ),
    click.option("--collection", metavar="NAME", help="The collection that the documents go to."),
    _patterns("--include", "Read only the files that match."),
    _patterns("--exclude", "Leave out the files and folders that match."),
    _patterns("--records", "Read a folder's tables that match as one document per row."),
    click.option("--follow-links", is_flag=True, help="Follow links out of a folder."),
    click.option("--tags-from", metavar="TABLE", help="More tags for files, by a `path` column."),
    click.option(
        "--id-field",
        metavar="FIELD",
        help="The field with a record's id. By default `id` or `_id`.",
    ),
    click.option(
        "--text-field",
        "text_fields",
        metavar="FIELD",
        multiple=True,
        help="A field with a record's text. Repeatable. By default `title` and `text`.",
    ),
    click.option(
        "--type",
        "types",
        metavar="FIELD=TYPE",
        multiple=True,
        callback=parse_pairs,
        help="A column's type: string, number, boolean, date, or a format such as %d/%m/%Y. "
        "Repeatable.",
    ),
    click.option(
        "--columns", metavar="A,B,C", callback=_names, help="Names for a table with no header."
    ),
    click.option(
        "--delimiter", metavar="CHARACTER", callback=_delimiter, help="The character between cells."
    ),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark."),
    click.option("--sheet", metavar="NAME", help="The sheet of a workbook that holds the records."),
    click.option(
        "--encoding",
        metavar="NAME",
        help="The code page of text that is not Unicode. By default it is detected.",
    ),
)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value or name == "limit"}


@command("index", Section.INDEX, runs_flow=True)
@_input_options
@click.option("--prune", is_flag=True, help="Delete the records that have left a record file.")
@click.option("--allow-mass-delete", is_flag=True, help="Delete even if most of an input is gone.")
@click.option("--redo", is_flag=True, help="Process unchanged documents too.")
@click.option("--dry-run", is_flag=True, help="Show what would change, and change nothing.")
@click.option("--watch", is_flag=True, help="Keep following the inputs.")
@ray_option
@json_option
def index(
    flow: str,
    inputs: tuple[str, ...],
    variables: dict[str, str],
    dry_run: bool,
    watch: bool,
    ray: str | None,
    as_json: bool,
    workspace: Path,
    **options: Any,
) -> None:
    """Index files, folders and records through FLOW.

    An INPUT is a file, a folder, a glob, a URL, or `-` for JSON Lines on standard input. With
    none, the flow's own `inputs` are read.

    Only what has changed is processed, and files that have left a folder leave the index.
    """
    from flowrt.cli import progress
    from flowrt.flow import Flow

    options = _given(options)
    if watch and (dry_run or options["limit"] is not None):
        raise UsageError("--watch goes with neither --dry-run nor --limit")
    with Flow.load(flow, workspace, variables, lazy=True, ray=ray) as running:
        if watch:
            _watch(running, inputs, options, as_json)
        elif dry_run:
            with running.preview(inputs, **options) as (sync, changes):
                progress.print_preview(changes, sync.reading, as_json)
                sync.raise_if_refused()
        elif _sync(running, inputs, options, as_json):
            sys.exit(SOME_FAILED)


def _sync(
    flow: "Flow", inputs: Iterable[str], options: dict[str, Any], as_json: bool, quiet: bool = False
) -> int:
    """Returns how many documents failed, and inputs were skipped for a failure."""
    from flowrt.cli import progress
    from flowrt.runtime.index_run import Report

    report, display = Report(), progress.Display(flow.spec, quiet)
    with progress.reported(report, as_json, display):
        flow.sync(list(inputs), report=report, on_start=display.follow, **options)
    return report.failed + len(report.skipped_inputs)


def _watch(flow: "Flow", inputs: tuple[str, ...], options: dict[str, Any], as_json: bool) -> None:
    from flowrt.sources.watching import rounds

    changes = rounds(flow.inputs(inputs), flow.workspace)
    next(changes)
    _sync(flow, inputs, options, as_json)
    click.echo("watching for changes; Ctrl-C stops", err=True)
    # A flag that was given for today's state must not cover a disk that drops out tomorrow.
    options = options | {"redo": False, "allow_mass_delete": False}
    last_error = ""
    for changed in changes:
        try:
            _sync(flow, inputs, options | {"changed": changed}, as_json, quiet=True)
            last_error = ""
        except FlowrtError as error:
            if flow.gateway.core.error or isinstance(error, WorkspaceError):
                raise
            if last_error != (last_error := str(error)):
                click.echo(plain(f"error: {error}"), err=True)


@command("run", Section.FLOWS, runs_flow=True)
@_input_options
@click.option("--until", metavar="POD", help="Stop after this pod.")
@needless_json_option
def run(
    flow: str,
    inputs: tuple[str, ...],
    variables: dict[str, str],
    until: str | None,
    workspace: Path,
    **options: Any,
) -> None:
    """Print what FLOW makes of some inputs, and store nothing.

    It takes the inputs of `flowrt index`, and prints each document as a line of JSON.
    """
    from flowrt.cli.progress import skipped_line
    from flowrt.document import Document
    from flowrt.flow import Flow
    from flowrt.runtime.writes import Write
    from flowrt.spec.loader import load_spec

    spec = load_spec(flow, variables)
    failures = 0

    def count(failure: object) -> None:
        nonlocal failures
        failures += 1
        note(str(failure))

    def readable(writes: Iterable[Write]) -> Iterator[Document]:
        for write in writes:
            if not write.unreadable:
                yield write.doc
            elif write.unreadable.kind != "dropped":
                count(f"failed: {write.origin}: {write.unreadable.reason}")

    with Flow(spec.until(until) if until else spec, workspace, lazy=True) as running:
        reading = running.read(inputs, **_given(options))
        for burst in reading.bursts():
            for doc in running.map(readable(burst), on_failure=count):
                print_json(doc.to_dict())
                sys.stdout.flush()
    if reading.skipped:
        note(skipped_line(reading.skipped))
    sys.exit(SOME_FAILED if failures else 0)
