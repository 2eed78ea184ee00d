"""The delete command."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from flowrt.cli.commands.searching import collection_option, filter_option
from flowrt.cli.options import SOME_FAILED, command, index_spec, json_option, variables_option
from flowrt.cli.output import plain, print_json
from flowrt.errors import UsageError

if TYPE_CHECKING:
    from flowrt.document import Key
    from flowrt.store.catalog import Catalog


@command("delete")
@click.argument("ids", metavar="[ID]...", nargs=-1)
@filter_option
@collection_option
@click.option("--dry-run", is_flag=True, help="List what would be deleted.")
@click.option("--flow", help="The index flow. By default the one that built the workspace.")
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
    from flowrt.store.catalog import Catalog
    from flowrt.store.manifest import Manifest

    if bool(ids) == (filter is not None):
        raise UsageError("name the documents to delete by their ids or by --filter, not both")
    if filter == {} and collection is None:
        raise UsageError("an empty --filter would delete everything; name a --collection too")

    def chosen() -> "list[Key]":
        with Catalog(workspace) as catalog:
            if ids:
                return _keys_of(catalog, ids, collection)
            return sorted(catalog.keys_matching(filter, collection))

    if dry_run:
        keys = chosen()
        if as_json:
            print_json({"deleted": len(keys), "dry_run": True})
        else:
            click.echo("".join(f"delete {plain(id)}\n" for _, id in keys), nl=False)
            click.echo(f"dry run: {len(keys):,} to delete")
        return
    manifest, report = Manifest.read(workspace), Report()
    spec = index_spec(flow, manifest, variables)
    with Flow(spec, workspace, lazy=True) as running:
        # This locks the workspace, so no write comes between choosing and deleting.
        _ = running.writer
        writes = [Write(Document(collection=key[0], id=key[1]), "delete") for key in chosen()]
        with progress.reported(report, as_json):
            running.write(writes, report=report)
    sys.exit(SOME_FAILED if report.failed else 0)


def _keys_of(catalog: "Catalog", ids: tuple[str, ...], collection: str | None) -> "list[Key]":
    """An id that is not there is no error, so that a delete can be repeated."""
    keys = catalog.keys_of(ids, collection)
    for id in sorted(set(ids).difference(id for _, id in keys)):
        click.echo(plain(f"there is no document with the id {id!r}"), err=True)
    return keys
