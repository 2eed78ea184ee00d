"""The `flowrt` command. Commands import what they need when they run, so `--help` is quick."""

import contextlib
import importlib
import os
import pkgutil
import signal
import sys
from collections.abc import Iterator
from time import monotonic
from typing import Any

import click

from flowrt.cli import commands
from flowrt.errors import FlowrtError

INTERRUPTED = 130
# A wrapper such as `timeout` or `uv run` passes on a signal that its child has already got.
_ECHO_SECONDS = 0.1
_SHOW_CURSOR = b"\x1b[?25h\n"


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """The first Ctrl-C or SIGTERM unwinds the command. The second ends the process at once."""
    first = 0.0

    def interrupt(number: int, frame: object) -> None:
        nonlocal first
        if not first:
            first = monotonic()
            raise KeyboardInterrupt
        if monotonic() - first > _ECHO_SECONDS:
            with contextlib.suppress(OSError):
                os.write(2, _SHOW_CURSOR * os.isatty(2) + b"interrupted\n")
            # As safe as any crash: the workers end with this process, and commits are whole.
            os._exit(INTERRUPTED)

    before = {each: signal.signal(each, interrupt) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        if not first:
            for number, handler in before.items():
                signal.signal(number, handler)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _interruptible():
                return super().invoke(ctx)
        except KeyboardInterrupt:
            click.echo("interrupted", err=True)
            sys.exit(INTERRUPTED)
        except BrokenPipeError:
            # The reader, such as `head`, has what it wanted.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(0)
        except (FlowrtError, OSError) as error:
            if ctx.meta.get("debug"):
                raise
            click.echo(f"error: {error}", err=True)
            sys.exit(error.exit_status if isinstance(error, FlowrtError) else 1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="flowrt")
def main() -> None:
    """Index and search documents through a pipeline described in YAML."""


for _module in pkgutil.iter_modules(commands.__path__, f"{commands.__name__}."):
    for _value in vars(importlib.import_module(_module.name)).values():
        if isinstance(_value, click.Command):
            main.add_command(_value)
