"""Commands that read a workspace directly: status, show, export."""

from pathlib import Path

import click

from flowrt.cli.options import command, json_option
from flowrt.cli.output import console, excerpt, plain, print_json, table


@command("status")
@json_option
def status(as_json: bool, workspace: Path) -> None:
    """Count what the workspace holds."""
    from flowrt.store.catalog import Catalog

    with Catalog(workspace) as catalog:
        found = catalog.status()
    if as_json:
        print_json(found)
        return
    shards = table("shard", "documents", "chunks", "MB")
    for name, store in found["stores"].items():
        for number, shard in enumerate(store):
            sizes = f"{shard['documents']:,}", f"{shard['chunks']:,}", f"{shard['bytes'] / 1e6:.1f}"
            shards.add_row(f"{name}-{number}", *sizes)
    screen = console()
    totals = ", ".join(f"{found[name]:,} {name}" for name in ("documents", "chunks", "failed"))
    screen.print(totals, style="bold")
    screen.print(f"flow: {found['flow']}", soft_wrap=True)
    for encoder in found["encoders"]:
        screen.print(f"encoder: {encoder}", soft_wrap=True)
    screen.print("", shards)


@command("show")
@click.argument("id")
@click.option("--collection", help="Needed only if several collections have this id.")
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
            click.echo(excerpt(f"{name}: {value}", 1000))
    for chunk in chunks:
        click.secho(plain(f"\n{chunk.id} {chunk.tags or ''}"), dim=True)
        click.echo(plain(chunk.text))


@command("export")
def export(workspace: Path) -> None:
    """Print every document as JSON Lines."""
    from flowrt.store.catalog import Catalog

    with Catalog(workspace) as catalog:
        for doc in catalog.documents():
            fields = ("collection", "id", "text", "uri", "tags")
            print_json({name: getattr(doc, name) for name in fields})
