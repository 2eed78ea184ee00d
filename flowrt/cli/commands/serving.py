"""Commands that serve HTTP."""

from pathlib import Path

import click

from flowrt.cli.options import command, query_spec, variables_option


@command("search")
@click.argument("flow", required=False)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), help="By default 45678; 0 picks a free one.")
@variables_option
def search(
    flow: str | None, host: str, port: int | None, variables: dict[str, str], workspace: Path
) -> None:
    """Serve queries over HTTP, read-only."""
    from flowrt.server.serving import serve

    serve(query_spec(flow, workspace, variables), workspace, host, port)
