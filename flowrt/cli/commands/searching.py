"""Commands that search: query, eval."""

import shutil
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from flowrt.cli.options import (
    Section,
    collection_option,
    command,
    filter_option,
    json_option,
    parse_json,
    query_flow_option,
    variables_option,
)
from flowrt.cli.output import (
    excerpt,
    plain,
    print_json,
    spelled,
    tag_list,
)
from flowrt.errors import UsageError

if TYPE_CHECKING:
    from flowrt.document import Document
    from flowrt.flow import Flow

_retrieval_option = click.option(
    "--retrieval",
    type=click.Choice(["hybrid", "dense", "keyword"], case_sensitive=False),
    default="hybrid",
    show_default=True,
    help="Match by meaning (dense), by words (keyword), or by both.",
)


@command("query", Section.SEARCH, runs_flow=True)
@click.argument("words", metavar="[TEXT]...", nargs=-1)
@click.option(
    "--file",
    type=click.Path(exists=True, dir_okay=False),
    help="Search by a file's content, such as an image.",
)
@click.option("--like", metavar="ID", help="Search by a stored document.")
@click.option("--vector", metavar="JSON", callback=parse_json, help="Search by a list of numbers.")
@click.option(
    "--top-k",
    metavar="N",
    type=click.IntRange(1),
    default=10,
    show_default=True,
    help="How many documents.",
)
@click.option("--offset", metavar="N", type=click.IntRange(0), default=0, help="How many to skip.")
@filter_option
@collection_option
@click.option("--sort", metavar="TAG", help="Order by a tag; -TAG descends.")
@click.option("--min-score", metavar="SCORE", type=float, help="Leave out matches that score less.")
@click.option(
    "--field",
    "fields",
    metavar="FIELD",
    multiple=True,
    help="Show only this, such as text or tags.title. Repeatable.",
)
@click.option(
    "--facet",
    "facets",
    metavar="TAG",
    multiple=True,
    help="Count this tag's commonest values among the matches. Repeatable.",
)
@_retrieval_option
@query_flow_option
@variables_option
@json_option
def query(
    words: tuple[str, ...],
    file: str | None,
    like: str | None,
    vector: Any,
    facets: tuple[str, ...],
    flow: str | None,
    variables: dict[str, str],
    as_json: bool,
    workspace: Path,
    **options: Any,
) -> None:
    """Search once, and print the matches.

    With no TEXT but a filter, a collection or a sort, it lists documents.
    """
    from flowrt.document import Document
    from flowrt.flow import Flow
    from flowrt.query import Query
    from flowrt.server.replies import search_reply
    from flowrt.spec.recorded import query_spec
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
        doc = _read(running, file) if file else doc
        [answer] = running.search([doc], **options)
        counts = running.facets(doc, facets, **options) if facets else {}
    if as_json:
        reply = search_reply([answer])
        reply["search"]["docs"][0] |= {"facets": counts} if facets else {}
        print_json(reply)
        return
    for rank, match in enumerate(answer.matches, options["offset"] + 1):
        _print_match(rank, match, options["sort"], bool(options["fields"]))
    if not answer.matches:
        click.echo("no matches")
    for tag, values in counts.items():
        if commonest := [f"{excerpt(spelled(v['value']), 40)} ({v['count']:,})" for v in values]:
            click.echo(f"{click.style(plain(tag), bold=True)}: {', '.join(commonest)}")


def _print_match(rank: int, match: "Document", sort: str | None, all_tags: bool) -> None:
    """Its id and title, the tags that were asked about, and its best passage."""
    from flowrt.filters import sort_value

    tags = dict(match.tags)
    title = spelled(tags.pop("title", None) or "")
    heading = f"{rank:>3}. {match.score:.3f}  {click.style(plain(match.id), bold=True)}"
    click.echo(f"{heading}  {excerpt(title, 70)}".rstrip())
    if not all_tags:
        value = sort_value(match.tags, sort) if sort else None
        tags = {sort.removeprefix("-"): value} if sort and value is not None else {}
    best = (match.chunks or [match])[0]
    # A record's text begins with its title. A frame has no text, and its tags say where it is.
    passage = best.text.removeprefix(f"{title}\n") or (tag_list(best.tags) if match.chunks else "")
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    for line in filter(None, (tag_list(tags), passage)):
        click.echo(textwrap.indent(textwrap.fill(excerpt(line), max(width - 5, 20)), " " * 5))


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


@command("eval", Section.SEARCH, runs_flow=True)
@click.argument(
    "folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@_retrieval_option
@query_flow_option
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
    """Score the ranking on judged queries.

    DIR is in the BEIR layout: queries.jsonl, and qrels.tsv or qrels/test.tsv.
    """
    from flowrt.evaluation import Judged, score
    from flowrt.flow import Flow
    from flowrt.spec.recorded import query_spec

    judged = Judged.read(folder)
    with Flow(query_spec(flow, workspace, variables), workspace) as running:
        scores = score(running, judged, retrieval)
    if as_json:
        print_json(scores)
    else:
        for name, value in scores.items():
            click.echo(f"{name:<11}{value:g}")
