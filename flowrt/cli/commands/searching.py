"""Commands that search: query, eval."""

import contextlib
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from flowrt.cli.options import command, json_option, query_spec, variables_option
from flowrt.cli.output import excerpt, plain, print_json
from flowrt.errors import UsageError, WorkspaceError, nearest

if TYPE_CHECKING:
    from flowrt.document import Document
    from flowrt.flow import Flow

# How many documents show which tags there are.
_SAMPLE = 200


def _parse_json(ctx: click.Context, param: click.Parameter, text: str | None) -> Any:
    try:
        value = None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"it is not JSON: {error}") from None
    if value is None and text is not None:
        raise click.BadParameter("it cannot be null")
    return value


filter_option = click.option(
    "--filter", metavar="JSON", callback=_parse_json, help='On tags, such as {"year": 2020}.'
)
collection_option = click.option("--collection", metavar="NAME", help="Only this collection.")
flow_option = click.option(
    "--flow", help="The query flow. By default query.yml beside the flow that built the workspace."
)
retrieval_option = click.option(
    "--retrieval",
    type=click.Choice(["hybrid", "dense", "keyword"], case_sensitive=False),
    default="hybrid",
    show_default=True,
    help="Match by meaning (dense), by words (keyword), or by both.",
)


@command("query")
@click.argument("words", metavar="[TEXT]...", nargs=-1)
@click.option(
    "--file",
    type=click.Path(exists=True, dir_okay=False),
    help="Search by a file's content, such as an image.",
)
@click.option("--like", metavar="ID", help="Search by a stored document.")
@click.option("--vector", metavar="JSON", callback=_parse_json, help="Search by a list of numbers.")
@click.option("--top-k", type=int, default=10, show_default=True, help="How many documents.")
@click.option("--offset", type=int, default=0, help="How many to skip.")
@filter_option
@collection_option
@click.option("--sort", metavar="TAG", help="Order by a tag; -TAG descends.")
@click.option("--min-score", type=float, help="Leave out matches that score less.")
@click.option("--field", "fields", multiple=True, help="Return only this, such as tags.title.")
@retrieval_option
@flow_option
@variables_option
@json_option
def query(
    words: tuple[str, ...],
    file: str | None,
    like: str | None,
    vector: Any,
    flow: str | None,
    variables: dict[str, str],
    as_json: bool,
    workspace: Path,
    **options: Any,
) -> None:
    """Run one search. With only a filter, a collection or a sort, list documents."""
    from flowrt.document import Document
    from flowrt.flow import Flow
    from flowrt.query import Query
    from flowrt.server.replies import search_reply
    from flowrt.store.catalog import Catalog

    text = " ".join(words) if words else None
    options["fields"] = options["fields"] or None
    doc = Document(text=text or "", embedding=_checked_vector(vector))
    kinds = sum([text is not None or vector is not None, file is not None, like is not None])
    if kinds > 1 or not (Query.checked(**options).lists(doc) or kinds):
        raise UsageError("give one thing to search by: TEXT or --vector, --file, or --like")
    if like is not None:
        with Catalog(workspace) as catalog:
            doc.collection, doc.id = catalog.key_of(like, options["collection"])
    with Flow(query_spec(flow, workspace, variables), workspace, lazy=True) as running:
        answers = running.search([_read(running, file) if file else doc], **options)
    if not options["fields"]:
        _point_out_typos(workspace, answers[0].matches, options["filter"], options["sort"])
    if as_json:
        print_json(search_reply(answers))
        return
    for rank, match in enumerate(answers[0].matches, options["offset"] + 1):
        title = f"  {excerpt(str(match.tags['title']), 70)}" if match.tags.get("title") else ""
        click.echo(
            f"{rank:>3}. {match.score:.3f}  {click.style(plain(match.id), bold=True)}{title}"
        )
        best = (match.chunks or [match])[0]
        place = ", ".join(f"{name} {value}" for name, value in best.tags.items())
        if passage := best.text or place:
            click.echo(f"     {excerpt(passage)}")
    if not answers[0].matches:
        click.echo("no matches")


def _point_out_typos(
    workspace: Path, matches: list["Document"], filter: Any, sort: str | None
) -> None:
    """A tag that no document has is no error, but one close to a real tag's name is a slip."""
    from flowrt.store.catalog import Catalog

    asked = set() if matches else set(_tags_in(filter))
    if sort and not any(sort.lstrip("-") in match.tags for match in matches):
        asked.add(sort.lstrip("-"))
    if not asked:
        return
    with contextlib.suppress(WorkspaceError), Catalog(workspace) as catalog:
        known = {name for doc in islice(catalog.documents(), _SAMPLE) for name in doc.tags}
        for name in sorted({each.partition(".")[0] for each in asked - known} - known):
            if close := nearest(name, known):
                click.echo(plain(f"for the tag `{name}`, did you mean `{close}`?"), err=True)


def _tags_in(filter: Any) -> Iterator[str]:
    for each in filter if isinstance(filter, list) else [filter or {}]:
        for key, value in each.items():
            yield from _tags_in(value) if key in ("$and", "$or", "$not") else [key]


def _checked_vector(vector: Any) -> Any:
    numbers = isinstance(vector, list) and vector and {*map(type, vector)} <= {int, float}
    if vector is not None and not (numbers and max(map(abs, vector)) < 1e38):
        raise UsageError("--vector must be a list of finite numbers, such as [0.6, 0.8]")
    return vector


def _read(flow: "Flow", file: str) -> "Document":
    """A file as it would be indexed."""
    writes = [write for write in flow.read([file], limit=2) if write.action == "index"]
    if len(writes) != 1:
        raise UsageError(f"--file must hold one document, and {file} does not")
    if unreadable := writes[0].unreadable:
        raise UsageError(f"{file} cannot be read: {unreadable.reason}")
    doc = writes[0].doc.copy(id="")
    # Media are indexed by reference, and a query's `uri` is never read.
    if doc.mime_type.startswith(("image/", "video/")):
        doc.blob = Path(file).read_bytes()
    return doc


@command("eval")
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, path_type=Path))
@retrieval_option
@flow_option
@variables_option
@json_option
def evaluate(
    folder: Path,
    retrieval: str,
    flow: str | None,
    variables: dict[str, str],
    as_json: bool,
    workspace: Path,
) -> None:
    """Score the index on the queries and judgements of a BEIR-layout folder."""
    from flowrt.evaluation import Judged, score
    from flowrt.flow import Flow

    judged = Judged.read(folder)
    with Flow(query_spec(flow, workspace, variables), workspace) as running:
        scores = score(running, judged, retrieval)
    if as_json:
        print_json(scores)
    else:
        for name, value in scores.items():
            click.echo(f"{name:<11}{value:g}")
