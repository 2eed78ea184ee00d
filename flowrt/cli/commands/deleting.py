"""The delete command."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from flowrt.cli.options import (
    Section,
    collection_option,
    command,
    filter_option,
    index_flow_option,
    json_option,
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
    from flowrt.document import Key


@command("delete", Section.INDEX, runs_flow=True)
@click.argument("ids", metavar="[ID]...", nargs=-1)
@filter_option
@collection_option
@click.option("--dry-run", is_flag=True, help="Show what would be deleted, and delete nothing.")
@index_flow_option
@variables_option
@json_option
def delete(
    ids: tuple[str, ...],
    filter: Any,
    collection: str | None,
    dry_run: bool,
    flow: str | None,
    variables: dict[str, str],
    as_json: bool,
    workspace: Path,
) -> None:
    """Delete documents, by id or by a filter on their tags."""
    from flowrt.cli import progress
    from flowrt.document import Document
    from flowrt.flow import Flow
    from flowrt.runtime.index_run import Report
    from flowrt.runtime.writes import Write
    from flowrt.spec.recorded import index_spec

    if bool(ids) == (filter is not None):
        raise UsageError("name the documents to delete by their ids or by --filter, not both")

    def chosen() -> "list[Key]":
        return (
            _by_id(workspace, ids, collection) if ids else _by_filter(workspace, filter, collection)
        )

    if dry_run:
        keys = chosen()
        if as_json:
            print_json({"deleted": len(keys), "dry_run": True})
        else:
            click.echo("".join(f"delete {plain(id)}\n" for _, id in keys), nl=False)
            click.echo(f"dry run: {len(keys):,} to delete")
        return
    report = Report()
    with Flow(index_spec(flow, workspace, variables), workspace, lazy=True) as running:
        # This locks the workspace, so no write comes between choosing and deleting.
        _ = running.writer
        writes = [Write(Document(collection=key[0], id=key[1]), "delete") for key in chosen()]
        with progress.reported(report, as_json, progress.Display(nothing="nothing to delete")):
            running.write(writes, report=report)
    sys.exit(SOME_FAILED if report.failed else 0)


def _by_id(workspace: Path, ids: tuple[str, ...], collection: str | None) -> "list[Key]":
    """An id that is not there is no error, so that a delete can be repeated."""
    from flowrt.store.catalog import Catalog

    with Catalog(workspace) as catalog:
        keys = catalog.keys_of(ids, collection)
    for id in sorted(set(ids).difference(id for _, id in keys)):
        note(f"note: there is no document with the id {id!r}")
    return keys


def _by_filter(workspace: Path, filter: Any, collection: str | None) -> "list[Key]":
    from flowrt.store.catalog import Catalog, keys_to_delete
    from flowrt.store.hints import TagHints

    if filter == {} and collection is not None:
        # Typed out, it is meant. In a program it is more often a filter that came out empty.
        with Catalog(workspace) as catalog:
            return sorted(catalog.keys_matching(None, collection))
    keys = keys_to_delete(workspace, filter, collection)
    for hint in TagHints(workspace).about_filter(filter):
        note(f"note: {hint.message}")
    return sorted(keys)
