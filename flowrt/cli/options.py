"""Options that several commands share."""

import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from flowrt.store.succession import current

if TYPE_CHECKING:
    from flowrt.spec.model import FlowSpec
    from flowrt.store.manifest import Manifest

SOME_FAILED = 3


class _StandardError(logging.Handler):
    """Looks the stream up each time, because the progress display takes it over."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


def _set_up_logging(ctx: click.Context, param: click.Parameter, verbose: bool) -> None:
    log = logging.getLogger("flowrt")
    log.handlers = [_StandardError()]
    log.propagate = False
    log.setLevel(logging.INFO if verbose else logging.WARNING)


def _note_debug(ctx: click.Context, param: click.Parameter, debug: bool) -> None:
    ctx.meta["debug"] = debug


def _follow_cutover(ctx: click.Context, param: click.Parameter, workspace: Path) -> Path:
    return current(workspace)


def _parse_variables(
    ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise click.BadParameter(f"{pair!r} is not of the form NAME=VALUE")
    return dict(pair.split("=", 1) for pair in pairs)


def command(name: str) -> Callable[[Callable[..., Any]], click.Command]:
    """A command with the options that every command has. It is passed `workspace`."""

    def decorate(function: Callable[..., Any]) -> click.Command:
        made = click.command(name)(function)
        flag: dict[str, Any] = {"is_flag": True, "expose_value": False}
        made.params += [
            click.Option(
                ["-w", "--workspace"],
                type=click.Path(file_okay=False, path_type=Path),
                default="workspace",
                show_default=True,
                callback=_follow_cutover,
                help="The folder that holds the index.",
            ),
            click.Option(
                ["-v", "--verbose"], callback=_set_up_logging, help="Log each route.", **flag
            ),
            click.Option(["--debug"], callback=_note_debug, help="Show tracebacks.", **flag),
        ]
        return made

    return decorate


variables_option = click.option(
    "--set",
    "variables",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_parse_variables,
    help="Set a variable of the flow.",
)
ray_option = click.option(
    "--ray",
    metavar="ADDRESS",
    help="Run on a Ray cluster: HOST:PORT, `auto`, or `local` for a private one. By default "
    "FLOWRT_RAY.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON only.")


def index_spec(flow: str | None, manifest: "Manifest", variables: dict[str, str]) -> "FlowSpec":
    """The flow that last wrote to a workspace, or a named one, with the variables of that write."""
    from flowrt.errors import UsageError
    from flowrt.spec.loader import load_spec

    # With a default in its place, documents would go another way, or to another server.
    known = {name: os.environ[name] for name in manifest.withheld if name in os.environ} | variables
    if not flow and (lacking := [name for name in manifest.withheld if name not in known]):
        options = " ".join(f"--set {name}=..." for name in lacking)
        raise UsageError(f"a workspace stores no variable that may be a secret. Pass {options}")
    return load_spec(flow or _trusted(Path(manifest.flow)), known, manifest.variables)


def query_spec(
    flow: str | None, workspace: Path, variables: dict[str, str], ray: str | None = None
) -> "FlowSpec":
    """The flow that was named or, with the variables that built the workspace, its query flow."""
    from flowrt.errors import UsageError
    from flowrt.spec.loader import load_spec
    from flowrt.store.manifest import MANIFEST_FILE, Manifest

    if flow:
        return load_spec(flow, variables, ray=ray).read_only()
    manifest = Manifest.read(workspace)
    path = Path(manifest.flow).with_name("query.yml")
    if not path.is_file():
        raise UsageError(f"there is no query flow at {path}; name one")
    _trusted(workspace / MANIFEST_FILE)
    return load_spec(_trusted(path), variables, manifest.variables, ray).read_only()


def _trusted(path: Path) -> Path:
    """A flow is a program, so another user's runs only where the command names it."""
    from flowrt.errors import UsageError

    if path.exists() and path.stat().st_uid not in (0, os.geteuid()):
        raise UsageError(
            f"{path} belongs to another user, and a flow can run any code. Name a flow that you "
            "trust; `flowrt status` shows the one that built the workspace."
        )
    return path
