"""The `flowrt` command. Commands import what they need when they run, so `--help` is quick."""

import importlib
import os
import pkgutil
import signal
import sys
from typing import Any

import click

from flowrt.cli import commands
from flowrt.errors import FlowrtError

INTERRUPTED = 130


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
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
