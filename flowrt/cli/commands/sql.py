"""The sql command."""

import contextlib
import os
import sys
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from flowrt.cli.options import (
    Section,
    command,
    parse_pairs,
    query_flow_option,
    variables_option,
)
from flowrt.cli.output import (
    console,
    excerpt,
    note,
    table,
)
from flowrt.errors import UsageError

if TYPE_CHECKING:
    import pyarrow as pa

    from flowrt.analytics.session import Session

# A table is laid out in memory, and read by a person.
_MAX_SHOWN = 1000
_MIN_COLUMN = 12


def _parse_tables(
    ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, str]:
    tables = parse_pairs(ctx, param, pairs)
    if not all(tables.values()) or len(tables) < len(pairs):
        raise click.BadParameter("give each table a name of its own, as NAME=PATH")
    return {name: os.path.expanduser(path) for name, path in tables.items()}


@command("sql", Section.SEARCH)
@click.argument("query")
@click.option(
    "--table",
    "tables",
    metavar="NAME=PATH",
    multiple=True,
    callback=_parse_tables,
    help="A further table: Parquet or CSV files, a workspace, or a snapshot. Repeatable.",
)
@click.option(
    "--format",
    type=click.Choice(["table", "csv", "json", "parquet", "arrow"]),
    default="table",
    show_default=True,
    help="json is JSON Lines, and arrow is an IPC stream.",
)
@click.option("--json", "as_json", is_flag=True, help="The same as --format json.")
@click.option("--engine", metavar="NAME", help="datafusion or duckdb. By default the flow's.")
@click.option("--memory", metavar="SIZE", help="What the query may hold before it spills.")
@click.option(
    "--timeout", metavar="SECONDS", type=float, help="How long it may take; -1 for no limit."
)
@query_flow_option
@variables_option
def sql(
    query: str,
    tables: dict[str, str],
    format: str,
    as_json: bool,
    flow: str | None,
    variables: dict[str, str],
    workspace: Path,
    **options: Any,
) -> None:
    """Run SQL over the documents and their tags.

    The tables are `documents`, `chunks` and search('text'). A QUERY of `-` is read from standard
    input.
    """
    from flowrt.analytics.output import WRITERS

    format = "json" if as_json else format
    if format in ("parquet", "arrow") and sys.stdout.isatty():
        raise UsageError(f"{format} is not text; send it to a file: > result.{format}")
    with contextlib.ExitStack() as stack:
        given = {name: value for name, value in options.items() if value is not None}
        session = _session(stack, flow, variables, workspace, given)
        run = session.query(sys.stdin.read() if query == "-" else query, tables)
        reader = stack.enter_context(run.reading())
        if format == "table":
            _show(reader)
        else:
            WRITERS[format](reader, sys.stdout.buffer)
            sys.stdout.buffer.flush()


def _session(
    stack: contextlib.ExitStack,
    flow: str | None,
    variables: dict[str, str],
    workspace: Path,
    given: dict[str, Any],
) -> "Session":
    """Only `search` needs a flow, so a workspace that has none is read in this process."""
    from dataclasses import replace

    from pydantic import ValidationError

    from flowrt.analytics.session import Session
    from flowrt.flow import Flow
    from flowrt.spec.recorded import has_query_flow, query_spec
    from flowrt.spec.schema import SqlOptions

    spec = query_spec(flow, workspace, variables) if flow or has_query_flow(workspace) else None
    try:
        options = SqlOptions.model_validate((spec.sql.model_dump() if spec else {}) | given)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"--{first['loc'][0]}: {first['msg']}") from None
    if spec is None:
        return stack.enter_context(Session(options, workspace))
    return stack.enter_context(Flow(replace(spec, sql=options), workspace, lazy=True)).analytics


def _show(reader: "pa.RecordBatchReader") -> None:
    """As a table or, where the terminal is too narrow for that, as one block for each row."""
    import pyarrow as pa

    from flowrt.analytics.output import as_text, rows_of

    every_row = (row for batch in reader for row in rows_of(batch[: _MAX_SHOWN + 1]))
    rows = [[excerpt(as_text(v), 120) for v in row] for row in islice(every_row, _MAX_SHOWN + 1)]
    names, screen = [excerpt(name) for name in reader.schema.names], console()
    widths = (min(_MIN_COLUMN, max(map(len, column)) + 3) for column in zip(names, *rows))
    if not screen.is_terminal:
        # Columns that do not fit would be left out.
        screen.width = max(10_000, _MIN_COLUMN * len(names))
    if rows and sum(widths) > screen.width:
        margin = max(map(len, names))
        for row in rows[:_MAX_SHOWN]:
            click.echo("".join(f"{name:{margin}}  {cell}\n" for name, cell in zip(names, row)))
    else:
        shown, kinds = table(), (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
        for name, field in zip(names, reader.schema):
            is_number = any(is_kind(field.type) for is_kind in kinds)
            shown.add_column(name, justify="right" if is_number else "left", overflow="fold")
        for row in rows[:_MAX_SHOWN]:
            shown.add_row(*row)
        screen.print(shown)
    if len(rows) > _MAX_SHOWN:
        note(f"note: these are the first {_MAX_SHOWN:,} rows; --format csv gives all")
