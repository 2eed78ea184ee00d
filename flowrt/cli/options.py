"""What makes a function a command, and the options that several commands share."""

import enum
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from flowrt.cli.output import note
from flowrt.store.succession import current

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class Section(enum.Enum):
    """The headings of `flowrt --help`, in their order."""

    INDEX = "Index"
    SEARCH = "Search"
    WORKSPACE = "Look into a workspace"
    FLOWS = "Work on a flow"
    SNAPSHOTS = "Back up and rebuild"


class Command(click.Command):
    section: Section
    runs_flow: bool

    def invoke(self, ctx: click.Context) -> Any:
        if self.runs_flow:
            from flowrt.runtime import fork_client

            ctx.call_on_close(fork_client.start_early())
        return super().invoke(ctx)


def command(
    name: str, section: Section, runs_flow: bool = False
) -> Callable[[Callable[..., Any]], Command]:
    """A command with the options that every command has. It is passed `workspace`.

    For one that `runs_flow`, the workers' process starts while the command is still importing.
    """

    def decorate(function: Callable[..., Any]) -> Command:
        made = click.command(name, cls=Command)(function)
        made.section, made.runs_flow = section, runs_flow
        flag: dict[str, Any] = {"is_flag": True, "expose_value": False}
        made.params += [
            click.Option(
                ["-w", "--workspace"],
                metavar="DIR",
                type=click.Path(file_okay=False, path_type=Path),
                default="workspace",
                show_default=True,
                callback=lambda ctx, param, workspace: current(workspace),
                help="The folder that holds the index.",
            ),
            click.Option(
                ["-v", "--verbose"],
                callback=_set_up_logging,
                help="Log each request's way through the pods.",
                **flag,
            ),
            click.Option(["--debug"], callback=_note_debug, help="Show tracebacks.", **flag),
        ]
        return made

    return decorate


class _StandardError(logging.Handler):
    """Looks the stream up each time, because the progress display takes it over."""

    def emit(self, record: logging.LogRecord) -> None:
        note(self.format(record))


def _set_up_logging(ctx: click.Context, param: click.Parameter, verbose: bool) -> None:
    log = logging.getLogger("flowrt")
    log.handlers = [_StandardError()]
    log.propagate = False
    log.setLevel(logging.INFO if verbose else logging.WARNING)


def _note_debug(ctx: click.Context, param: click.Parameter, debug: bool) -> None:
    ctx.meta["debug"] = debug


def together(*options: Decorator) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def parse_pairs(
    ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, str]:
    """For a repeatable option such as NAME=VALUE. A name's last value counts."""
    for pair in pairs:
        if pair.find("=") < 1:
            raise click.BadParameter(f"{pair!r} is not of the form {param.metavar}")
    return dict(pair.split("=", 1) for pair in pairs)


def parse_json(ctx: click.Context, param: click.Parameter, text: str | None) -> Any:
    try:
        value = None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"it is not JSON: {error}") from None
    if value is None and text is not None:
        raise click.BadParameter("it cannot be null")
    return value


variables_option = click.option(
    "--set",
    "variables",
    metavar="NAME=VALUE",
    multiple=True,
    callback=parse_pairs,
    help="Set a variable of the flow. Repeatable.",
)
index_flow_option = click.option(
    "--flow", metavar="FLOW", help="The index flow. By default the one that built the workspace."
)
query_flow_option = click.option(
    "--flow",
    metavar="FLOW",
    help="The query flow. By default query.yml beside the flow that built the workspace.",
)
ray_option = click.option(
    "--ray",
    metavar="ADDRESS",
    help="Run on a Ray cluster: HOST:PORT, `auto`, or `local` for a private one. By default "
    "FLOWRT_RAY.",
)
filter_option = click.option(
    "--filter",
    metavar="JSON",
    callback=parse_json,
    help="""Only documents whose tags pass this, such as '{"year": {"$gte": 2020}}'.""",
)
collection_option = click.option("--collection", metavar="NAME", help="Only this collection.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON only.")
# For a command that prints JSON anyway, so that a script may pass it to any.
needless_json_option = click.option("--json", is_flag=True, hidden=True, expose_value=False)
