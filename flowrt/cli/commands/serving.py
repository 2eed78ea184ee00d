"""Commands that serve HTTP: search, serve."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from flowrt.cli.options import Section, command, ray_option, together, variables_option
from flowrt.cli.output import INTERRUPTED
from flowrt.errors import FlowrtError, UsageError

if TYPE_CHECKING:
    from flowrt.server.switching import Loaders
    from flowrt.spec.model import FlowSpec

_server_options = together(
    click.option(
        "--host",
        metavar="ADDRESS",
        default="127.0.0.1",
        show_default=True,
        help="The address to listen on. Any but a loopback one needs a token.",
    ),
    click.option(
        "--port",
        metavar="N",
        type=click.IntRange(0, 65535),
        help="By default 45678; 0 picks a free one.",
    ),
    click.option(
        "--tokens",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="A YAML file of API tokens. FLOWRT_TOKEN sets a single one.",
    ),
    click.option(
        "--allow-host",
        metavar="NAME",
        multiple=True,
        help="A name that clients reach it by. Repeatable.",
    ),
    click.option(
        "--allow-origin",
        metavar="URL",
        multiple=True,
        help="A site whose pages may call it. Repeatable.",
    ),
    click.option(
        "--queue",
        metavar="N",
        type=click.IntRange(0),
        default=256,
        show_default=True,
        help="How many requests may wait for the flow. More get a 503.",
    ),
    click.option(
        "--timeout",
        metavar="SECONDS",
        type=click.FloatRange(0.001, 86400),
        default=30,
        show_default=True,
        help="How long a search may take.",
    ),
    click.option(
        "--log-format",
        type=click.Choice(["text", "json"]),
        default="text",
        help="With json, one object a line, and one for each request.",
    ),
    variables_option,
    ray_option,
)


@command("search", Section.SEARCH)
@click.argument("flow", required=False)
@_server_options
def search(
    flow: str | None, variables: dict[str, str], ray: str | None, workspace: Path, **settings: Any
) -> None:
    """Serve the search page and the HTTP API, read-only.

    FLOW is a query flow. By default it is query.yml beside the flow that built the workspace.
    """
    from flowrt.spec.recorded import query_spec, successor_specs

    loaders = partial(successor_specs, flow, variables, ray)
    _serve(query_spec(flow, workspace, variables, ray), None, workspace, settings, loaders)


@command("serve", Section.SEARCH)
@click.argument("flow")
@click.option("--query-flow", metavar="FLOW", help="By default query.yml beside FLOW, if any.")
@_server_options
def serve(
    flow: str,
    query_flow: str | None,
    variables: dict[str, str],
    ray: str | None,
    workspace: Path,
    **settings: Any,
) -> None:
    """Serve searches, and take writes through the index flow FLOW."""
    from flowrt.spec.loader import load_spec
    from flowrt.spec.recorded import QUERY_FLOW, query_spec

    index = load_spec(flow, variables, ray=ray)
    if not any(pod.stateful and not pod.options.read_only for pod in index.pods):
        raise UsageError(f"{flow} stores nothing. Name an index flow, or use `flowrt search`.")
    if not query_flow and (beside := index.path.with_name(QUERY_FLOW)).is_file():
        query_flow = str(beside)
    query = query_spec(query_flow, workspace, variables, ray) if query_flow else None
    _serve(query, index, workspace, settings)


def _serve(
    query: "FlowSpec | None",
    index: "FlowSpec | None",
    workspace: Path,
    settings: dict[str, Any],
    loaders: "Loaders" = lambda workspace: (),
) -> None:
    from flowrt.server import serving

    try:
        serving.serve(query, index, workspace, serving.Settings(**settings), loaders)
    except (KeyboardInterrupt, FlowrtError) as error:
        if settings["log_format"] != "json":
            raise
        # The last line of a JSON log must be JSON too.
        if isinstance(error, FlowrtError):
            serving.log.error("%s", error)
            sys.exit(error.exit_status)
        serving.log.info("stopped")
        sys.exit(INTERRUPTED)
