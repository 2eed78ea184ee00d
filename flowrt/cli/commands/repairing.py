"""Commands for what went wrong: failed, retry, verify."""

import contextlib
import sys
from pathlib import Path

import click

from flowrt.cli.options import (
    Section,
    command,
    index_flow_option,
    json_option,
    variables_option,
)
from flowrt.cli.output import (
    SOME_FAILED,
    excerpt,
    note,
    plain,
    print_json,
)

_NONE_FAILED = "no document has failed"


@command("failed", Section.INDEX)
@json_option
def failed(as_json: bool, workspace: Path) -> None:
    """List the documents whose last write failed."""
    from flowrt.store.ledger import Ledger
    from flowrt.store.manifest import Manifest

    Manifest.read(workspace)
    count = 0
    with contextlib.closing(Ledger(workspace)) as ledger:
        for each in ledger.failures():
            count += 1
            if as_json:
                names = ("id", "pod", "error", "origin", "collection", "action")
                fields = {name: getattr(each, name) for name in names}
                print_json(fields | {"permanent": bool(each.permanent)})
                continue
            origin = f"  ({each.origin})" if each.origin not in ("", each.id) else ""
            click.echo(click.style(plain(each.id), bold=True) + plain(origin))
            kind = "permanent, in" if each.permanent else "in"
            click.echo(f"  {kind} {each.pod}: {excerpt(each.error, 2000)}")
    if not as_json:
        hint = f"{count:,} failed; `flowrt retry` runs them again"
        note(hint if count else _NONE_FAILED)


@command("retry", Section.INDEX, runs_flow=True)
@index_flow_option
@variables_option
@json_option
def retry(flow: str | None, variables: dict[str, str], as_json: bool, workspace: Path) -> None:
    """Run the failed documents again."""
    from flowrt.cli import progress
    from flowrt.flow import Flow
    from flowrt.runtime.index_run import Report
    from flowrt.spec.recorded import index_spec

    spec, report = index_spec(flow, workspace, variables), Report()
    with (
        Flow(spec, workspace, lazy=True) as running,
        progress.reported(report, as_json, progress.Display(spec, nothing=_NONE_FAILED)),
    ):
        running.retry(report)
    sys.exit(SOME_FAILED if report.failed else 0)


@command("verify", Section.WORKSPACE)
@json_option
def verify(as_json: bool, workspace: Path) -> None:
    """Check the workspace, and rebuild damaged indexes."""
    from flowrt import verify as verifying
    from flowrt.errors import WorkspaceError
    from flowrt.store.database import RESTORE

    verdict = verifying.verify(workspace)
    if as_json:
        print_json({"ok": not verdict.problems, **vars(verdict)})
    else:
        for path in verdict.rebuilt:
            click.echo(f"rebuilt {path}")
    if verdict.problems:
        raise WorkspaceError("\n".join([*verdict.problems, RESTORE]))
    if not as_json:
        click.echo(f"ok: {verdict.documents:,} documents in {verdict.shards:,} shards")
