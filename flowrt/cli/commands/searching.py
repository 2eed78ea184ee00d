"""Commands that search: query, eval."""

from pathlib import Path
from typing import Any

import click

from flowrt.cli.options import command, json_option, query_spec, variables_option
from flowrt.cli.output import excerpt, plain, print_json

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
@click.argument("text")
@click.option("--top-k", type=int, default=10, show_default=True, help="How many documents.")
@click.option("--offset", type=int, default=0, help="How many to skip.")
@retrieval_option
@flow_option
@variables_option
@json_option
def query(
    text: str,
    flow: str | None,
    variables: dict[str, str],
    as_json: bool,
    workspace: Path,
    **options: Any,
) -> None:
    """Run one search."""
    from flowrt.flow import Flow
    from flowrt.server.replies import search_reply

    with Flow(query_spec(flow, workspace, variables), workspace, lazy=True) as running:
        answers = running.search([text], **options)
    if as_json:
        print_json(search_reply(answers))
        return
    for rank, match in enumerate(answers[0].matches, options["offset"] + 1):
        title = f"  {excerpt(str(match.tags['title']), 70)}" if match.tags.get("title") else ""
        click.echo(
            f"{rank:>3}. {match.score:.3f}  {click.style(plain(match.id), bold=True)}{title}"
        )
        click.echo(f"     {excerpt((match.chunks or [match])[0].text)}")
    if not answers[0].matches:
        click.echo("no matches")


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
