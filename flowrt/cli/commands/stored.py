"""Commands that read a workspace directly: status, show, export."""

from pathlib import Path

import click

from flowrt.cli.options import (
    Section,
    command,
    json_option,
    needless_json_option,
)
from flowrt.cli.output import (
    console,
    excerpt,
    plain,
    print_json,
    print_json_lines,
    spelled,
    table,
    tag_list,
)


@command("status", Section.WORKSPACE)
@json_option
def status(as_json: bool, workspace: Path) -> None:
    """Count what the workspace holds."""
    from flowrt.document import DEFAULT_COLLECTION
    from flowrt.store.catalog import Catalog

    with Catalog(workspace) as catalog:
        found = catalog.status()
    if as_json:
        print_json(found)
        return
    shards = table("shard", "documents", "chunks", "MB")
    for name, store in found["stores"].items():
        for number, shard in enumerate(store):
            sizes = [f"{shard[name]:,}" for name in ("documents", "chunks")]
            shards.add_row(plain(f"{name}-{number}"), *sizes, f"{shard['bytes'] / 1e6:,.1f}")
    screen = console()
    totals = ", ".join(f"{found[name]:,} {name}" for name in ("documents", "chunks", "failed"))
    screen.print(totals, style="bold")
    if list(collections := found["collections"]) not in ([], [DEFAULT_COLLECTION]):
        sizes = [f"{name} ({count:,})" for name, count in collections.items()]
        screen.print(excerpt(f"collections: {', '.join(sizes)}", 1000), soft_wrap=True)
    screen.print(plain(f"flow: {found['flow']}"), soft_wrap=True)
    for encoder in found["encoders"]:
        screen.print(plain(f"encoder: {encoder}"), soft_wrap=True)
    screen.print("", shards)


@command("show", Section.WORKSPACE)
@click.argument("id")
@click.option(
    "--collection", metavar="NAME", help="Needed only if several collections have this id."
)
@json_option
def show(id: str, collection: str | None, as_json: bool, workspace: Path) -> None:
    """Print one document's chunks, tags and last error."""
    from flowrt.store.catalog import Catalog

    with Catalog(workspace) as catalog:
        key = catalog.key_of(id, collection)
        doc, failure = catalog.document(key), catalog.failure(key)
    error = failure and f"in {failure.pod}: {failure.error}"
    chunks = [chunk.copy(embedding=None) for chunk in doc.chunks] if doc else []
    if as_json:
        fields = doc.copy(chunks=chunks).to_dict() if doc else {}
        empty = {"collection": key[0], "id": id, "tags": {}, "chunks": []}
        print_json(empty | fields | {"indexed": doc is not None, "error": error})
        return
    click.secho(plain(id), bold=True)
    facts = {"uri": doc.uri, **doc.tags} if doc else {"state": "failed" if failure else "dropped"}
    for name, value in {"collection": key[0], **facts, "last error": error}.items():
        if value not in ("", None):
            click.echo(excerpt(f"{name}: {spelled(value)}", 1000))
    for chunk in chunks:
        click.secho(plain(f"\n{chunk.id}  {tag_list(chunk.tags)}"), dim=True)
        click.echo(plain(chunk.text))


@command("export", Section.WORKSPACE)
@needless_json_option
def export(workspace: Path) -> None:
    """Print every document as JSON Lines."""
    from flowrt.store.catalog import Catalog

    with Catalog(workspace) as catalog:
        print_json_lines(
            {"collection": d.collection, "id": d.id, "text": d.text, "uri": d.uri, "tags": d.tags}
            for d in catalog.documents()
        )
