"""Commands that push documents through a flow: index, run."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from flowrt.cli.options import SOME_FAILED, command, json_option, variables_option
from flowrt.cli.output import plain, print_json


def input_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """FLOW, the inputs, and the options that are fields of InputOptions."""
    for decorate in (
        click.option("--limit", type=click.IntRange(0), help="Read only this many documents."),
        click.option(
            "--text-field", "text_fields", multiple=True, help="A field with a record's text."
        ),
        click.option("--id-field", help="The field with a record's id."),
        variables_option,
        click.argument("inputs", metavar="[INPUT]...", nargs=-1),
        click.argument("flow"),
    ):
        function = decorate(function)
    return function


@command("index")
@input_options
@json_option
def index(
    flow: str,
    inputs: tuple[str, ...],
    variables: dict[str, str],
    as_json: bool,
    workspace: Path,
    **options: Any,
) -> None:
    """Index files, folders or `-` (JSON Lines); with none, the flow's `inputs`."""
    from flowrt.cli import progress
    from flowrt.flow import Flow
    from flowrt.runtime.index_run import Report
    from flowrt.sources.inputs import InputOptions

    report = Report()
    with Flow.load(flow, workspace, variables, lazy=True) as running:
        reading = running.read(inputs, InputOptions(**options))
        with progress.reported(report, as_json, lambda: reading.expected):
            running.write(reading, report=report)
    sys.exit(SOME_FAILED if report.failed else 0)


@command("run")
@input_options
@click.option("--until", metavar="POD", help="Stop after this pod.")
def run(
    flow: str,
    inputs: tuple[str, ...],
    variables: dict[str, str],
    until: str | None,
    workspace: Path,
    **options: Any,
) -> None:
    """Rehearse: print the processed documents as JSON Lines, and store nothing."""
    from flowrt.document import Document
    from flowrt.flow import Flow
    from flowrt.sources.inputs import InputOptions
    from flowrt.spec.loader import load_spec

    spec = load_spec(flow, variables)
    failures = 0

    def note(failure: object) -> None:
        nonlocal failures
        failures += 1
        click.echo(plain(str(failure)), err=True)

    def readable() -> Iterator[Document]:
        for write in running.read(inputs, InputOptions(**options)):
            if write.unreadable:
                note(f"{write.origin} cannot be read: {write.unreadable.reason}")
            else:
                yield write.doc

    with Flow(spec.until(until) if until else spec, workspace, lazy=True) as running:
        for doc in running.map(readable(), on_failure=note):
            print_json(doc.to_dict())
            sys.stdout.flush()
    sys.exit(SOME_FAILED if failures else 0)
