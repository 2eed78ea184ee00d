"""Commands about flow files: init, check, graph."""

import shlex
from importlib.resources import files
from pathlib import Path

import click

from flowrt.cli.options import (
    Section,
    command,
    json_option,
    needless_json_option,
    variables_option,
)
from flowrt.cli.output import (
    note,
    print_json,
)
from flowrt.errors import FlowError


@command("init", Section.INDEX)
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(path_type=Path))
def init(folder: Path, workspace: Path) -> None:
    """Copy the shipped flows to DIR/flows, keeping any that exist."""
    shipped = Path(str(files("flowrt_flows")))
    for source in sorted(shipped.rglob("*.yml")):
        target = folder / "flows" / source.relative_to(shipped)
        if target.exists():
            click.echo(f"kept {target}")
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(source.read_bytes())
            click.echo(f"wrote {target}")
    note(f"next: flowrt index {shlex.quote(str(folder / 'flows/index.yml'))} YOUR_FOLDER")


@command("check", Section.FLOWS)
@click.argument("flow")
@variables_option
@json_option
def check(flow: str, variables: dict[str, str], as_json: bool, workspace: Path) -> None:
    """Report every mistake in FLOW, without starting it."""
    from flowrt.spec.loader import load_spec

    try:
        spec = load_spec(flow, variables)
    except FlowError as error:
        if as_json:
            print_json({"ok": False, "problems": error.problems})
        raise
    if as_json:
        print_json({"ok": True, "problems": []})
    else:
        click.echo(f"{flow} is fine: {', '.join(pod.name for pod in spec.pods)}")


@command("graph", Section.FLOWS)
@click.argument("flow")
@variables_option
@click.option("--mermaid", is_flag=True, help="Print Mermaid source instead.")
def graph(flow: str, variables: dict[str, str], mermaid: bool, workspace: Path) -> None:
    """Draw the pods of FLOW and how documents move between them."""
    from flowrt.spec import drawing
    from flowrt.spec.loader import load_spec

    spec = load_spec(flow, variables)
    click.echo(drawing.mermaid(spec) if mermaid else drawing.text(spec))


@command("schema", Section.FLOWS)
@needless_json_option
def schema(workspace: Path) -> None:
    """Print the JSON Schema of flow files, for an editor."""
    from flowrt.spec.reference import json_schema

    print_json(json_schema())
